//! The log lines and the metric of refused calls.

use serde_json::{Value, json};

use super::{calls::*, mock_issuer::*, *};
use crate::{lifecycle::run_cli, telemetry::get_metric};

/// The `fields` of each line about a refusal.
fn read_refusals(server: &Server, fields: [&str; 3]) -> Vec<Value> {
    let log = server.read_log();
    let lines = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let refusals = lines.filter(|line| line["message"] == "call refused");
    refusals
        .map(|line| json!(fields.map(|field| &line[field])))
        .collect()
}

#[tokio::test]
async fn a_refusal_is_logged_once_with_the_principal_and_what_it_lacked() {
    let (server, anonymous) = start_server("tenants.slow.calls_per_second = 1").await;
    let token = server.token_for(&TokenSpec {
        tenants: vec!["acme".parse().unwrap()],
        scopes: vec![Scope::Read],
        subject: Some("reports".into()),
        ..TokenSpec::default()
    });
    let reader = anonymous.bearer(&token);
    for _ in 0..5 {
        assert_eq!(reader.write().await, DENIED);
    }
    assert_eq!(reader.tenant("globex").read().await, DENIED);
    let limited = anonymous.bearer(&server.token("slow"));
    wait_until("a call is over the rate limit", async || {
        limited.read().await.is_err()
    })
    .await;

    let expected = json!([
        [
            "tenantcache#reports",
            "the credential does not grant write on space _ of tenant acme",
            0
        ],
        [
            "tenantcache#reports",
            "the credential does not grant tenant globex",
            4
        ],
        [
            "tenantcache",
            "tenant slow is over its calls_per_second of 1",
            0
        ],
    ]);
    assert_eq!(
        json!(read_refusals(&server, ["principal", "error", "suppressed"])),
        expected
    );
    let series = r#"credentials_refused_total{reason="NOT_GRANTED"}"#;
    assert_eq!(get_metric(&server, series).await, 6.0);
    assert!(!server.read_log().contains(&token));
}

#[tokio::test]
async fn the_name_in_a_refused_token_is_logged_as_a_claim() {
    let (server, anonymous) = start_server("").await;
    let foreign_token = sign_token(&"x".repeat(32), "acme", &Scope::ALL, None, HOUR);
    assert_eq!(anonymous.read().await, MISSING);
    assert_eq!(
        anonymous.stream().await.bind(1, &foreign_token).await,
        INVALID
    );
    assert_eq!(
        anonymous.bearer(&sign_expired_token()).read().await,
        EXPIRED
    );

    let expected = json!([
        ["CREDENTIAL_MISSING", null, null],
        ["CREDENTIAL_INVALID", null, "tenantcache"],
        ["CREDENTIAL_EXPIRED", null, "tenantcache"],
    ]);
    assert_eq!(
        json!(read_refusals(
            &server,
            ["reason", "principal", "claimed_principal"]
        )),
        expected
    );
    assert_eq!(
        server
            .sum_metric("tenantcache_credentials_refused_total")
            .await,
        3
    );
    assert!(!server.read_log().contains(&foreign_token));
}

#[tokio::test]
async fn a_principal_cannot_add_a_line_to_a_text_log() {
    let key = SigningKey::generate_ec("1");
    let issuer = MockIssuer::start(vec![key.to_public_jwk()]).await;
    let (server, anonymous) = start_server(&format!(
        "log.format = 'text'\n{}",
        issuer.to_config_table()
    ))
    .await;
    // The error for a token without a tenant names its principal.
    let changes = json!({ "tenant_id": null, "sub": "name\nforged line" });
    let token = key.sign(&merge_json(&issuer.claims(), changes));
    assert_eq!(anonymous.bearer(&token).read().await, DENIED);
    let log = server.read_log();
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains("forged line")));
    assert_eq!(lines.len(), 1, "{log}");
    assert!(
        lines[0].contains(r#"error="the credential does not grant any tenant to "#),
        "{log}"
    );
}

#[tokio::test]
async fn a_call_that_accepts_either_of_two_scopes_counts_a_refusal_only_if_it_fails() {
    let server = Server::start("tenants.acme.refuse = true").await;
    let (get, list, offboard) = ("tenant get acme", "tenant list", "offboard --tenant acme");
    let mut expected_count = 0;
    for (scope, command, is_granted) in [
        (Scope::Operator, get, true),
        (Scope::Operator, list, true),
        (Scope::Admin, get, true),
        (Scope::Admin, list, true),
        (Scope::Admin, offboard, true),
        (Scope::Read, get, false),
        (Scope::Read, list, false),
    ] {
        let token = server.token_for(&TokenSpec {
            tenants: vec!["acme".parse().unwrap()],
            scopes: vec![scope],
            ..TokenSpec::default()
        });
        let output = run_cli(&server, &format!("{command} --token {token}")).await;
        let expected_code = if is_granted { 0 } else { 3 };
        assert_eq!(output.code, expected_code, "{scope}: {command}");
        expected_count += u64::from(!is_granted);
        let count = server.sum_metric("tenantcache_credentials_refused_total");
        assert_eq!(count.await, expected_count, "{scope}: {command}");
        assert_eq!(server.read_log().contains("call refused"), !is_granted);
    }
}
