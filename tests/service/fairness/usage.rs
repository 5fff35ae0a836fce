//! The usage report.

use futures_util::future::join;
use serde_json::Value;
use tonic::Code;

use super::*;
use crate::{command_line::expect_exit_code, support::wait_until};

#[tokio::test]
async fn fairness_reported_bytes_are_within_ten_percent_across_replicas_and_restarts() {
    let redis = start_redis("256mb", "volatile-lru").await;
    let config = build_config(&redis.url(), "");
    let (first, second) = join(Server::start(&config), Server::start(&config)).await;
    let mut expected = Vec::new();
    for (id, key_count, bytes) in [
        ("small", 5_000, 500),
        ("mid", 900, 5_000),
        ("big", 3, 3 * MIB),
    ] {
        TenantClient::new(id, [&first, &second])
            .write_keys(0..key_count, bytes)
            .await;
        TenantClient::new(id, [&second])
            .write_keys(0..key_count / 2, bytes)
            .await;
        expected.push((
            id,
            key_count as u64,
            measure_redis_bytes(&redis, id).await as u64,
        ));
    }
    drop(second);
    let restarted = Server::start(&config).await;
    for server in [&first, &restarted] {
        for &(id, entries, bytes) in &expected {
            let usage = get_usage(server, id).await;
            assert!(
                usage.bytes.abs_diff(bytes) < bytes / 10,
                "{bytes} {usage:?}"
            );
            assert!(usage.entries.abs_diff(entries) <= entries / 10, "{usage:?}");
        }
    }
    assert!(!redis.info_contains("cmdstat_config").await);
}

#[tokio::test]
async fn isolation_usage_shows_only_the_tenants_that_are_granted() {
    let server = Server::start("").await;
    for id in ["acme", "globex"] {
        server.caller(id).set("k", "v").await;
    }
    let list_ids = |rows: Vec<TenantUsage>| Vec::from_iter(rows.into_iter().map(|it| it.tenant));
    // The rows are ordered by size, which is only an estimate if the report reuses a scan from before a write.
    let mut all_ids = list_ids(get_all_usage(&server).await);
    all_ids.sort();
    assert_eq!(all_ids, ["acme", "globex"]);
    let own_usage = try_get_usage(&server, &server.token("acme"), true).await;
    assert_eq!(list_ids(own_usage.unwrap()), ["acme"]);

    let non_admin_token = server.token_for(&TokenSpec {
        all_tenants: true,
        scopes: vec![Scope::Read, Scope::Write, Scope::Purge],
        ..TokenSpec::default()
    });
    let error = try_get_usage(&server, &non_admin_token, true)
        .await
        .unwrap_err();
    assert_eq!(error.code(), Code::PermissionDenied);
    let error = try_get_usage(&server, "forged", true).await.unwrap_err();
    assert_eq!(error.code(), Code::Unauthenticated);
}

#[tokio::test]
async fn the_command_names_the_tenant_that_has_outgrown_the_backend() {
    let server = Server::start(&build_config("memory://", "max_bytes = '4MiB'")).await;
    let [light, heavy] = ["light", "heavy"].map(|id| TenantClient::new(id, [&server]));
    light.write_keys(0..30, KIB).await;
    assert_eq!(light.count_readable(0..40).await, 30);
    heavy.write_keys(0..1_000, 8 * KIB).await;

    let text = expect_exit_code(server.run(&["usage"]).await, 0);
    let lines = Vec::from_iter(text.lines());
    assert!(
        lines[1].starts_with("heavy") && lines[2].contains("75.0%"),
        "{text}"
    );
    assert_eq!(lines[4], "Outgrown their shared backend: heavy");

    let json = server.run(&["usage", "--tenant", "light", "--json"]).await;
    let json: Value = serde_json::from_str(&expect_exit_code(json, 0)).unwrap();
    assert_eq!(
        (&json["entries"], &json["evictions"]),
        (&30.into(), &0.into())
    );
    assert_eq!(json["share_bytes"].as_u64().unwrap() / 100_000, 18);
}

#[tokio::test]
async fn a_purge_frees_the_tenants_quota_immediately() {
    let server = Server::start(&build_config(
        "memory://",
        "[tenants.acme]\nmax_bytes = '1MiB'",
    ))
    .await;
    let tenant = TenantClient::new("acme", [&server]);
    tenant.write_keys(0..100, 8 * KIB).await;
    expect_exit_code(server.run(&["purge", "--tenant", "acme"]).await, 0);
    tenant.write_keys(100..200, 8 * KIB).await;
    assert_eq!(tenant.count_readable(0..200).await, 100);
    wait_until("the usage report has 100 entries", async || {
        get_usage(&server, "acme").await.entries == 100
    })
    .await;
}
