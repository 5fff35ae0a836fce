use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;

use super::*;

const SECRET: &str = "73019284657301928465730192846573019";

fn load(text: &str, variables: &[(&str, &str)]) -> Result<Config> {
    let variables = variables
        .iter()
        .map(|(name, value)| (format!("TENANTCACHE_{name}").into(), value.into()));
    Config::parse(Some(Path::new("/etc/cache/a.toml")), text, variables)?.into_validated()
}

#[track_caller]
fn assert_rejected(text: &str, variables: &[(&str, &str)], expected: &str) {
    let error = format!("{:#}", load(text, variables).err().expect(expected));
    assert!(error.contains(expected), "{error}");
    assert!(!error.contains(&SECRET[..12]), "{error}");
}

#[test]
fn an_empty_file_serves_from_the_embedded_store_on_loopback() {
    let config = load("", &[]).unwrap();
    assert_eq!(config.listeners.listen.to_string(), "127.0.0.1:50051");
    assert!(config.routing.backends["shared"].is_embedded());
    assert!(config.auth.allow_generated_secret);
}

#[test]
fn loopback_defaults_do_not_apply_to_other_addresses() {
    let mut text = "listen = '0.0.0.0:1'\n".to_owned();
    assert_rejected(&text, &[], "allow_plaintext");
    text += "allow_plaintext = true\n";
    assert_rejected(&text, &[], "memory://");
    text += "backends.shared.url = 'memory://'\n";
    let auth = load(&text, &[]).unwrap().auth;
    let error = auth::Authenticator::new(&auth, 0).err().unwrap();
    assert!(error.to_string().contains("auth.secret"), "{error}");
}

#[test]
fn errors_name_the_file_line_key_and_cause() {
    for (text, expected) in [
        ("\n[l1]\nmax_byte = 1", "a.toml:3: l1.max_byte: unknown key"),
        ("listen = ':1'", "a.toml:1: listen: expected an IP address"),
        ("[tenants.'a b']", "a.toml:1: tenants.a b: tenant must be"),
        ("l1 = 5", "a.toml:1: l1: expected one table"),
        ("[[l1]]", "a.toml:1: l1: expected one table"),
        ("log.level = 'loud'", "log.level: expected one of: error"),
        ("server.drain_delay = 5", "drain_delay: expected a duration"),
        ("server.max_calls = 0", "a.toml: server.max_calls: must be"),
        ("region\u{a0}= 'eu'", "a non-breaking space"),
        ("limits.tags = -1", "limits.tags: expected a whole number"),
        ("\n\nlisten: 1", "a.toml:3: not valid TOML"),
    ] {
        assert_rejected(text, &[], expected);
    }
}

#[test]
fn errors_never_quote_a_secret() {
    for text in [
        format!("auth.secret = \"{SECRET}"),
        format!("auth.secret = {SECRET}"),
        format!("auth.secret = {}", &SECRET[..15]),
        format!("auth.secret = x{SECRET}"),
        format!("auth.secret = '{}'", &SECRET[..15]),
        format!("auth.secrte = '{SECRET}'"),
        format!("auth = '{SECRET}'"),
        format!("unlisted_tenants = '{SECRET}'"),
        format!("backends.shared = 'redis://:{SECRET}@host'"),
        format!("backends.shared.url = 'redis://:{SECRET}@host:port'"),
        format!("backends.shared.url = 'host:6380,password={SECRET},ssl=True'"),
    ] {
        assert_rejected(&text, &[], "a.toml");
    }
}

#[test]
fn variables_override_the_file_and_take_each_settings_type() {
    let variables = [
        ("LISTEN", "localhost:7"),
        ("ALLOW_PLAINTEXT", "True"),
        ("NAMESPACE", "007"),
        ("AUTH__SECRET", SECRET),
        ("SERVER__MAX_CALLS", "12"),
        ("SERVER__DRAIN_DELAY", "3s"),
        ("BACKENDS__SHARED__URL", "redis://127.0.0.1:1"),
    ];
    let text = "listen = '127.0.0.1:6'\nserver.max_connections = 9";
    let config = load(text, &variables).unwrap();
    assert_eq!(config.listeners.listen.to_string(), "127.0.0.1:7");
    assert!(config.listeners.allow_plaintext);
    assert_eq!(config.routing.namespace.as_str(), "007");
    assert_eq!(config.auth.secret, Some(SECRET.into()));
    assert_eq!(config.server.max_calls, 12);
    assert_eq!(config.server.max_connections, 9);
    assert_eq!(config.server.drain_delay.as_secs(), 3);
    assert!(!config.routing.backends["shared"].is_embedded());
}

