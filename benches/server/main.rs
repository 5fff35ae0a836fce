//! The server's benchmarks. Each scenario prints Markdown. `scripts/bench` runs them.

mod chart;
mod encryption;
mod fairness;
mod features;
mod fill;
mod fleet;
mod guarantees;
mod headline;
mod lifecycle;
mod memory;
mod memory_limit;
mod near_caches;
mod perf;
mod purge;
mod registry;
mod row;
mod startup;
mod sweep;
mod unary;
mod zones;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, builder::RangedU64ValueParser};
use tenantcache::bench::{
    WorkloadOptions,
    measure::{RunLength, Schedule},
    process::BenchEnvironment,
};

// The server's allocator, so that the comparison with the empty handler is fair.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// With [`CALLERS_PER_REPLICA`] and [`TENANT_COUNT`], the fleet: the shape in which users deploy the service.
const FLEET_REPLICA_COUNT: usize = 3;
const CALLERS_PER_REPLICA: usize = 64;
const TENANT_COUNT: usize = 100;

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// Server CPU beside each peer, for a fleet and for one replica
    Headline,
    /// The tenants of the file given with --replay, beside twemproxy
    Replay,
    /// Latency with a round trip of 1 ms to Redis, beside direct Redis
    Zones,
    /// One, three and eight replicas, with and without affinity
    Fleet,
    /// Writes beside 2,000 near caches that do not hold their keys, and beside four that do
    NearCaches,
    /// A single sequential client's writes, with one replica and with three
    WriteLatency,
    /// How long writes wait for a replica that was killed
    KilledReplica,
    /// InvalidateTag on few entries and on many
    InvalidateTag,
    /// Purge beside one DEL per key, and what it does to a neighbour
    Purge,
    /// Export, import and move of a million entries, unpaced
    Lifecycle,
    /// Loading the tenant registry and changing a record, with 10 records and with 100,000
    Registry,
    /// A miss and its fill, beside a Get miss and a Set
    Fill,
    /// Every other operation
    Features,
    /// A write, an L1 miss and an L1 hit, with and without encryption
    Encryption,
    /// Values from 16 bytes to 16 MiB
    Sizes,
    /// From 1 to 1,024 callers
    Callers,
    /// From 0 to 16 tags
    Tags,
    /// Write-heavy mixes
    Mixes,
    /// From 1 to 10,000 tenants
    Tenants,
    /// Redis Cluster, three replicas and TLS
    Topologies,
    /// A tenant that saturates a Redis of 64 MiB, beside a light tenant
    Flood,
    /// Tags or request records that saturate Redis, beside a light tenant
    Metadata,
    /// A Zipf load ten times a tenant's max_bytes, beside Redis's own LRU
    HitRate,
    /// A light tenant's latency beside a tenant that saturates the request rate
    Neighbour,
    /// What 10,000 active tenants cost
    Crowd,
    /// Ten times the entries
    Entries,
    /// Resident memory under churn
    Churn,
    /// Resident memory under loads that would exhaust server.max_memory
    MemoryLoads,
    /// Resident memory under a paced mix of those loads and new names
    MixedChurn,
    /// The command line's start-up
    Startup,
}

#[derive(Parser)]
#[command(name = "server")]
struct Options {
    /// What to run [default: all]
    scenarios: Vec<Scenario>,
    /// Only rows whose label has this text
    #[arg(long, default_value = "", value_name = "TEXT")]
    row: String,
    /// The replica counts of headline and replay
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', default_values_t = [FLEET_REPLICA_COUNT, 1], value_parser = RangedU64ValueParser::<usize>::new().range(1..=16))]
    replicas: Vec<usize>,
    /// In headline, replay and zones, run `perf record` on the replicas and their Redis during each row's measured
    /// runs, and save the profiles in this directory
    #[arg(long, value_name = "DIRECTORY")]
    perf: Option<PathBuf>,
    /// More options for `perf record`, such as "--call-graph dwarf --freq 499"
    #[arg(
        long,
        value_name = "OPTIONS",
        requires = "perf",
        allow_hyphen_values = true
    )]
    perf_options: Option<String>,
    /// Make each run this many times as long
    #[arg(long, default_value_t = 1, value_name = "TIMES")]
    longer: u32,
    /// Smoke test: a hundredth of the keys, and very short runs
    #[arg(long)]
    quick: bool,
    /// How long each churn lasts
    #[arg(long, default_value = "20s", value_parser = tenantcache::model::input::parse_duration)]
    churn: Duration,
    /// Tenants' profiles, as for `tenantcache bench FILE`
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// The `tenantcache` to measure
    #[arg(long, env = "TC_TEST_SERVER", default_value = env!("CARGO_BIN_EXE_tenantcache"), hide_default_value = true, value_name = "FILE")]
    server: PathBuf,
    /// Save each scenario's Markdown in this directory
    #[arg(long, value_name = "DIRECTORY")]
    save: Option<PathBuf>,
    /// Run nothing, but draw charts of the saved results into this directory
    #[arg(long, value_name = "DIRECTORY", requires = "save")]
    draw: Option<PathBuf>,
    #[arg(long, hide = true)]
    empty_handler: bool,
    #[arg(long, hide = true, num_args = 2, value_names = ["URL", "CALLS"])]
    light_tenant: Vec<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// What a scenario runs with.
