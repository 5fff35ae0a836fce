//! `tenantcache offboard`.

use super::{
    two_backends::{MOVING, TwoBackends},
    *,
};
use crate::support::redis::Redis;

const REFUSED: &str = "tenants.acme = { refuse = true, backend = 'eu', epoch = 1 }";

#[tokio::test]
async fn erasure_offboarding_waits_for_every_replica_and_covers_every_backend() {
    let fixture = TwoBackends::start().await;
    write_numbered_entries(&fixture.server, "acme", 10).await;
    fixture.server.caller("acme-2").set("k", "v").await;
    fixture
        .redis
        .run(&["RPUSH", "tc:t:acme:queue", "job"])
        .await;
    let on_eu = "tenants.acme = { backend = 'eu', epoch = 1 }";
    fixture.set_placement(on_eu).await;
    let outdated_replica = Server::start(&TwoBackends::build_config(&fixture.redis, on_eu)).await;
    outdated_replica.caller("acme").set("k", "v").await;
    let dry_run_output = run_cli(&fixture.server, "offboard --tenant acme --dry-run")
        .await
        .assert_success();
    assert_eq!(dry_run_output.receipt()["deleted"], 12);

    fixture.set_placement(REFUSED).await;
    run_cli(&fixture.server, "offboard --tenant acme")
        .await
        .assert_failure(2, "still serves");
    assert!(outdated_replica.caller("acme").has_value("k", "v").await);

    assert!(
        outdated_replica
            .reload(&TwoBackends::build_config(&fixture.redis, REFUSED))
            .await
    );
    let offboarded = run_cli(&fixture.server, "offboard --tenant acme")
        .await
        .assert_success();
    assert_eq!(offboarded.receipt()["deleted"], 12);
    assert_eq!(offboarded.receipt()["backend"], "eu, shared");
    assert_eq!(
        [
            fixture.redis.keys("*acme:*").await,
            fixture.list_eu_keys("*acme:*").await
        ]
        .concat(),
        [""; 0]
    );
    assert!(fixture.server.caller("acme-2").has_value("k", "v").await);
}

#[tokio::test]
async fn an_unlisted_tenant_is_offboarded_from_the_embedded_store() {
    let server = Server::start("").await;
    server.caller("acme").set("k", "v").await;
    assert!(
        server
            .reload("unlisted_tenants = 'refuse'\ntenants.other = {}")
            .await
    );
    assert_eq!(
        run_cli(&server, "offboard --tenant acme")
            .await
            .assert_success()
            .receipt()["deleted"],
        1
    );
}

#[tokio::test]
async fn erasure_offboarding_requires_a_refused_tenant_and_all_of_its_backends() {
    let server = Server::start("").await;
    for (settings, cause) in [
        ("region = 'eu'", "is not refused"),
        ("refuse = true, backend = 'eu', epoch = 1", "backend eu"),
        ("refuse = true, moving_from = 'eu', epoch = 2", "backend eu"),
    ] {
        assert!(
            server
                .reload(&format!("tenants.acme = {{ {settings} }}"))
                .await
        );
        run_cli(&server, "offboard --tenant acme")
            .await
            .assert_failure(2, cause);
    }
}

#[tokio::test]
async fn erasure_a_move_and_offboarding_are_incomplete_while_a_redis_replica_lags() {
    let fixture = TwoBackends::start().await;
    write_numbered_entries(&fixture.server, "acme", 10).await;
    let replica = fixture.redis.start_replica().await;
    replica.pause();
    for (placement, command) in [(MOVING, "move"), (REFUSED, "offboard")] {
        fixture.set_placement(placement).await;
        let output = run_cli(&fixture.server, &format!("{command} --tenant acme"))
            .await
            .assert_failure(5, "unconfirmed_replicas = 1")
            .assert_failure(5, "is incomplete, so repeat it");
        assert_eq!(output.receipt()["complete"], false);
    }
}

#[tokio::test]
async fn erasure_offboarding_is_refused_by_a_replica_that_cannot_subscribe() {
    let redis = Redis::start_with_args(&["--maxmemory", "1"]).await;
    let server = Server::start(&TwoBackends::build_config(&redis, REFUSED)).await;
    run_cli(&server, "offboard --tenant acme")
        .await
        .assert_failure(4, "no coherence lease");
}