#[test]
fn variables_keep_the_case_of_tenant_ids() {
    let variables = [
        ("TENANTS__Acme__BACKEND", "shared"),
        ("TENANTS__42__BACKEND", "shared"),
    ];
    let tenants = load("", &variables).unwrap().routing.tenants;
    let ids: Vec<_> = tenants.keys().map(TenantId::as_str).collect();
    assert_eq!(ids, ["42", "Acme"]);
    assert_rejected("[tenants.acme]", &variables, "write acme in place of Acme");
}

#[test]
fn kubernetes_variables_are_not_settings_but_a_misspelt_one_is_an_error() {
    let injected = [
        ("PORT", "tcp://10.0.0.1:50051"),
        ("PORT_50051_TCP_ADDR", "10.0.0.1"),
        ("SERVICE_HOST", "10.0.0.1"),
        ("SERVICE_PORT_GRPC", "50051"),
        ("REDIS_SERVICE_HOST", "10.0.0.2"),
    ];
    load("", &injected).unwrap();
    let expected = "TENANTCACHE_AUTH_SECRET: auth_secret: unknown key";
    assert_rejected("", &[("AUTH_SECRET", SECRET)], expected);
}

#[test]
fn variables_override_list_items() {
    let text = "[[auth.issuers]]\nissuer = 'https://a.example'\naudience = 'x'";
    let variables = [
        ("AUTH__ISSUERS__1__ISSUER", "https://b.example"),
        ("AUTH__ISSUERS__1__AUDIENCE", "x"),
        ("AUTH__MESH__KIND", "istio"),
        ("AUTH__MESH__PROXY_ADDRESSES", "127.0.0.6, ::6"),
    ];
    let auth = load(text, &variables).unwrap().auth;
    let issuers: Vec<_> = auth.issuers.iter().map(|it| &it.issuer).collect();
    assert_eq!(issuers, ["https://a.example", "https://b.example"]);
    assert_eq!(auth.mesh.unwrap().proxy_addresses.len(), 2);
    assert_rejected("", &variables, "item 0 is missing");
}

#[test]
fn numbers_may_be_written_as_templates_write_them() {
    let server = load("[server]\nmax_calls = '7'\nmax_connections = 8.0", &[])
        .unwrap()
        .server;
    assert_eq!((server.max_calls, server.max_connections), (7, 8));

    // One setting of each numeric type.
    for (key, number) in [
        ("plans.gold.weight", 4),
        ("plans.gold.calls_per_second", 4),
        ("plans.gold.max_bytes", 1 << 20),
        ("tenants.acme.weight", 4),
        ("tenants.acme.epoch", 4),
        ("limits.tags", 4),
        ("spaces.shop.jitter", 0),
    ] {
        let expected = load(&format!("{key} = {number}"), &[]).unwrap();
        let variable = (key.replace('.', "__"), number.to_string());
        for actual in [
            load(&format!("{key} = '{number}'"), &[]),
            load(&format!("{key} = {number}.0"), &[]),
            load("", &[(&variable.0, &variable.1)]),
        ] {
            let actual = actual.expect(key);
            assert_eq!(actual.cache, expected.cache, "{key}");
            assert_eq!(actual.routing, expected.routing, "{key}");
        }
    }
}

#[test]
fn an_error_about_a_number_gives_its_range_and_no_rust_type() {
    for (setting, expected) in [
        ("weight = 0", "above zero"),
        ("calls_per_second = '0'", "above zero"),
        ("weight = 65536", "from 0 to 65535"),
        ("weight = 1.5", "from 0 to 65535"),
        ("weight = 'high'", "from 0 to 65535"),
    ] {
        let expected = format!("expected a whole number {expected}");
        assert_rejected(&format!("plans.gold.{setting}"), &[], &expected);
    }
}

/// The shell that exports these variables then runs `tenantcache token`, which reads them as configuration.
#[test]
fn variables_that_the_quick_starts_export_are_accepted() {
    let pages = [
        include_str!("../../README.md"),
        include_str!("../../clients/dotnet/README.md"),
        include_str!("../../clients/go/README.md"),
        include_str!("../../clients/python/README.md"),
    ];
    let variables: Vec<_> = (pages.iter().flat_map(|page| page.lines()))
        .filter_map(|line| line.strip_prefix("export TENANTCACHE_")?.split_once('='))
        .collect();
    assert!(!variables.is_empty());
    load("", &variables).unwrap();
}

