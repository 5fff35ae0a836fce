//! Scans every primary for the keys that match a pattern, and fails if it may have missed one.
//!
//! SCAN's guarantee holds for one node only, so a key that moves between nodes during a pass can be missed.
//! A pass therefore counts only if the topology snapshots before and after it are equal, and is otherwise
//! repeated. The store limits the rate (`scan_rate`).

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join, join_all};

use crate::{
    backend::{KeyPattern, Store, TopologySnapshot},
    model::{Error, Reason, Result},
    runtime::coop,
};

/// Small, since other tenants' commands wait while Redis works through a page.
const SCAN_PAGE_KEYS: usize = 300;
const MAX_PASSES: u32 = 4;
/// Multiplied by the number of failed passes. The delays add up to 3 s, which outlasts a slot migration or
/// a reconnection.
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// About ten seconds, at the delay that an overloaded store asks for.
const MAX_OVERLOAD_RETRIES: u32 = 100;

/// Receives a scan's keys. A page has no duplicates, but a key can recur: SCAN repeats keys, a page is
/// retried after an overload, and each pass starts over. A visitor that must act once per key keeps a
/// `KeySet`.
pub trait KeyVisitor: Sync {
    /// The primaries to scan in a pass under `topology`.
    fn select_nodes(
        &self,
        topology: &TopologySnapshot,
    ) -> impl Future<Output = Vec<String>> + Send {
        std::future::ready(topology.primaries.clone())
    }

    fn begin_pass(&self, _nodes: &[String]) {}

    /// Called sequentially for the pages of one node, and concurrently for different nodes.
    fn visit_page(&self, node: &str, keys: Vec<Bytes>) -> impl Future<Output = Result<()>> + Send;

    fn finish_node(&self, _node: &str) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// Fails with `Incomplete`, and the last pass's cause.
pub async fn scan_keys(
    store: &dyn Store,
    pattern: &KeyPattern,
    visitor: &impl KeyVisitor,
) -> Result<()> {
    let mut pass_count = 1;
    while let Err(cause) = run_pass(store, pattern, visitor).await {
        if pass_count == MAX_PASSES {
            return Err(incomplete_error(cause));
        }
        tokio::time::sleep(RETRY_DELAY * pass_count).await;
        pass_count += 1;
    }
    Ok(())
}

pub fn incomplete_error(cause: impl std::fmt::Display) -> Error {
    Error::new(Reason::Incomplete, cause)
}

/// Advises a repeat only if `can_retry`, which is false where the same request would fail again.
pub fn incomplete_job_error(job: &str, cause: &str, can_retry: bool) -> Error {
    let advice = if can_retry { ", so repeat it" } else { "" };
    incomplete_error(format_args!("{job} is incomplete{advice}: {cause}"))
}

async fn run_pass(
    store: &dyn Store,
    pattern: &KeyPattern,
    visitor: &impl KeyVisitor,
) -> Result<()> {
    let before = store.read_topology().await?;
    let nodes = visitor.select_nodes(&before).await;
    visitor.begin_pass(&nodes);
    let nodes = nodes.iter();
    // Not `try_join_all`: a failure on one node must not cancel the visitor on another.
    let results = join_all(nodes.map(|node| scan_node(store, node, pattern, visitor))).await;
    results.into_iter().collect::<Result<()>>()?;

    let after = store.read_topology().await?;
    if !(before.settled && after.settled) {
        return Err(incomplete_error("slots of the cluster are moving"));
    }
    if before != after {
        return Err(incomplete_error(
            "a primary or its slots changed during the scan",
        ));
    }
    Ok(())
}

async fn scan_node(
    store: &dyn Store,
    node: &str,
    pattern: &KeyPattern,
    visitor: &impl KeyVisitor,
) -> Result<()> {
    let scan_page = async |cursor: Bytes| {
        store
            .scan_matching(node, pattern, &cursor, SCAN_PAGE_KEYS)
            .await
    };
    let mut next_page = Some(scan_page(Bytes::new()).await);
    while let Some(page) = next_page.transpose()? {
        let prefetch = OptionFuture::from(page.next_cursor.map(scan_page));
        let (visit_result, prefetched_page) =
            join(deliver_page(visitor, node, page.keys), prefetch).await;
        visit_result?;
        next_page = prefetched_page;
        // The embedded store's futures are always ready, so without this the scan would never yield.
        coop::yield_to_runtime().await;
    }
    visitor.finish_node(node).await
}

async fn deliver_page(visitor: &impl KeyVisitor, node: &str, mut keys: Vec<Bytes>) -> Result<()> {
    keys.sort_unstable();
    keys.dedup();
    retry_if_overloaded(|| visitor.visit_page(node, keys.clone())).await
}

/// An overload is temporary and says nothing about the topology, so it should not fail the pass.
pub async fn retry_if_overloaded<T, F>(attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    for _ in 0..MAX_OVERLOAD_RETRIES {
        let delay = match attempt().await {
            Err(error) if error.reason == Reason::Overloaded => {
                error.retry_after.unwrap_or(RETRY_DELAY)
            }
            outcome => return outcome,
        };
        tokio::time::sleep(delay).await;
    }
    attempt().await
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;
    use crate::{backend, model::keys::Namespace};

    #[derive(Default)]
    struct OverloadedVisitor {
        pass_count: AtomicU32,
        visit_count: AtomicU32,
    }

    impl KeyVisitor for OverloadedVisitor {
        fn begin_pass(&self, _: &[String]) {
            self.pass_count.fetch_add(1, Relaxed);
        }

        async fn visit_page(&self, _: &str, _: Vec<Bytes>) -> Result<()> {
            match self.visit_count.fetch_add(1, Relaxed) < 2 * MAX_PASSES {
                true => Err(Error::overloaded("the queue is full").retry_after(Duration::ZERO)),
                false => Ok(()),
            }
        }
    }

    #[tokio::test]
    async fn an_overload_retries_the_page_within_the_same_pass() {
        let settings = backend::Settings::embedded();
        let store = backend::open("shared", &settings, &Namespace::default()).unwrap();
        let visitor = OverloadedVisitor::default();
        scan_keys(&*store, &KeyPattern::default(), &visitor)
            .await
            .unwrap();
        assert_eq!(visitor.pass_count.into_inner(), 1);
        assert_eq!(visitor.visit_count.into_inner(), 2 * MAX_PASSES + 1);
    }
}
