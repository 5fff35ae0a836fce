//! Moves and offboarding by one command, and moves under traffic.

use std::{cell::Cell, time::Duration};

use serde_json::json;

use super::*;
use crate::{
    lifecycle::{assert_has_numbered_entries, write_numbered_entries},
    request,
    support::{
        Signal,
        caller::{Caller, Operation, Transport},
        wait_until,
    },
};

const ENTRY_COUNT: usize = 300;

/// Calls of tenant `acme` on every replica. Each caller stays with its replica, as an SDK with one address does.
#[derive(Default)]
struct Traffic {
    round_count: Cell<i64>,
    is_stopping: Cell<bool>,
}

impl Traffic {
    /// Panics if any call fails or returns a wrong result while `action` runs.
    async fn run_during(&self, servers: &[Server], action: impl Future<Output = ()>) {
        write_numbered_entries(&servers[0], "acme", ENTRY_COUNT).await;
        let callers = servers
            .iter()
            .map(|it| it.caller_in("acme", "_", Transport::Stream));
        let callers = Vec::from_iter(callers);
        let loops = (0..callers.len()).map(|index| self.run_rounds(&callers, index));
        tokio::join!(join_all(loops), async {
            self.wait_for_rounds().await;
            action.await;
            self.wait_for_rounds().await;
            self.is_stopping.set(true);
        });
        let counter = callers[0].call(request!(GetCounterRequest { key: "counter" }));
        assert_eq!(counter.await.value, self.round_count.get());
        assert_has_numbered_entries(&servers[1], "acme", ENTRY_COUNT).await;
    }

    async fn run_rounds(&self, callers: &[Caller], index: usize) {
        let (writer, reader) = (&callers[index], &callers[(index + 1) % callers.len()]);
        while !self.is_stopping.get() {
            let (key, value) = (format!("own:{index}"), self.round_count.get().to_string());
            call_like_an_sdk(
                writer,
                request!(SetRequest {
                    key: &key,
                    value: value.clone()
                }),
            )
            .await;
            let read = call_like_an_sdk(reader, request!(GetRequest { key: key })).await;
            assert_eq!(read.value, value);
            let key = format!("key:{}", rand::random_range(0..ENTRY_COUNT));
            assert!(
                call_like_an_sdk(reader, request!(GetRequest { key: key }))
                    .await
                    .found
            );
            call_like_an_sdk(
                writer,
                request!(IncrementRequest {
                    key: "counter",
                    delta: 1,
                    request_id: rand::random::<u64>().to_string()
                }),
            )
            .await;
            self.round_count.update(|count| count + 1);
        }
    }

    async fn wait_for_rounds(&self) {
        let expected = self.round_count.get() + 30;
        wait_until("traffic has flowed", async || {
            self.round_count.get() >= expected
        })
        .await;
    }
}

/// Repeats a call once, at once, if its placement ended while it ran. Every SDK does at least that.
async fn call_like_an_sdk<R: Operation + Clone>(caller: &Caller, request: R) -> R::Response {
    match caller.try_call(request.clone()).await {
        Err(failure) if failure.reason() == Reason::PlacementOutdated => caller.call(request).await,
        outcome => outcome.unwrap(),
    }
}

#[tokio::test]
async fn freshness_no_call_fails_while_a_command_moves_a_tenant_and_back() {
    let fleet = Fleet::start(3).await;
    let moves = async {
        for (index, backend, source) in [(0, "eu", &fleet.shared), (1, "shared", &fleet.eu)] {
            let line = format!("move --tenant acme --to {backend}");
            let moved = run_cli(&fleet.servers[index], &line).await.assert_success();
            assert_eq!(moved.receipt()["complete"], true);
            assert_eq!(source.keys("tc:t:acme:*").await, [""; 0]);
            let record = run_tenant_command(&fleet.servers[2], "get acme").await;
            assert_eq!([&record["backend"], &record["moving_from"]], [backend, ""]);
        }
    };
    Traffic::default().run_during(&fleet.servers, moves).await;
}

