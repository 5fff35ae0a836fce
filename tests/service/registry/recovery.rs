//! A registry that is damaged, missing, restored or contradicted, and the way back from each.

use std::{fs, path::Path};

use super::*;
use crate::{command_line::expect_exit_code, support::wait_until};

const STOPPED_METRIC: &str = "tenantcache_registry_stopped";
const UNREACHABLE_METRIC: &str = "tenantcache_registry_unreachable";

async fn assert_refused(server: &Server, tenant: &str, reason: Reason, cause: &str) {
    let failure = server.caller(tenant).try_get("k").await.unwrap_err();
    assert!(
        failure.reason() == reason && failure.message.contains(cause),
        "{tenant}: {failure:?}"
    );
}

/// Asserts that `tenant get` and `tenant list` print `state`, and the error of the tenant's calls if they fail.
async fn assert_tenant_state(server: &Server, tenant: &str, state: &str) {
    let failure = server.caller(tenant).try_get("k").await.err();
    let refusal = failure.map(|it| it.message).unwrap_or_default();
    let described = run_tenant_command(server, &format!("get {tenant}")).await;
    assert_eq!(described["refusal"], refusal);

    let listing = expect_exit_code(server.run(&["tenant", "list"]).await, 0);
    let prefix = format!("{tenant:<24} state={state} ");
    let is_expected = |line: &str| line.starts_with(&prefix) && line.ends_with(&refusal);
    assert!(listing.lines().any(is_expected), "{tenant}: {listing}");
}

async fn wait_until_served(server: &Server, tenant: &str) {
    wait_until("the tenant is served", async || {
        find_refusal(server, tenant).await.is_none()
    })
    .await;
}

/// Replaces the log last, as a restore that running replicas see at once.
fn copy_registry(source: &Path, destination: &Path) {
    let _ = fs::remove_dir_all(destination.join("tenants"));
    fs::create_dir_all(destination.join("tenants")).unwrap();
    for entry in fs::read_dir(source.join("tenants")).unwrap() {
        let entry = entry.unwrap();
        fs::copy(
            entry.path(),
            destination.join("tenants").join(entry.file_name()),
        )
        .unwrap();
    }
    fs::copy(source.join("changes-v1.log"), destination.join("log.tmp")).unwrap();
    fs::rename(
        destination.join("log.tmp"),
        destination.join("changes-v1.log"),
    )
    .unwrap();
}

#[tokio::test]
async fn placement_a_new_replica_with_another_registry_stops_alone() {
    let (fleet, other_fleet) = tokio::join!(Fleet::start(2), Fleet::start(1));
    run_tenant_command(&other_fleet.servers[0], "set acme --plan gold").await;
    let other_directory = other_fleet.directory.path();
    let other_config = format!(
        "{}registry.directory = {other_directory:?}",
        fleet.build_backends_config()
    );
    // The fleet has no record in the first round, and one in the second.
    for backend in ["eu", "shared"] {
        fleet.servers[0].caller("acme").set("k", "v").await;
        let new = Server::spawn(&other_config, &[]).await;
        assert_refused(&new, "acme", Reason::PlacementOutdated, "same [registry]").await;
        assert_eq!(new.sum_metric(STOPPED_METRIC).await, 1);
        run_tenant_command(
            &fleet.servers[0],
            &format!("set globex --backend {backend}"),
        )
        .await;
        for server in &fleet.servers {
            assert!(server.caller("acme").has_value("k", "v").await && server.is_ready().await);
            assert!(!server.read_log().contains("serves nothing"));
        }
        assert!(!new.is_ready().await);
    }
}

