//! A row for each operation beyond Get and Set. Every reply is verified, so that no row measures an error
//! path.

mod rows;

use std::{cell::Cell, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use tenantcache::{
    bench::{
        cache_client::call_all,
        client::Handle,
        deployment::{Deployment, DeploymentOptions},
        measure::{CallCounts, Candidate, measure_interleaved},
        table::MarkdownTable,
    },
    proto::{AddMembersRequest, call::Request, reply::Response},
};

use self::rows::*;
use crate::{ScenarioContext, guarantees::build_set_request, unary::create_stub};

pub const VALUE: Bytes = Bytes::from_static(&[7; 256]);
/// The number of keys, counters and members that the rows cycle through.
const STORED_KEY_COUNT: usize = 1_000;
const SPACES_CONFIG: &str = r#"
[spaces.sliding]
sliding = "10m"
[spaces.stale]
ttl = "1ms"
stale_for = "1h"
[spaces.early]
ttl = "1s"
refresh_ahead = "900ms"
jitter = 0.05
[spaces.outage]
outage_stale_for = "1h"
"#;

/// Makes a call of one kind, and gives its response.
macro_rules! call {
    ($handle:expr, $kind:ident, $message:ident { $($fields:tt)* }) => {{
        #[allow(clippy::needless_update)]
        let request = $message { $($fields)*, ..Default::default() };
        match $handle.call(Request::$kind(request)).await? {
            Response::$kind(response) => response,
            _ => anyhow::bail!("a reply is of another kind"),
        }
    }};
}
pub(crate) use call;

async fn fill_space(deployment: &Deployment, space: &str) -> Result<Handle> {
    let handle = deployment.bind(0, "t0", space);
    call_all(
        &handle,
        (0..STORED_KEY_COUNT).map(|key| build_set_request(format_key(key), &[])),
    )
    .await?;
    handle
        .get_many(&Vec::from_iter((0..STORED_KEY_COUNT).map(format_key)))
        .await?;
    Ok(handle)
}

pub async fn run(context: &ScenarioContext<'_>) -> Result<String> {
    let deployment_options = DeploymentOptions {
        extra_config: SPACES_CONFIG.into(),
        ..DeploymentOptions::default()
    };
    let mut table = MarkdownTable::new(&[
        "Operation, from 64 callers",
        "A second",
        "p50 µs",
        "p99 µs",
        "Server CPU µs",
    ]);
    let mut deployment = Deployment::start(context.environment, &deployment_options).await?;
    let mut spaces = Vec::new();
    for space in ["_", "sliding", "stale", "early"] {
        spaces.push(fill_space(&deployment, space).await?);
    }
    let structures = deployment.bind(0, "t0", "structures");
    let members = (0..STORED_KEY_COUNT).map(format_key).collect();
    call!(
        structures,
        AddMembers,
        AddMembersRequest {
            key: "set".into(),
            members
        }
    );
    call_all(
        &structures,
        (0..STORED_KEY_COUNT).map(|key| build_increment_request(key, "first")),
    )
    .await?;

    let (unary, other_tenant) = (
        create_stub(&deployment.replicas[0].channel, &deployment)?,
        deployment.bind(0, "t1", ""),
    );
    let transacting_tenant = deployment.bind(0, "t2", "");
    let mut rows = build_expiry_rows(&spaces[0], &spaces[1], &spaces[2], &spaces[3]);
    rows.extend(build_structure_rows(&structures));
    rows.extend(build_unary_rows(&unary));
    rows.extend(build_write_rows(&other_tenant));
    rows.extend(build_transaction_rows(&transacting_tenant));
    for row in rows {
        measure_row(context, &deployment, row, &mut table).await?;
    }

    let outage_space = &fill_space(&deployment, "outage").await?;
    deployment
        .backends
        .pop()
        .context("no Redis")?
        .process
        .kill()
        .await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let outage = build_row("Get, stale from L1 while Redis is down", |sequence| {
        is_stale(outage_space, sequence)
    });
    measure_row(context, &deployment, outage, &mut table).await?;
    Ok(table.to_string())
}

async fn measure_row(
    context: &ScenarioContext<'_>,
    deployment: &Deployment,
    row: OperationRow<'_>,
    table: &mut MarkdownTable,
) -> Result<()> {
    let ((label, make_call), next_sequence) = (row, Cell::new(0));
    if !context.is_row_selected(label) {
        return Ok(());
    }
    let call_and_verify = async |_| {
        let is_expected = make_call(next_sequence.replace(next_sequence.get() + 1)).await?;
        ensure!(is_expected, "a reply was not the expected one");
        Ok(CallCounts::ONE_KEY)
    };
    let candidate = Candidate::new(label, 64, call_and_verify).with_deployment(deployment);
    let candidate = &measure_interleaved(&[candidate], context.build_schedule(3, 150)).await?[0];
    let rate = candidate.keys_per_second;
    table.add_row(
        label,
        &[
            rate,
            candidate.p50_us,
            candidate.p99_us,
            candidate.cpu_us_per_key,
        ],
    );
    Ok(())
}
