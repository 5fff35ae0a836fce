use std::{ffi::OsString, io, io::Read, os::unix::ffi::OsStringExt};

use anyhow::{Context, Result, ensure};
use clap::{Args, builder::NonEmptyStringValueParser};
use prost_types::Duration;
use serde_json::json;

use crate::{
    cli::{
        connection::{CacheClient, ConnectionOptions},
        entry_options::{NewEntryOptions, parse_proto_duration},
        exit::Exit,
        global_options::GlobalOptions,
    },
    proto::{EntryOptions, SetRequest, set_request::Condition},
};

/// Redis's limit on the length of a string.
const MAX_VALUE_BYTES: u64 = 512 << 20;

#[derive(Args)]
pub struct Set {
    key: String,
    /// Read from standard input if absent or `-`
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    #[command(flatten)]
    entry: NewEntryOptions,
    /// Store only if the key has no value
    #[arg(long, conflicts_with = "if_version")]
    if_absent: bool,
    /// Store only if the key's value has this version
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
    /// With a condition: a repeat with the same id gets the first result, for a minute (2 s at a very high rate)
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    request_id: Option<String>,
    /// Keep the deadline of the key's live value; --ttl applies only if it has none
    #[arg(long)]
    keep_ttl: bool,
    /// Expire after this long without a read; --ttl is then the absolute limit
    #[arg(long, value_name = "TIME", value_parser = parse_proto_duration)]
    sliding: Option<Duration>,
    /// Keep the value this long past its lifetime, to serve as stale
    #[arg(long, value_name = "TIME", value_parser = parse_proto_duration)]
    stale_for: Option<Duration>,
    /// Have one caller reload the value this long before it expires
    #[arg(long, value_name = "TIME", value_parser = parse_proto_duration)]
    refresh_ahead: Option<Duration>,
    /// Shorten the lifetime at random by up to this fraction
    #[arg(long, value_name = "FRACTION")]
    jitter: Option<f64>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl Set {
    pub async fn run(self, global: &GlobalOptions) -> Result<Exit> {
        let value = match self.value {
            Some(value) if value != "-" => value.into_vec(),
            _ => read_value_from_stdin()?,
        };
        let if_absent = self.if_absent.then_some(Condition::IfAbsent(true));
        let request = SetRequest {
            key: self.key,
            value: value.into(),
            ttl: self.entry.ttl,
            tags: self.entry.tags,
            options: Some(EntryOptions {
                sliding: self.sliding,
                stale_for: self.stale_for,
                refresh_ahead: self.refresh_ahead,
                jitter: self.jitter,
            }),
            condition: self.if_version.map(Condition::IfVersion).or(if_absent),
            keep_ttl: self.keep_ttl,
            request_id: self.request_id.unwrap_or_default(),
        };
        let mut server = self.connection.connect(global).await?;
        let reply = server.write(CacheClient::set, request).await?;
        let version = reply.stored.then(|| reply.version.to_string());
        let json = json!({ "stored": reply.stored, "version": version });
        global.print_condition(reply.stored, &json, "not stored: the condition is not met")
    }
}

fn read_value_from_stdin() -> Result<Vec<u8>> {
    let mut value = Vec::new();
    let read = io::stdin()
        .take(MAX_VALUE_BYTES + 1)
        .read_to_end(&mut value);
    let length = read.context("cannot read the value from standard input")?;
    ensure!(
        length as u64 <= MAX_VALUE_BYTES,
        "the value is above 512 MiB"
    );
    Ok(value)
}