struct ScenarioContext<'a> {
    environment: &'a BenchEnvironment,
    options: &'a Options,
}

impl ScenarioContext<'_> {
    fn build_schedule(&self, runs: usize, millis: u64) -> Schedule {
        let (runs, millis) = if self.options.quick {
            (1, 30)
        } else {
            (runs, millis)
        };
        let length = RunLength::Time(Duration::from_millis(millis) * self.options.longer);
        Schedule { runs, length }
    }

    fn scale_count(&self, count: usize) -> usize {
        count.div_ceil(if self.options.quick { 100 } else { 1 })
    }

    /// 100,000 keys of 256 bytes, Zipf 0.99, 64 callers, 95% reads.
    fn get_workload_options(&self) -> WorkloadOptions {
        let workload_options = WorkloadOptions::default();
        WorkloadOptions {
            keys: self.scale_count(workload_options.keys),
            ..workload_options
        }
    }

    /// The keys of [`Self::get_workload_options`] divided among the fleet's tenants, with callers for each replica.
    fn get_fleet_workload_options(&self, replica_count: usize) -> WorkloadOptions {
        let workload_options = self.get_workload_options();
        WorkloadOptions {
            callers: CALLERS_PER_REPLICA * replica_count,
            tenants: TENANT_COUNT,
            keys: workload_options.keys / TENANT_COUNT,
            ..workload_options
        }
    }

    fn is_row_selected(&self, row: &str) -> bool {
        row.contains(&self.options.row)
    }

    async fn run(&self, scenario: Scenario) -> Result<String> {
        match scenario {
            Scenario::Headline => headline::run(self).await,
            Scenario::Replay => headline::run_replay(self).await,
            Scenario::Zones => zones::run(self).await,
            Scenario::Fleet => fleet::run(self).await,
            Scenario::NearCaches => near_caches::run(self).await,
            Scenario::WriteLatency => guarantees::measure_write_latency(self).await,
            Scenario::KilledReplica => guarantees::measure_killed_replica(self).await,
            Scenario::InvalidateTag => guarantees::measure_invalidate_tag(self).await,
            Scenario::Purge => purge::run(self).await,
            Scenario::Lifecycle => lifecycle::run(self).await,
            Scenario::Registry => registry::run(self).await,
            Scenario::Fill => fill::run(self).await,
            Scenario::Features => features::run(self).await,
            Scenario::Encryption => encryption::run(self).await,
            Scenario::Sizes => sweep::sweep_value_sizes(self).await,
            Scenario::Callers => sweep::sweep_callers(self).await,
            Scenario::Tags => sweep::sweep_tags(self).await,
            Scenario::Mixes => sweep::sweep_write_shares(self).await,
            Scenario::Tenants => sweep::sweep_tenants(self).await,
            Scenario::Topologies => sweep::sweep_topologies(self).await,
            Scenario::Flood => fairness::flood::run(self).await,
            Scenario::Metadata => fairness::metadata::run(self).await,
            Scenario::HitRate => fairness::hit_rate::run(self).await,
            Scenario::Neighbour => fairness::neighbour::run(self).await,
            Scenario::Crowd => fairness::crowd(self).await,
            Scenario::Entries => memory::measure_entry_scaling(self).await,
            Scenario::Churn => memory::measure_churn(self).await,
            Scenario::MemoryLoads => memory_limit::measure_loads(self).await,
            Scenario::MixedChurn => memory_limit::measure_mixed_churn(self).await,
            Scenario::Startup => startup::run(self).await,
        }
    }
}

fn main() -> Result<()> {
    let options = &Options::parse();
    if options.empty_handler {
        return unary::serve_empty_handler();
    }
    if let [url, calls] = &options.light_tenant[..] {
        return fairness::neighbour::run_light_tenant(url, calls.parse()?);
    }
    if let (Some(results), Some(charts)) = (&options.save, &options.draw) {
        return chart::draw_charts(results, charts);
    }
    let scenarios = match &options.scenarios[..] {
        [] => Scenario::value_variants(),
        selected => selected,
    };
    BenchEnvironment::run(options.server.clone(), async |environment| {
        for &scenario in scenarios {
            let possible_value = scenario
                .to_possible_value()
                .context("the scenario has no name")?;
            let (name, title) = (
                possible_value.get_name(),
                possible_value
                    .get_help()
                    .context("the scenario has no doc comment")?,
            );
            let start = std::time::Instant::now();
            let results = ScenarioContext {
                environment,
                options,
            }
            .run(scenario)
            .await;
            let markdown = format!("## {title}\n\n{}", results.context(name.to_owned())?);
            println!("{markdown}");
            eprintln!("{name} took {:.1?}\n", start.elapsed());
            if let Some(directory) = &options.save {
                std::fs::write(directory.join(format!("{name}.md")), markdown)?;
            }
        }
        Ok(())
    })
}
