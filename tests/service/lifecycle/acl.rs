//! `tenantcache acl`: Redis users for the service and for workers, which are tenant processes with
//! direct Redis access.

use redis::{RedisResult, aio::MultiplexedConnection};

use super::{two_backends::TwoBackends, *};
use crate::support::redis::{Cluster, Redis, Sentinel};

const PASSWORD: &str = "hunter2-Zq9";

fn write_password_file(server: &Server) -> String {
    let file = build_temp_path(server, "password");
    std::fs::write(&file, format!("{PASSWORD}\r\n")).unwrap();
    file
}

async fn connect_as_worker(node: &Redis) -> MultiplexedConnection {
    let url = format!(
        "redis://tc-worker-acme:{PASSWORD}@127.0.0.1:{}/?protocol=resp3",
        node.port()
    );
    let config = redis::AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let client = redis::Client::open(url).unwrap();
    client
        .get_multiplexed_async_connection_with_config(&config)
        .await
        .unwrap()
}

async fn send_command(worker: &mut MultiplexedConnection, line: &str) -> RedisResult<()> {
    let arguments = Vec::from_iter(line.split(' '));
    redis::cmd(arguments[0])
        .arg(&arguments[1..])
        .exec_async(worker)
        .await
}

async fn apply_worker_acl(server: &Server) {
    let file = write_password_file(server);
    let applied = run_cli(
        server,
        &format!("acl --tenant acme --apply --password-file {file}"),
    )
    .await
    .assert_success();
    assert!(!applied.lines[0].to_string().contains(PASSWORD));
}

#[tokio::test]
async fn isolation_a_worker_reaches_only_its_own_tenants_keys_and_channels() {
    let (redis, redis_7, valkey) = tokio::join!(
        Redis::start(),
        Redis::start_version_7(),
        Redis::start_valkey()
    );
    for node in [redis, redis_7, valkey] {
        let server = Server::start(&format!("backends.shared.url = '{}'", node.url())).await;
        server.caller("acme-2").set("k", "v").await;
        apply_worker_acl(&server).await;
        let mut worker = connect_as_worker(&node).await;
        for allowed in [
            "SET tc:t:acme:k v",
            "GET tc:t:acme:k",
            "RPUSH tc:t:acme:queue job",
            "ZADD tc:t:acme:rank 1 a",
            "EXPIRE tc:t:acme:k 100",
            "PUBLISH tc:t:acme:news v",
            "SELECT 0",
            "EVAL return(redis.call('GET',KEYS[1])) 1 tc:t:acme:k",
        ] {
            send_command(&mut worker, allowed).await.expect(allowed);
        }
        for denied in [
            "GET tc:t:acme-2:_:k",
            "MGET tc:t:acme:k tc:t:acme-2:_:k",
            "EXISTS tc:t:acme-2:_:k",
            "DEL tc:t:acme-2:_:k",
            "RENAME tc:t:acme:k tc:t:acme-2:_:k",
            "SORT tc:t:acme:queue GET tc:t:acme-2:_:*",
            "EVAL return(redis.call('GET','tc:t:acme-2:_:k')) 0",
            "EVAL return(redis.call('KEYS','*')) 0",
            "KEYS *",
            "SCAN 0",
            "RANDOMKEY",
            "DBSIZE",
            "INFO",
            "CLIENT LIST",
            "MONITOR",
            "SLOWLOG GET",
            "FLUSHALL",
            "FLUSHDB",
            "SWAPDB 0 1",
            "SCRIPT FLUSH",
            "SELECT 1",
            "MOVE tc:t:acme:k 1",
            "COPY tc:t:acme:k tc:t:acme:k DB 1",
            "SUBSCRIBE tc:coherence:0",
            "SUBSCRIBE tc:t:acme-2:news",
            "PSUBSCRIBE *",
            "PUBLISH tc:coherence:0 v",
            "PUBSUB CHANNELS",
            "CLIENT TRACKING on BCAST",
            "ACL LIST",
        ] {
            let error = send_command(&mut worker, denied)
                .await
                .expect_err(denied)
                .to_string();
            assert!(
                ["ermission", "ACL", "user executing the script"]
                    .iter()
                    .any(|text| error.contains(text)),
                "{denied}: {error}"
            );
        }
        run_cli(&server, "purge --tenant acme")
            .await
            .assert_success();
        assert_eq!(node.keys("tc:t:acme:*").await, [""; 0]);
        assert!(server.caller("acme-2").has_value("k", "v").await);
    }
}