#[tokio::test]
async fn freshness_no_call_fails_while_a_file_that_orders_a_move_reaches_replicas_seconds_apart() {
    let (fleet, traffic) = (Fleet::start(0).await, Traffic::default());
    // The same file adds the backend.
    let old_config = format!("backends.shared.url = '{}'", fleet.shared.url());
    let servers = join_all([(); 3].map(|()| Server::start(&old_config))).await;
    let build_config = |fields: &str| {
        let backends = fleet.build_backends_config();
        format!("{backends}tenants.acme = {{ backend = 'eu', epoch = 1{fields} }}")
    };
    let roll_out = async {
        for server in &servers {
            assert_eq!(fleet.eu.keys("tc:t:acme:*").await, [""; 0]);
            assert!(
                server
                    .reload(&build_config(", moving_from = 'shared'"))
                    .await
            );
            // The gap is the subject of the test, and must outlast every lease.
            tokio::time::sleep(Duration::from_millis(1_500)).await;
            traffic.wait_for_rounds().await;
        }
        run_cli(&servers[0], "move --tenant acme")
            .await
            .assert_success();
        for server in &servers {
            assert!(server.reload(&build_config("")).await);
            traffic.wait_for_rounds().await;
        }
    };
    traffic.run_during(&servers, roll_out).await;
    assert_eq!(fleet.shared.keys("tc:t:acme:*").await, [""; 0]);
}

#[tokio::test]
async fn freshness_no_call_fails_when_a_replica_starts_with_a_move_that_its_peers_lack() {
    let (fleet, traffic) = (Fleet::start(2).await, Traffic::default());
    let config =
        fleet.build_config("tenants.acme = { backend = 'eu', epoch = 1, moving_from = 'shared' }");
    let roll_out = async {
        let new = Server::start(&config).await;
        let caller = new.caller("acme");
        caller.set("k", "before").await;
        for server in &fleet.servers {
            traffic.wait_for_rounds().await;
            assert!(server.caller("acme").has_value("k", "before").await);
            assert_eq!(fleet.eu.keys("tc:t:acme:*").await, [""; 0]);
            assert!(server.reload(&config).await);
        }
        run_cli(&new, "move --tenant acme").await.assert_success();
        caller.set("k", "after").await;

        // A replica that starts after the move has begun must not return to the source.
        let late = Server::start(&config).await;
        assert!(late.caller("acme").has_value("k", "after").await);
    };
    traffic.run_during(&fleet.servers, roll_out).await;
    assert_eq!(fleet.shared.keys("tc:t:acme:*").await, [""; 0]);
}

#[tokio::test]
async fn a_move_resumes_on_another_replica_after_a_crash() {
    let fleet = Fleet::start(2).await;
    let (killed, survivor) = (&fleet.servers[0], &fleet.servers[1]);
    write_numbered_entries(killed, "acme", ENTRY_COUNT).await;
    let dry_run = run_cli(killed, "move --tenant acme --to eu --dry-run").await;
    assert_eq!(dry_run.assert_success().totals()["entries"], ENTRY_COUNT);
    (run_cli(killed, "move --tenant acme --to us").await).assert_failure(2, "no [backends.us]");
    (run_cli(killed, "tenant get acme").await).assert_failure(1, "has no record");

    let kill = async {
        wait_until("some keys have moved", async || {
            fleet.eu.keys("*key:*").await.len() > 5
        })
        .await;
        killed.signal(Signal::KILL);
    };
    let (interrupted, ()) = tokio::join!(
        run_cli(killed, "move --tenant acme --to eu --rate 20"),
        kill
    );
    assert_eq!(interrupted.code, 5);
    for line in [
        "move --tenant acme --to shared",
        "tenant set acme --backend shared",
    ] {
        run_cli(survivor, line)
            .await
            .assert_failure(2, "finish that first");
    }
    let resumed = run_cli(survivor, "move --tenant acme --to eu")
        .await
        .assert_success();
    assert_eq!(resumed.receipt()["complete"], true);
    let repeated = run_cli(survivor, "move --tenant acme --to eu")
        .await
        .assert_success();
    assert_eq!(repeated.totals()["unchanged"], true);
    assert_has_numbered_entries(survivor, "acme", ENTRY_COUNT).await;
    assert_eq!(fleet.shared.keys("tc:t:acme:*").await, [""; 0]);

    // `acl` connects to Redis itself, and must find the backend in the record too.
    let disabled = run_cli(survivor, "acl --tenant acme --disable --apply")
        .await
        .assert_success();
    assert_eq!(
        disabled.lines[0]["nodes"],
        json!([format!("127.0.0.1:{}", fleet.eu.port())])
    );
}