#[tokio::test]
async fn placement_a_table_overrides_a_placement_or_a_tombstone_only_with_a_higher_epoch() {
    let mut fleet = Fleet::start(1).await;
    for arguments in [
        "set placed --backend eu",
        "set level --backend eu",
        "set same --backend eu",
        "set gone --backend eu",
        "delete gone",
        "set paused --refuse",
        "set far --region mars",
    ] {
        run_tenant_command(&fleet.servers[0], arguments).await;
    }
    fleet.servers.clear();
    let tables = "[tenants]\nplaced = {}\nlevel.epoch = 1\nsame = { backend = 'eu', epoch = 1 }\n\
                  gone = { backend = 'eu', epoch = 1 }\npaused = {}\nfar = {}";
    let server = &Server::start(&fleet.build_config(tables)).await;
    for (tenant, reason, required_epoch) in [
        ("placed", Reason::PlacementOutdated, 2),
        ("level", Reason::PlacementOutdated, 2),
        ("far", Reason::PlacementOutdated, 1),
        ("gone", Reason::TenantRefused, 2),
        ("paused", Reason::TenantRefused, 1),
    ] {
        let advice = format!("remove [tenants.{tenant}], or set its epoch to {required_epoch}");
        assert_refused(server, tenant, reason, &advice).await;
        assert_tenant_state(server, tenant, "refused").await;
    }
    assert_tenant_state(server, "same", "served").await;
    server.caller("same").set("k", "v").await;
    assert_eq!(fleet.shared.keys("tc:t:*").await, [""; 0]);

    assert!(
        server
            .reload(&fleet.build_config("tenants.gone.epoch = 2"))
            .await
    );
    for tenant in ["placed", "level", "gone"] {
        wait_until_served(server, tenant).await;
    }
    // Without their tables, the records refuse these two, by region and by `refuse`.
    for tenant in ["far", "paused"] {
        assert_tenant_state(server, tenant, "refused").await;
    }
    server.caller("placed").set("k", "v").await;
    assert_eq!(fleet.eu.keys("tc:t:placed:_:k").await.len(), 1);
}

#[tokio::test]
async fn no_revival_a_corrupt_record_is_replaced_only_with_a_backend_and_an_unused_epoch() {
    let mut fleet = Fleet::start(1).await;
    run_tenant_command(&fleet.servers[0], "set acme --backend eu").await;
    fleet.servers[0].caller("acme").set("k", "old").await;
    fleet.servers.clear();
    fs::write(fleet.directory.path().join("tenants/acme.json"), "{").unwrap();

    let server = &Server::start(&fleet.build_config("")).await;
    let advice = "tenant set acme --backend NAME";
    assert_refused(server, "acme", Reason::TenantRefused, advice).await;
    // A deletion must not turn the unknown backend into `shared`.
    run_tenant_command(server, "delete acme").await;
    for line in ["tenant set acme --refuse=false", "offboard --tenant acme"] {
        run_cli(server, line).await.assert_failure(2, advice);
    }
    assert_tenant_command_fails(server, "set acme --backend=", 2, "must not be empty").await;
    let replaced = run_tenant_command(server, "set acme --backend eu").await;
    assert_eq!(replaced["refuse"], true);
    assert!(replaced["epoch"].as_u64().unwrap() > u64::from(u32::MAX));
    run_tenant_command(server, "set acme --refuse=false").await;
    assert_eq!(server.caller("acme").get("k").await, None);
    server.caller("acme").set("k", "new").await;
    assert!(server.caller("acme").has_value("k", "new").await);
    assert_eq!(fleet.shared.keys("*acme*").await, [""; 0]);
}

#[tokio::test]
async fn fairness_an_unreadable_record_refuses_only_its_tenant_until_it_is_repaired() {
    let mut fleet = Fleet::start(1).await;
    for id in ["acme", "globex"] {
        run_tenant_command(&fleet.servers[0], &format!("set {id} --backend eu")).await;
        fleet.servers[0].caller(id).set("k", "v").await;
    }
    fleet.servers.clear();
    let path = fleet.directory.path().join("tenants/acme.json");
    let json = fs::read(&path).unwrap();
    // Unlike a file's permissions, a directory also fails the read for root.
    fs::remove_file(&path).unwrap();
    fs::create_dir(&path).unwrap();

    let server = &Server::start(&fleet.build_config("")).await;
    assert_refused(server, "acme", Reason::TenantRefused, "cannot be read").await;
    assert!(server.caller("globex").has_value("k", "v").await);
    assert_tenant_command_fails(server, "set acme --backend shared", 4, "acme.json").await;

    // The same holds for a record that the log names.
    let log_path = fleet.directory.path().join("changes-v1.log");
    let mut log = fs::File::options().append(true).open(log_path).unwrap();
    std::io::Write::write_all(&mut log, b"\nacme").unwrap();
    run_tenant_command(server, "set globex --plan gold").await;
    assert!(!server.read_log().contains("cannot follow"));

    fs::remove_dir(&path).unwrap();
    fs::write(&path, json).unwrap();
    wait_until_served(server, "acme").await;
    assert!(server.caller("acme").has_value("k", "v").await);
}