#[tokio::test]
async fn a_move_does_not_start_while_the_worker_can_write() {
    let fixture = TwoBackends::start().await;
    let server = &fixture.server;
    server.caller("acme").set("k", "v").await;
    apply_worker_acl(server).await;
    let mut worker = connect_as_worker(&fixture.redis).await;
    fixture.begin_move().await;
    run_cli(server, "move --tenant acme --assume-no-worker")
        .await
        .assert_failure(2, "tc-worker-acme is enabled");
    // Disabling the user leaves its existing connections open.
    fixture
        .redis
        .run(&["ACL", "SETUSER", "tc-worker-acme", "off"])
        .await;
    let refused = run_cli(server, "move --tenant acme")
        .await
        .assert_failure(2, "is enabled");
    assert_eq!(fixture.list_eu_keys("tc:t:*").await, [""; 0]);

    run_cli(server, refused.get_suggested_command())
        .await
        .assert_success();
    send_command(&mut worker, "SET tc:t:acme:late v")
        .await
        .unwrap_err();
    run_cli(server, "move --tenant acme").await.assert_success();

    fixture
        .redis
        .run(&["ACL", "SETUSER", "default", "-acl|getuser"])
        .await;
    run_cli(server, "move --tenant acme")
        .await
        .assert_failure(2, "cannot tell");
    run_cli(server, "move --tenant acme --assume-no-worker")
        .await
        .assert_success();
}

#[tokio::test]
async fn the_services_user_is_the_documented_one_on_every_node() {
    let cluster = Cluster::start_with_replicas().await;
    let server = Server::spawn(&format!("backends.shared.url = '{}'", cluster.url()), &[]).await;
    let file = write_password_file(&server);
    let applied = run_cli(
        &server,
        &format!("acl --service --apply --password-file {file}"),
    )
    .await
    .assert_success();
    for node in &cluster.nodes {
        node.run(&["AUTH", "tc-service", PASSWORD]).await;
    }

    let backends_doc = include_str!("../../../docs/backends.md");
    let documented = backends_doc
        .split(">PASSWORD")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let rules = applied.lines[0]["rules"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rule| rule.as_str().unwrap());
    let granted = Vec::from_iter(rules.skip_while(|rule| !rule.starts_with('~')));
    assert_eq!(granted, Vec::from_iter(documented.split_whitespace()));
}

#[tokio::test]
async fn a_user_is_applied_behind_sentinel_by_an_administrator() {
    let sentinel = Sentinel::start().await;
    let server = Server::start(&format!("[backends.shared]\n{}", sentinel.settings())).await;
    let (file, admin) = (write_password_file(&server), format!(">{PASSWORD}"));
    for node in &sentinel.nodes {
        node.run(&["ACL", "SETUSER", "admin", "on", &admin, "+@all"])
            .await;
        node.run(&["ACL", "SETUSER", "default", "-acl|setuser"])
            .await;
    }
    let apply = format!("acl --tenant acme --apply --password-file {file}");
    run_cli(&server, &apply)
        .await
        .assert_failure(5, "acl|setuser");
    run_cli(
        &server,
        &format!("{apply} --admin-user admin --admin-password-file {file}"),
    )
    .await
    .assert_success();
    for node in &sentinel.nodes {
        node.run(&["AUTH", "tc-worker-acme", PASSWORD]).await;
    }
}
