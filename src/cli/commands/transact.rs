use std::{collections::BTreeMap, ffi::OsString, os::unix::ffi::OsStrExt};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::{ArgGroup, Args, builder::NonEmptyStringValueParser};
use serde_json::json;

use crate::{
    cli::{
        connection::{CacheClient, ConnectionOptions},
        entry_options::NewEntryOptions,
        exit::Exit,
        global_options::GlobalOptions,
        output::escape_text,
    },
    proto::{
        TransactItem, TransactRequest, TransactValue,
        transact_item::{Action, Condition},
    },
};

#[derive(Args)]
#[command(group = ArgGroup::new("items").required(true).multiple(true))]
pub struct Transact {
    /// Require that the key has no value; repeat for several
    #[arg(long, value_name = "KEY", group = "items")]
    if_absent: Vec<String>,
    /// Require that the key's value has this version; repeat for several
    #[arg(long, num_args = 2, value_names = ["KEY", "VERSION"], group = "items")]
    if_version: Vec<String>,
    /// Store a value, with --ttl and --tag; repeat for several
    #[arg(long, num_args = 2, value_names = ["KEY", "VALUE"], allow_negative_numbers = true, group = "items")]
    set: Vec<OsString>,
    /// Remove a key; repeat for several
    #[arg(long, value_name = "KEY", group = "items")]
    remove: Vec<String>,
    #[command(flatten)]
    entry: NewEntryOptions,
    /// A repeat with the same id and keys gets the first result, for a minute (2 s at a very high rate)
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    request_id: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl Transact {
    pub async fn run(self, global: &GlobalOptions) -> Result<Exit> {
        let items = self.build_items()?;
        let request = TransactRequest {
            items: items.clone(),
            request_id: self.request_id.unwrap_or_default(),
        };
        let mut server = self.connection.connect(global).await?;
        let reply = server.write(CacheClient::transact, request).await?;
        let stored = (items.iter().zip(reply.versions))
            .filter(|(item, _)| matches!(item.action, Some(Action::Set(_))));
        let versions =
            BTreeMap::from_iter(stored.map(|(item, version)| (&item.key, version.to_string())));
        let failed_item = items
            .get(reply.failed_index as usize)
            .filter(|_| !reply.applied);
        let failed_key = failed_item.map(|item| item.key.as_str());
        let json =
            json!({ "applied": reply.applied, "versions": versions, "failed_key": failed_key });
        let failed_key = escape_text(failed_key.unwrap_or_default());
        let message = format!("not applied: the condition on {failed_key} is not met");
        global.print_condition(reply.applied, &json, &message)
    }

    /// One item for each key, in the order of the keys, so that the order of the options does not matter to a repeat.
    fn build_items(&self) -> Result<Vec<TransactItem>> {
        let mut conditions = Vec::from_iter(
            self.if_absent
                .iter()
                .map(|key| (key, Condition::IfAbsent(true))),
        );
        for [key, version] in self.if_version.as_chunks().0 {
            let parsed = version.parse().with_context(|| {
                format!("--if-version: VERSION must be an unsigned integer, not {version:?}")
            })?;
            conditions.push((key, Condition::IfVersion(parsed)));
        }
        let mut actions = Vec::from_iter(
            self.remove
                .iter()
                .map(|key| (key.as_str(), Action::Remove(true))),
        );
        for [key, value] in self.set.as_chunks().0 {
            let value = TransactValue {
                value: Bytes::copy_from_slice(value.as_bytes()),
                ttl: self.entry.ttl,
                tags: self.entry.tags.clone(),
                options: None,
            };
            actions.push((
                key.to_str().context("--set: KEY must be UTF-8")?,
                Action::Set(value),
            ));
        }

        let mut items = BTreeMap::<&str, TransactItem>::new();
        for (key, condition) in conditions {
            let earlier = items.entry(key).or_default().condition.replace(condition);
            ensure!(
                earlier.is_none(),
                "a key can have only one --if-absent or --if-version"
            );
        }
        for (key, action) in actions {
            let earlier = items.entry(key).or_default().action.replace(action);
            ensure!(
                earlier.is_none(),
                "a key can have only one --set or --remove"
            );
        }
        let add_key = |(key, item): (&str, _)| TransactItem {
            key: key.into(),
            ..item
        };
        Ok(items.into_iter().map(add_key).collect())
    }
}
