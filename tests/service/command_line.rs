//! The CLI's data commands: arguments, output and exit codes.

use std::process::{Output, Stdio};

use serde_json::{Value, json};
use tenantcache::proto::SetRequest;
use tokio::io::AsyncWriteExt;

use crate::support::{Server, Signal, server::create_command};

/// Runs the space-separated `arguments` as tenant 42, asserts exit code `code`, and returns stdout.
async fn run_cli(server: &Server, code: i32, arguments: &str) -> String {
    let arguments: Vec<_> = arguments.split(' ').chain(["--tenant", "42"]).collect();
    expect_exit_code(server.run(&arguments).await, code)
}

async fn run_cli_json(server: &Server, code: i32, arguments: &str) -> Value {
    let lines = run_cli(server, code, &format!("{arguments} --json")).await;
    serde_json::from_str(lines.lines().last().unwrap()).unwrap()
}

/// Asserts that the process exited with `code`, and returns its stdout.
#[track_caller]
pub fn expect_exit_code(output: Output, code: i32) -> String {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn values_are_set_read_and_invalidated() {
    let server = Server::start("").await;
    for removal in ["remove k", "invalidate-tag t", "invalidate-tenant"] {
        run_cli(&server, 0, "set k -1 --tag t --ttl 1h").await;
        assert_eq!(run_cli(&server, 0, "get k").await, "-1");
        run_cli(&server, 1, "get k --space other").await;
        run_cli(&server, 0, removal).await;
        assert_eq!(run_cli(&server, 1, "get k").await, "", "{removal}");
    }
    let miss = run_cli_json(&server, 1, "get k").await;
    assert_eq!(miss, json!({ "found": false }));
}

#[tokio::test]
async fn every_duration_flag_rejects_an_ambiguous_unit() {
    for arguments in [
        "token --tenant 42 --ttl",
        "set k v --ttl",
        "set k v --sliding",
        "get k --timeout",
        "counter add k --ttl",
        "lock acquire k --ttl",
        "top --interval",
        "bench --duration",
    ] {
        let mut command = create_command();
        let output = command.args(arguments.split(' ')).arg("10M").output();
        let output = output.await.unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(stderr.contains("M is ambiguous"), "{arguments}: {stderr}");
        assert_eq!(output.status.code(), Some(2));
    }
}

/// An unset shell variable expands to an empty argument, which must not be taken as an absent option.
#[tokio::test]
async fn every_id_option_rejects_an_empty_value() {
    let server = Server::start("").await;
    for (command, option, expected) in [
        ("set k v --if-absent", "--request-id", "--request-id"),
        ("transact --set k v", "--request-id", "--request-id"),
        ("counter add k", "--request-id", "request_id"),
        ("lock acquire k", "--owner", "owner"),
        ("set k v", "--space", "--space"),
        ("set k v", "--tag", "tag"),
        ("purge", "--tag", "tag"),
        ("purge", "--prefix", "key_prefix"),
        ("purge", "--receipt", "purge's id"),
        ("move", "--to", "--to"),
        ("token", "--subject", "--subject"),
        ("acl", "--backend", "no Redis backend"),
        ("acl", "--admin-user", "a value is required"),
    ] {
        let arguments = command.split(' ').chain(["--tenant", "42", option, ""]);
        let output = server.run(&Vec::from_iter(arguments)).await;
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(stderr.contains(expected), "{command} {option}: {stderr}");
        expect_exit_code(output, 2);
    }
    run_cli(&server, 1, "get k").await;
}

#[tokio::test]
async fn a_token_and_variables_work_with_a_byte_order_mark_and_a_line_end() {
    let server = Server::start("").await;
    server.caller("42").set("k", "v").await;
    let add_file_markers = |value: &str| format!("\u{feff}{value}\r\n");
    let token = add_file_markers(&server.token("42"));

    let output = server.run(&["get", "k", "--token", &token]).await;
    assert_eq!(expect_exit_code(output, 0), "v");

    let mut command = server.command(&["get", "k"]);
    command.env("TENANTCACHE_TOKEN", &token);
    command.env("TENANTCACHE_ADDRESS", add_file_markers(&server.url()));
    command.env("TENANTCACHE_TENANT", add_file_markers("42"));
    command.env("TENANTCACHE_SPACE", add_file_markers("_"));
    assert_eq!(expect_exit_code(command.output().await.unwrap(), 0), "v");
}

#[tokio::test]
async fn a_large_binary_value_round_trips_through_stdin_and_stdout() {
    let server = Server::start("").await;
    let value: Vec<u8> = (0..=255).cycle().take(5 << 20).collect();
    let mut set = server.command(&["set", "k", "--tenant", "42"]);
    let mut set = set.stdin(Stdio::piped()).spawn().unwrap();
    set.stdin.take().unwrap().write_all(&value).await.unwrap();
    assert!(set.wait().await.unwrap().success());

    assert!(server.run(&["get", "k", "--tenant", "42"]).await.stdout == value);
    let entry = run_cli_json(&server, 0, "get k").await;
    assert!(entry["value_base64"].as_str().unwrap().starts_with("AAEC"));
}

#[tokio::test]
async fn remove_ttl_and_space_commands() {
    let server = Server::start("").await;
    for _ in 0..2 {
        run_cli(
            &server,
            0,
            "set k 1 --ttl 1h --if-absent --request-id first",
        )
        .await;
    }
    run_cli(&server, 0, "set-ttl k 3h").await;
    run_cli(&server, 0, "set k 2 --keep-ttl").await;
    assert_eq!(
        run_cli(&server, 0, "counter add k --if-exists").await,
        "3\n"
    );
    assert!(run_cli_json(&server, 0, "get k").await["ttl_ms"].as_u64() > Some(7_200_000));
    run_cli(&server, 0, "set k v --space shop").await;
    assert_eq!(run_cli(&server, 0, "spaces").await, "_\nshop\n");

    assert_eq!(run_cli(&server, 0, "get-and-remove k").await, "3");
    for miss in [
        "get-and-remove k",
        "set-ttl k 1h",
        "counter add k --if-exists",
        "remove k --must-exist",
    ] {
        run_cli(&server, 1, miss).await;
    }
    assert_eq!(run_cli_json(&server, 0, "remove k").await["existed"], false);
    run_cli(&server, 0, "remove k --must-exist --space shop").await;
}

#[tokio::test]
async fn conditional_and_sliding_sets() {
    let server = Server::start("").await;
    let first = run_cli_json(&server, 0, "set k a --if-absent").await;
    run_cli(&server, 1, "set k b --if-absent").await;
    let version = first["version"].as_str().unwrap();
    let replace = format!("set k cc --sliding 1h --tag t --if-version {version}");
    run_cli(&server, 0, &replace).await;
    run_cli(&server, 1, &replace).await;

    run_cli(&server, 0, "refresh k").await;
    run_cli(&server, 1, "refresh absent").await;
    let entry = run_cli_json(&server, 0, "inspect k").await;
    assert_eq!(entry["size"], 2);
    assert_eq!(entry["sliding_ms"], 3_600_000);
    assert_eq!(entry["tags"], json!(["t"]));
}

#[tokio::test]
async fn counters_locks_and_sets() {
    let server = Server::start("").await;
    for (arguments, code, output) in [
        ("counter get n", 1, ""),
        ("counter add n", 0, "1\n"),
        ("counter add n -5 --request-id once", 0, "-4\n"),
        ("counter add n -5 --request-id once", 0, "-4\n"),
        ("counter get n", 0, "-4\n"),
        ("lock acquire l --owner a --ttl 1h", 0, ""),
        ("lock acquire l --owner b", 1, ""),
        ("lock renew l --owner a", 0, ""),
        ("lock release l --owner b", 1, ""),
        ("lock release l --owner a", 0, ""),
        ("members add s x y", 0, "2\n"),
        ("members contains s x y", 0, ""),
        ("members remove s y z", 0, "1\n"),
        ("members contains s x y", 1, ""),
        ("members list s", 0, "x\n"),
        ("counter add s", 2, ""),
    ] {
        assert_eq!(
            run_cli(&server, code, arguments).await,
            output,
            "{arguments}"
        );
    }
}

#[tokio::test]
async fn control_characters_in_keys_and_tags_are_escaped() {
    let server = Server::start("").await;
    let control_characters = "k\x1b[2J\n\u{9b}";
    let request = SetRequest {
        key: control_characters.into(),
        tags: vec![control_characters.into()],
        ..SetRequest::default()
    };
    server.client("42").set(request).await.unwrap();
    run_cli(&server, 0, "set other v").await;

    let escaped = "k\\u{1b}[2J\\n\\u{9b}\n";
    assert_eq!(run_cli(&server, 0, "keys k").await, escaped);
    assert_eq!(
        run_cli_json(&server, 0, "keys k").await["key"],
        control_characters
    );
    let description = run_cli(&server, 0, &format!("inspect {control_characters}")).await;
    assert!(description.contains(escaped), "{description}");
}

#[tokio::test]
async fn each_failure_class_has_its_own_exit_code() {
    let mut server = Server::start("limits.key_bytes = 8").await;
    let token = run_cli(&server, 0, "token --scope read").await;
    let run_as_reader = async |arguments: &[&str]| {
        let mut command = create_command();
        command.args(arguments).args(["--address", &server.url()]);
        command.args(["--token", &token]).output().await.unwrap()
    };
    expect_exit_code(run_as_reader(&["get", "k"]).await, 1);
    expect_exit_code(run_as_reader(&["get", "k", "--tenant", "43"]).await, 3);
    expect_exit_code(run_as_reader(&["get", "k", "--tenant", "4*"]).await, 2);
    expect_exit_code(run_as_reader(&["get", "too-long-a-key"]).await, 2);
    let denied = run_as_reader(&["set", "k", "v", "--json"]).await;
    let error: Value = serde_json::from_slice(&denied.stderr).unwrap();
    assert_eq!(error["reason"], "ERROR_REASON_NOT_GRANTED");
    expect_exit_code(denied, 3);

    server.signal(Signal::STOP);
    run_cli(&server, 4, "get k --timeout 1s").await;
    run_cli(&server, 5, "set k v --timeout 2s").await;
    server.signal(Signal::KILL);
    server.wait_for_exit().await;
    let missing_socket = server.directory.path().join("absent.sock");
    let arguments = format!("set k v --address unix:{}", missing_socket.display());
    run_cli(&server, 4, &arguments).await;
}

#[tokio::test]
async fn a_purge_that_omits_a_space_reports_its_id_once_and_advises_no_repeat() {
    let server = Server::start("").await;
    run_cli(&server, 0, "set a v --space shop").await;
    let arguments = ["purge", "--tenant", "42", "--prefix", "a", "--json"];
    let output = server.run(&arguments).await;
    let error: Value = serde_json::from_slice(&output.stderr).unwrap();
    let stdout = expect_exit_code(output, 5);
    let progress: Value = serde_json::from_str(stdout.lines().last().unwrap()).unwrap();
    let id = progress["id"].as_str().unwrap();
    let cause = progress["receipt"]["incomplete_reason"].as_str().unwrap();
    assert_eq!(error["error"], format!("purge {id} is incomplete: {cause}"));
}

#[tokio::test]
async fn erasure_purge_supports_filters_dry_runs_and_receipts() {
    let server = Server::start("").await;
    for arguments in ["set a1 v", "set a2 v", "set b v", "set a1 v --space other"] {
        run_cli(&server, 0, arguments).await;
    }
    let dry_run = run_cli_json(&server, 5, "purge --prefix a --dry-run").await;
    assert_eq!(dry_run["deleted"], 2);
    run_cli(&server, 0, "get a1").await;

    let purge = run_cli_json(&server, 0, "purge --prefix a --space _").await;
    assert_eq!(
        (&purge["deleted"], &purge["done"]),
        (&2.into(), &true.into())
    );
    assert_eq!(run_cli(&server, 0, "keys").await, "b\n");
    let lookup = format!("purge --receipt {}", purge["id"].as_str().unwrap());
    assert_eq!(run_cli_json(&server, 0, &lookup).await, purge["receipt"]);

    run_cli(&server, 0, "purge --space _").await;
    run_cli(&server, 1, "get b").await;
    run_cli(&server, 0, "get a1 --space other").await;
    assert!(run_cli(&server, 0, "purge").await.contains("complete"));
    run_cli(&server, 1, "get a1 --space other").await;
}