#[tokio::test]
async fn a_move_that_could_not_finish_does_not_begin() {
    let fleet = Fleet::start(1).await;
    let server = &fleet.servers[0];
    let alias = fleet.shared.url().replace("127.0.0.1", "localhost");
    let added_backends = format!(
        "alias.url = '{alias}', us.url = '{}/1', eu.url",
        fleet.eu.url()
    );
    let config = fleet.build_config("tenants.listed = {}");
    assert!(
        server
            .reload(&config.replace("eu.url", &added_backends))
            .await
    );
    let _peer = Server::start(&config).await;
    for (arguments, cause) in [
        ("acme --to alias", "is the same store"),
        (
            "acme --to us",
            "another replica's configuration has no [backends.us]",
        ),
        ("listed --to eu", "read-only"),
    ] {
        (run_cli(server, &format!("move --tenant {arguments}")).await).assert_failure(2, cause);
    }
    (run_cli(server, "tenant get acme").await).assert_failure(1, "has no record");
}

#[tokio::test]
async fn erasure_one_command_offboards_a_tenant_that_is_being_written() {
    let fleet = Fleet::start(3).await;
    let servers = &fleet.servers;
    servers[0].caller("acme").set("k", "left on shared").await;
    run_tenant_command(&servers[0], "set acme --backend eu --plan gold").await;
    servers[0].caller("acme-2").set("k", "v").await;
    let writers = servers.iter().map(async |server| {
        let caller = server.caller_in("acme", "_", Transport::Stream);
        loop {
            let set = request!(SetRequest {
                key: rand::random::<u8>().to_string()
            });
            if (caller.try_call(set).await).is_err_and(|it| it.reason() == Reason::TenantRefused) {
                break;
            }
        }
    });
    tokio::join!(join_all(writers), async {
        wait_until("writes arrive", async || {
            fleet.eu.keys("tc:t:acme:*").await.len() > 20
        })
        .await;
        for server in &servers[..2] {
            let output = run_cli(server, "offboard --tenant acme")
                .await
                .assert_success();
            assert_eq!(output.receipt()["complete"], true);
        }
    });
    for redis in [&fleet.shared, &fleet.eu] {
        assert_eq!(redis.keys("tc:t:acme:*").await, [""; 0]);
    }
    assert_eq!(
        run_tenant_command(&servers[2], "get acme").await["deleted"],
        true
    );
    assert!(servers[1].caller("acme-2").has_value("k", "v").await);
}

#[tokio::test]
async fn the_commands_that_errors_suggest_remove_their_causes() {
    let fleet = Fleet::start(1).await;
    let server = &fleet.servers[0];
    // Offboarding also checks `eu`, which is not the tenant's backend.
    let enable_user = ["ACL", "SETUSER", "tc-worker-globex", "~tc:t:globex:*"];
    fleet.eu.run(&enable_user).await;
    for command in [
        "move --tenant acme --to shared --colocate",
        "offboard --tenant globex",
    ] {
        let refused = run_cli(server, command).await.assert_failure(2, "run `");
        (run_cli(server, refused.get_suggested_command()).await).assert_success();
        run_cli(server, command).await.assert_success();
    }

    // `tenant set` cannot change a tenant that has a table.
    let config = fleet.build_config("tenants.listed = {}");
    assert!(server.reload(&config).await);
    (run_cli(server, "move --tenant listed --to shared --colocate").await)
        .assert_failure(2, "set tenants.listed.colocate = true");
}
