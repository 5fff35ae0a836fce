//! Confines the purge of a colocated tenant to its shard, where that is certain to miss no key.
//!
//! The other shards can have keys from an epoch in which the tenant was spread. So a purge scans them all, until one
//! has left none there. That purge stores a *colocation marker* with the tenant's epoch and the topology's
//! fingerprint. While both are unchanged, no key can have appeared on another shard:
//!
//! - Only a spread placement writes there. It has another epoch, and its fence also deletes the marker.
//! - A restart, a failover or a slot's migration could bring keys there, and each changes the fingerprint.
//! - A worker can write there at any time, so the marker is not used while the tenant has a Redis user,
//!   even a disabled one.
//!
//! If Redis evicts the marker, the next purge scans every shard.

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    deleter::Deleter, filter::PurgeFilter, receipt::require_confirmed_replicas, state::PurgeState,
};
use crate::{
    backend::{Command, TopologySnapshot},
    cache::Space,
    lifecycle::scan::{KeyVisitor, scan_keys},
    model::{
        Result,
        keys::{KeyLayout, split_key},
    },
    routing::Backend,
};

const MARKER_TTL_MS: u64 = 365 * 24 * 60 * 60 * 1_000;

pub struct SingleShardScan<'a> {
    state: &'a PurgeState,
    space: &'a Space,
    deleter: Deleter<'a>,
    /// `Some` while the current pass covers every shard, and has left no key outside the tenant's.
    new_marker: Mutex<Option<NewMarker>>,
}

struct NewMarker {
    record: Bytes,
    /// The primary that has the tenant's slot.
    own_node: String,
}

impl<'a> SingleShardScan<'a> {
    /// Returns `None` unless `backend` is a cluster on which the tenant is colocated.
    pub fn new(state: &'a PurgeState, backend: &'a Backend) -> Option<Self> {
        let space = state.target.live_space.as_deref()?;
        let placement = &space.placement;
        let is_colocated =
            placement.layout == KeyLayout::Colocated && placement.is_own_backend(backend);
        (is_colocated && backend.is_cluster()).then(|| Self {
            state,
            space,
            deleter: Deleter::new(state, backend),
            new_marker: Mutex::default(),
        })
    }

    pub async fn run_scan(&self) -> Result<()> {
        let (state, placement) = (self.state, &self.space.placement);
        // The filter does not narrow the pattern, since a marker is about all of the tenant's keys.
        scan_keys(
            &*placement.backend.store,
            &state.target.tenant_pattern,
            self,
        )
        .await?;
        // The purge that is repeated for an unconfirmed Redis replica must check that shard again.
        let is_confirmed = require_confirmed_replicas(&state.receipt.lock()).is_ok();
        let is_proven = is_confirmed && !state.dry_run && placement.check_not_ended().is_ok();
        let new_marker = self.new_marker.lock().take();
        if let Some(NewMarker { record, .. }) = new_marker.filter(|_| is_proven) {
            let (key, ttl) = (
                self.space.tenant.keys.build_colocation_marker(),
                MARKER_TTL_MS,
            );
            if let Err(error) = placement
                .backend
                .run(&key, Command::Put { record, ttl })
                .await
            {
                tracing::warn!(%error, "cannot store a colocation marker, so the next purge scans every shard");
            }
        }
        Ok(())
    }

    /// The marker that a scan under `topology` would store. `None` if something else may write to another shard.
    async fn build_marker(&self, topology: &TopologySnapshot) -> Option<NewMarker> {
        let (placement, store) = (&self.space.placement, &self.space.placement.backend.store);
        // Until then a peer may still serve a spread placement.
        placement.wait_until_active().await.ok()?;
        for node in &topology.primaries {
            if store.has_user(node, &self.state.target.worker_user).await != Ok(false) {
                return None;
            }
        }
        // If the slot has moved since `topology` was read, the pass fails.
        let primaries = store.primaries().borrow().clone();
        let own_node = primaries.find_address(self.space.tenant.keys.generation())?;
        let fields = [placement.epoch, topology.fingerprint];
        Some(NewMarker {
            record: fields.map(u64::to_be_bytes).concat().into(),
            own_node: own_node.clone(),
        })
    }

    /// Whether the purge deletes `key` whatever it holds.
    fn is_deleted(&self, key: &[u8]) -> bool {
        let target = &self.state.target;
        matches!(target.filter, PurgeFilter::All) && target.covers_key(&split_key(key))
    }
}

impl KeyVisitor for SingleShardScan<'_> {
    async fn select_nodes(&self, topology: &TopologySnapshot) -> Vec<String> {
        let mut new_marker = self.build_marker(topology).await;
        let (backend, key) = (
            &self.space.placement.backend,
            self.space.tenant.keys.build_colocation_marker(),
        );
        let stored = backend.get(&key).await.ok().flatten();
        let nodes = match new_marker.take_if(|it| Some(&it.record) == stored.as_ref()) {
            Some(marker) => vec![marker.own_node],
            None => topology.primaries.clone(),
        };
        if stored.is_some() && nodes.len() > 1 && !self.state.dry_run {
            // Its cause may pass, as when the worker's user is deleted, and leave keys behind. If this fails, so do
            // the purge's other deletions in that slot.
            let _ = backend.run(&key, Command::Delete).await;
        }
        *self.new_marker.lock() = new_marker;
        nodes
    }

    fn begin_pass(&self, nodes: &[String]) {
        self.deleter.begin_pass(nodes);
    }

    async fn visit_page(&self, node: &str, keys: Vec<Bytes>) -> Result<()> {
        if !keys.iter().all(|key| self.is_deleted(key)) {
            self.new_marker.lock().take_if(|it| it.own_node != node);
        }
        self.deleter.visit_page(node, keys).await
    }

    async fn finish_node(&self, node: &str) -> Result<()> {
        self.deleter.finish_node(node).await
    }
}