#[tokio::test]
async fn placement_a_missing_directory_is_not_an_empty_registry() {
    let mut fleet = Fleet::start(1).await;
    run_tenant_command(&fleet.servers[0], "set acme --backend eu").await;
    fleet.servers.clear();
    let (root, elsewhere) = (fleet.directory.path(), tempfile::tempdir().unwrap());
    for path in [root.to_owned(), root.join("tenants")] {
        let hidden_path = elsewhere.path().join("hidden");
        fs::rename(&path, &hidden_path).unwrap();
        let server = &Server::spawn(&fleet.build_config(""), &[]).await;
        assert_refused(server, "acme", Reason::PlacementOutdated, "not yet read").await;
        assert_tenant_command_fails(server, "set acme --plan gold", 4, "not yet read").await;
        wait_until("the cause is logged", async || {
            server.read_log().contains("does not exist")
        })
        .await;
        assert!(!server.is_ready().await && !path.exists());
        for name in [STOPPED_METRIC, UNREACHABLE_METRIC] {
            wait_until(name, async || server.sum_metric(name).await == 1).await;
        }

        fs::rename(&hidden_path, &path).unwrap();
        wait_until_served(server, "acme").await;
        server.caller("acme").set("k", "v").await;
        for name in [STOPPED_METRIC, UNREACHABLE_METRIC] {
            assert_eq!(server.sum_metric(name).await, 0, "{name}");
        }
    }
    assert_eq!(fleet.shared.keys("*acme*").await, [""; 0]);
}

#[tokio::test]
async fn placement_a_rolling_restart_completes_after_a_restore() {
    let (fleet, backup) = (Fleet::start(2).await, tempfile::tempdir().unwrap());
    let old = &fleet.servers[0];
    run_tenant_command(old, "set acme --backend eu").await;
    copy_registry(fleet.directory.path(), backup.path());
    run_tenant_command(old, "set refused-after-the-backup --refuse").await;
    copy_registry(backup.path(), fleet.directory.path());

    assert_tenant_command_fails(old, "set acme --refuse", 4, "restart every replica").await;
    for server in &fleet.servers {
        wait_until("the restore is logged", async || {
            server.read_log().contains("restart every replica")
        })
        .await;
        assert_eq!(find_refusal(server, "acme").await, None);
    }

    // As in Kubernetes, no old replica exits until a new one is ready.
    let new = &Server::start(&fleet.build_config("")).await;
    assert_eq!(find_refusal(new, "refused-after-the-backup").await, None);
    for server in &fleet.servers {
        assert_refused(
            server,
            "acme",
            Reason::PlacementOutdated,
            "restart this replica",
        )
        .await;
    }
    run_tenant_command(new, "set acme --refuse").await;
    assert_eq!(find_refusal(new, "acme").await, Some(Reason::TenantRefused));
}

#[tokio::test]
async fn a_replica_on_a_restored_copy_serves_once_the_peers_that_were_ahead_are_gone() {
    let (mut fleet, backup) = (Fleet::start(1).await, tempfile::tempdir().unwrap());
    run_tenant_command(&fleet.servers[0], "set acme --backend eu").await;
    copy_registry(fleet.directory.path(), backup.path());
    run_tenant_command(&fleet.servers[0], "set acme --plan gold").await;

    let config = format!(
        "{}registry.directory = {:?}",
        fleet.build_backends_config(),
        backup.path()
    );
    let new = &Server::spawn(&config, &[]).await;
    assert_refused(new, "acme", Reason::PlacementOutdated, "has revision").await;
    assert_eq!(find_refusal(&fleet.servers[0], "acme").await, None);
    fleet.servers.clear();
    wait_until_served(new, "acme").await;
}