#[test]
fn the_manual_lists_every_key() {
    let manual = include_str!("../../docs/configuration.md");
    let mut tables = vec![String::new()];
    let mut key_count = 0;
    while let Some(table) = tables.pop() {
        // The error for an unknown key lists the table's keys.
        let (error, table) = ["", "0__", "X__"]
            .into_iter()
            .find_map(|item| {
                let error = load("", &[(&format!("{table}{item}?"), "")])
                    .err()?
                    .to_string();
                let keys = error.split_once("?: unknown key; the keys here are: ")?.1;
                Some((keys.to_owned(), format!("{table}{item}")))
            })
            .unwrap_or_default();
        for key in error.split_terminator(", ") {
            let mentions = [format!("`{key}`"), format!("{key}]"), format!("[{key}.")];
            let documented = mentions.iter().any(|it| manual.contains(it));
            assert!(documented, "docs/configuration.md lacks {table}{key}");
            tables.push(format!("{table}{key}__"));
            key_count += 1;
        }
    }
    assert!(key_count > 90, "{key_count}");
}

#[test]
fn paths_are_relative_to_the_file() {
    let config = load("unix_listen = 's.sock'\nauth.secret_file = '/run/s'", &[]).unwrap();
    let socket = config.listeners.unix_listen.unwrap();
    assert_eq!(socket, Path::new("/etc/cache/s.sock"));
    assert_eq!(config.auth.secret_file.unwrap(), Path::new("/run/s"));
    let config = load("auth.accepted_secret_files = ['old']", &[]).unwrap();
    assert_eq!(
        config.auth.accepted_secret_files,
        [Path::new("/etc/cache/old")]
    );
}

#[test]
fn every_duration_setting_rejects_an_ambiguous_unit_and_a_missing_unit() {
    for key in [
        "l1.ttl",
        "limits.default_ttl",
        "limits.max_ttl",
        "spaces.shop.ttl",
        "spaces.shop.sliding",
        "spaces.shop.stale_for",
        "spaces.shop.refresh_ahead",
        "spaces.shop.outage_stale_for",
        "backends.shared.timeout",
        "server.max_connection_age",
        "server.drain_delay",
        "server.drain_timeout",
    ] {
        let ambiguous = format!("{key}: the unit M is ambiguous");
        assert_rejected(&format!("{key} = '10M'"), &[], &ambiguous);
        assert_rejected("", &[(&key.replace('.', "__"), "10M")], &ambiguous);
        assert_rejected(&format!("{key} = 300"), &[], "unit needed");
    }
    let issuer = "[[auth.issuers]]\nrefresh_interval = '10M'";
    assert_rejected(issuer, &[], "refresh_interval: the unit M is ambiguous");
}

#[test]
fn bounded_memory_defaults_scale_with_max_memory_and_fit_in_it() {
    for (mib, backend_count) in [(64, 1), (512, 1), (2_048, 1), (2_048, 40), (65_536, 2)] {
        let backends =
            (1..backend_count).map(|index| format!("b{index}.url = 'redis://h:{index}'\n"));
        let backends = String::from_iter(backends);
        let text = format!(
            "server.max_memory = '{mib}MiB'\n[backends]\nshared.url = 'redis://h'\n{backends}"
        );
        let config = load(&text, &[]).unwrap();
        let (pools, max_memory) = (config.cache.pool_limits, ByteSize::mib(mib).0);
        let journals = config
            .routing
            .backends
            .values()
            .map(|it| it.max_journal_bytes.0);
        let total = pools.calls
            + pools.state
            + pools.tracking
            + pools.unauthenticated
            + config.cache.l1.max_bytes.0
            + journals.sum::<u64>();
        assert!(
            (max_memory / 3..max_memory / 4 * 3).contains(&total),
            "{mib}: {total}"
        );
        assert!(config.cache.limits.value_bytes.0 * 4 < pools.calls);
        if mib >= 512 {
            assert_eq!(config.cache.l1.max_bytes.0, max_memory / 8);
            assert_eq!(config.cache.limits.value_bytes, ByteSize::mib(16));
        }
    }
}

