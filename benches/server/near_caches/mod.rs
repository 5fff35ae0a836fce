//! What a write costs beside near caches that do not hold its key, and beside a few that do.

mod client;

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{FutureExt, future::try_join_all};
use tenantcache::{
    bench::{
        cache_client::call_all,
        deployment::{Deployment, DeploymentOptions},
        measure::{CallCounts, Candidate, measure_interleaved},
        table::MarkdownTable,
    },
    proto::{InvalidateTagRequest, call::Request},
};
use tokio::time::timeout;
use tonic::transport::Channel;

use self::client::NearCacheClient;
use crate::{ScenarioContext, guarantees::build_set_request};

const TENANT: &str = "t0";
const CALLER_COUNT: usize = 64;
/// The fleet's application instances.
const HOLDER_COUNT: usize = 4;
/// Below `server.max_streams_per_connection`.
const CLIENTS_PER_CONNECTION: usize = 100;
const TRACKING_TIMEOUT: Duration = Duration::from_secs(30);

/// Takes the name of the caller's own key or tag.
type BuildRequest = fn(String) -> Request;

pub async fn run(context: &ScenarioContext<'_>) -> Result<String> {
    let options = DeploymentOptions::default();
    let start_deployment = || Deployment::start(context.environment, &options);
    let (baseline, with_idle_clients, with_holders) =
        tokio::try_join!(start_deployment(), start_deployment(), start_deployment())?;
    let mut table = MarkdownTable::new(&[
        "Write",
        "Near caches",
        "Server CPU µs a call",
        "Over that with none",
    ]);
    let mut measure_write = async |label, build_request: BuildRequest, deployment, client_count| {
        let candidates = [&baseline, deployment].map(|deployment: &Deployment| {
            let handle = deployment.bind(0, TENANT, "");
            let make_call = move |caller| {
                let reply = handle.call(build_request(format_written_name(caller)));
                reply.map(|reply| Ok(reply.map(|_| CallCounts::ONE_KEY)?))
            };
            Candidate::new(label, CALLER_COUNT, make_call).with_deployment(deployment)
        });
        let measurements = measure_interleaved(&candidates, context.build_schedule(5, 500)).await?;
        let [baseline_us, cpu_us] = [0, 1].map(|index| measurements[index].cpu_us_per_key);
        table.add_row(label, &[client_count as f64, cpu_us, cpu_us / baseline_us]);
        anyhow::Ok(())
    };
    let build_set: BuildRequest = |key| build_set_request(key, &[]);
    let build_invalidation: BuildRequest = |tag| {
        Request::InvalidateTag(InvalidateTagRequest {
            tag,
            keep_retained: false,
        })
    };

    let idle_count = context.scale_count(2_000);
    let mut idle_clients = open_clients(&with_idle_clients, idle_count).await?;
    for (label, build_request) in [
        ("Set of another key", build_set),
        ("InvalidateTag of another tag", build_invalidation),
    ] {
        measure_write(label, build_request, &with_idle_clients, idle_count).await?;
    }
    idle_clients
        .iter_mut()
        .try_for_each(NearCacheClient::check_still_tracked)?;

    let keys = Vec::from_iter((0..CALLER_COUNT).map(format_written_name));
    call_all(
        &with_holders.bind(0, TENANT, ""),
        keys.iter().cloned().map(build_set),
    )
    .await?;
    let holders = open_clients(&with_holders, HOLDER_COUNT).await?;
    tokio::select! {
        Err(error) = try_join_all(holders.into_iter().map(|it| it.hold_keys(&keys))) => return Err(error),
        result = measure_write("Set of a key that all keep reading", build_set, &with_holders, HOLDER_COUNT) => result?,
    }
    Ok(format!(
        "{table}\nEach near cache is a stream of the writer's tenant.\n"
    ))
}

fn format_written_name(caller: usize) -> String {
    format!("written-{caller}")
}

/// Each client holds a key of its own, with a tag of its own.
async fn open_clients(
    deployment: &Deployment,
    client_count: usize,
) -> Result<Vec<NearCacheClient>> {
    let keys = Vec::from_iter((0..client_count).map(|index| format!("held-{index}")));
    let handle = deployment.bind(0, TENANT, "");
    let mut clients = Vec::new();
    for keys in keys.chunks(CLIENTS_PER_CONNECTION) {
        let build_request =
            |key: &String| build_set_request(key.clone(), std::slice::from_ref(key));
        call_all(&handle, keys.iter().map(build_request)).await?;
        let url = format!("http://{}", deployment.replicas[0].address);
        let channel = Channel::from_shared(url)?.connect().await?;
        let opened = keys
            .iter()
            .map(|key| NearCacheClient::open(channel.clone(), &deployment.token, TENANT, key));
        let opened = timeout(TRACKING_TIMEOUT, try_join_all(opened)).await;
        clients
            .extend(opened.with_context(|| {
                format!("no reply had a near_ms within {TRACKING_TIMEOUT:?}")
            })??);
    }
    Ok(clients)
}
