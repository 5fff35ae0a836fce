//! What this replica and its clients have cached, for all tenants.

use std::sync::Arc;

use tokio::sync::Notify;

use super::{counter_stamps::CounterStamps, key_history::KeyHistory, top_keys::TopKeys};
use crate::{
    coherence::PendingAck,
    fairness::CacheReferences,
    l1::{Entry, L1},
    model::keys,
    runtime::MemoryPools,
    tracking::{Origin, TrackingTable},
};

pub struct LocalCaches {
    pub memory: &'static MemoryPools,
    pub l1: L1,
    pub key_history: KeyHistory,
    pub top_keys: TopKeys,
    pub counter_stamps: CounterStamps,
    pub tracking: Arc<TrackingTable>,
    /// Notified when a generation is invalidated, since L1 then has dead entries to free.
    pub needs_sweep: Notify,
}

impl LocalCaches {
    pub fn new(l1_max_bytes: u64, memory: &'static MemoryPools) -> Self {
        Self {
            memory,
            l1: L1::new(l1_max_bytes),
            key_history: KeyHistory::default(),
            top_keys: TopKeys::default(),
            counter_stamps: CounterStamps::default(),
            tracking: Arc::default(),
            needs_sweep: Notify::new(),
        }
    }

    /// Drops an entry, or all that depends on a generation, from L1 and from the near caches.
    pub fn invalidate(&self, key: &[u8]) -> Option<PendingAck> {
        self.l1.invalidate(key);
        self.key_history.record_removal(key);
        self.invalidate_after_l1(key, None, None)
    }

    /// The rest of [`Self::invalidate`], for a writer that has updated L1 itself, perhaps with a `new_entry`.
    pub fn invalidate_after_l1(
        &self,
        key: &[u8],
        new_entry: Option<&Arc<Entry>>,
        origin: Origin<'_>,
    ) -> Option<PendingAck> {
        if keys::is_own_record(key) {
            self.needs_sweep.notify_one();
            if keys::is_parent_generation(key) {
                self.top_keys.remove_keys(key);
            }
        }
        self.tracking.invalidate(key, new_entry, origin)
    }
}

impl CacheReferences for LocalCaches {
    /// The replica sees none of a near cache's hits, so a key that one holds counts as read. It is also dropped
    /// there: a client that still reads it fetches it again, and otherwise the next call returns false.
    fn take_reference(&self, key: &[u8]) -> bool {
        self.l1.take_reference(key) | self.tracking.revoke_key(key)
    }
}
