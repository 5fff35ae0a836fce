//! Prints a purge's progress and its receipt, for `purge`, `move` and `offboard`.

use anyhow::{Context, Result};
use futures_util::{Stream, TryStreamExt};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tonic::Status;

use super::{
    exit::{CommandError, Exit},
    global_options::GlobalOptions,
    output::format_fields,
};
use crate::proto::{NodeProgress, PurgeReceipt, PurgeResponse};

/// Shows a purge's progress, then its receipt.
pub async fn report_purge(
    progress: impl Stream<Item = Result<PurgeResponse, Status>> + Unpin,
    global: &GlobalOptions,
) -> Result<Exit> {
    // The bar draws on standard error, and only if that is a terminal.
    let bar = match global.json {
        true => ProgressBar::hidden(),
        false => ProgressBar::new(1),
    };
    let style = "{spinner} [{elapsed}] {bar:24} {pos}/{len} nodes, {msg}";
    bar.set_style(ProgressStyle::with_template(style)?);
    let outcome = report_with_bar(progress, &bar, global).await;
    bar.finish_and_clear();
    outcome
}

async fn report_with_bar(
    mut progress: impl Stream<Item = Result<PurgeResponse, Status>> + Unpin,
    bar: &ProgressBar,
    global: &GlobalOptions,
) -> Result<Exit> {
    let mut id = None;
    let failure = loop {
        let response = match progress.try_next().await {
            Ok(Some(response)) => response,
            Ok(None) => {
                break CommandError::new(
                    Exit::Indeterminate,
                    "the progress stream ended before the purge reported done",
                );
            }
            Err(status) => break CommandError::from_status(&status, Exit::Indeterminate),
        };
        let (scanned, deleted) = (HumanCount(response.scanned), HumanCount(response.deleted));
        bar.set_length(response.nodes.len().max(1) as u64);
        bar.set_position(response.nodes.iter().filter(|node| node.done).count() as u64);
        bar.set_message(format!("{scanned} keys scanned, {deleted} matched"));

        let json = json!({
            "id": response.id,
            "scanned": response.scanned,
            "deleted": response.deleted,
            "done": response.done,
            "nodes": format_nodes_json(&response.nodes),
            "receipt": response.receipt.as_ref().map(format_receipt_json),
        });
        let text = response
            .receipt
            .as_ref()
            .map(format_receipt_text)
            .unwrap_or_default();
        let printed = bar.suspend(|| global.print(&json, &text));
        // A failure to print progress is ignored: a closed pipe exits with 0, which would report an
        // unfinished purge as done.
        if response.done {
            return printed.map(|()| Exit::Done);
        }
        // The error that follows a receipt has the id already.
        id = response.receipt.is_none().then_some(response.id);
    };
    match id {
        Some(id) => Err(failure).with_context(|| format!("purge {id}")),
        None => Err(failure.into()),
    }
}

fn format_nodes_json(nodes: &[NodeProgress]) -> Value {
    let node_json = |node: &NodeProgress| {
        json!({
            "node": node.node,
            "scanned": node.scanned,
            "deleted": node.deleted,
            "done": node.done,
            "unconfirmed_replicas": node.unconfirmed_replicas,
        })
    };
    nodes.iter().map(node_json).collect()
}

pub fn format_receipt_json(receipt: &PurgeReceipt) -> Value {
    json!({
        "id": receipt.id,
        "tenant": receipt.tenant,
        "backend": receipt.backend,
        "space": receipt.space,
        "key_prefix_sha256": receipt.key_prefix_sha256,
        "tag_sha256": receipt.tag_sha256,
        "dry_run": receipt.dry_run,
        "complete": receipt.complete,
        "incomplete_reason": receipt.incomplete_reason,
        "scanned": receipt.scanned,
        "deleted": receipt.deleted,
        "nodes": format_nodes_json(&receipt.nodes),
        "start_time": receipt.start_time.map(|time| time.to_string()),
        "end_time": receipt.end_time.map(|time| time.to_string()),
    })
}

pub fn format_receipt_text(receipt: &PurgeReceipt) -> String {
    let outcome = match receipt {
        PurgeReceipt { end_time: None, .. } => "not finished".into(),
        _ if !receipt.complete => format!("incomplete: {}", receipt.incomplete_reason),
        _ if receipt.dry_run => "dry run; nothing was deleted".into(),
        _ => "complete".into(),
    };
    let format_time = |time: Option<prost_types::Timestamp>| time.map(|item| item.to_string());
    let count_label = if receipt.dry_run {
        "matched"
    } else {
        "deleted"
    };
    let mut rows = vec![
        ("purge", receipt.id.clone()),
        ("outcome", outcome),
        ("tenant", receipt.tenant.clone()),
        ("space", receipt.space.clone()),
        ("backend", receipt.backend.clone()),
        ("scanned", receipt.scanned.to_string()),
        (count_label, receipt.deleted.to_string()),
        (
            "started",
            format_time(receipt.start_time).unwrap_or_default(),
        ),
        ("ended", format_time(receipt.end_time).unwrap_or_default()),
    ];
    for node in &receipt.nodes {
        let mut line = format!("{}: {} {count_label}", node.node, node.deleted);
        if node.unconfirmed_replicas > 0 {
            line += &format!("; {} replicas did not confirm", node.unconfirmed_replicas);
        }
        rows.push(("node", line));
    }
    format_fields(&rows)
}