#[test]
fn bounded_memory_an_explicit_size_is_kept_if_it_fits_and_otherwise_refused_by_name() {
    let variables = [("SERVER__MAX_MEMORY", "512MiB")];
    let config = load("l1.max_bytes = '256MiB'", &variables).unwrap();
    assert_eq!(config.cache.l1.max_bytes, ByteSize::mib(256));
    assert!(config.routing.backends["shared"].max_bytes < Some(ByteSize::mib(64)));
    for setting in [
        "l1.max_bytes = '400MiB'",
        "server.max_request_bytes = '400MiB'",
        "server.max_connections = 10000",
        "backends.shared.max_bytes = '400MiB'\nbackends.shared.url = 'memory://'",
        "backends.shared.max_journal_bytes = '300MiB'\nbackends.shared.url = 'redis://h'",
        "limits.value_bytes = '64MiB'\nl1.max_bytes = '64MiB'",
    ] {
        assert_rejected(
            setting,
            &variables,
            "server.max_memory: 512.0 MiB is too little",
        );
        assert_rejected(setting, &variables, setting.split(' ').next().unwrap());
    }
    assert_rejected(
        "server.max_memory = '1MiB'",
        &[],
        "must be at least 64.0 MiB",
    );
}

#[test]
fn a_reload_without_changes_keeps_every_size() {
    for text in [
        "",
        "server.max_memory = '64MiB'",
        "server.max_memory = '512MiB'\nl1.max_bytes = '300MiB'",
    ] {
        let running = load(text, &[]).unwrap();
        let mut reloaded = Config::parse(None, text, std::iter::empty()).unwrap();
        reloaded.inherit_sizes(&running);
        let reloaded = reloaded.into_validated().unwrap();
        assert_eq!(
            (reloaded.server, reloaded.cache.l1),
            (running.server, running.cache.l1)
        );
        assert_eq!(reloaded.routing.backends, running.routing.backends);
    }
}

#[test]
fn equivalent_sizes_parse_to_the_same_value() {
    for size in ["'64MiB'", "'64 mib'", "'64Mi'", "'0.0625GiB'", "67_108_864"] {
        let config = load(&format!("l1.max_bytes = {size}"), &[]).unwrap();
        assert_eq!(config.cache.l1.max_bytes.as_u64(), 64 << 20, "{size}");
    }
    for size in ["'1,5GiB'", "'64 megs'", "-1", "1.5"] {
        assert_rejected(
            &format!("l1.max_bytes = {size}"),
            &[],
            "max_bytes: expected",
        );
    }
}

#[test]
fn equivalent_timestamps_parse_to_the_same_value() {
    let hash = "0".repeat(64);
    let table = format!("[[auth.api_keys]]\nname = 'a'\nhash = 'sha256:{hash}'\nexpires = ");
    let expected = Some(UNIX_EPOCH + Duration::from_secs(1_830_297_600));
    for timestamp in [
        "2028-01-01T00:00:00Z",
        "2028-01-01t00:00:00.000z",
        "2028-01-01T01:00:00+01:00",
        "2027-12-31 18:30:00-05:30",
        "2028-01-01 00:00:00",
        "2028-01-01",
    ] {
        for value in [timestamp.to_owned(), format!("'{timestamp}'")] {
            let config = load(&format!("{table}{value}"), &[]).unwrap();
            assert_eq!(config.auth.api_keys[0].expires, expected, "{value}");
        }
    }
    for value in [
        "'01/02/2028'",
        "'2028-02-30'",
        "'2028-01-01 CET'",
        "10:00:00",
    ] {
        assert_rejected(&format!("{table}{value}"), &[], "expires: expected a valid");
    }
}

#[test]
fn a_variable_is_trimmed_of_its_byte_order_mark_and_line_end() {
    let variables = [
        ("NAMESPACE", "shop"),
        ("REGION", "eu"),
        ("UNLISTED_TENANTS", "REFUSE"),
        ("L1__MAX_BYTES", "64MiB"),
        ("SERVER__MAX_CALLS", "12"),
        ("AUTH__SECRET_FILE", "/run/secret"),
        ("BACKENDS__SHARED__URL", "redis://:password@127.0.0.1:1"),
    ];
    let expected = load("", &variables).unwrap();
    let padded = variables.map(|(name, value)| (name, format!("\u{feff}{value}\r\n")));
    let actual = load(
        "",
        &padded.each_ref().map(|(name, value)| (*name, &**value)),
    )
    .unwrap();
    assert_eq!(actual.routing, expected.routing);
    assert_eq!(actual.cache, expected.cache);
    assert_eq!(actual.server, expected.server);
    assert_eq!(actual.auth, expected.auth);
}

#[test]
fn a_byte_order_mark_and_windows_line_ends_are_read() {
    let config = load("\u{feff}namespace = 'a'\r\n[l1]\r\n", &[]).unwrap();
    assert_eq!(config.routing.namespace.as_str(), "a");
}
