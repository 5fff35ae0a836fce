//! The near caches of one stream, as that stream's task uses them.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use hashbrown::HashMap;

use super::{
    handle::{Delivery, TrackedHandle},
    pace::LeaseDecision,
    queue::{InvalidationQueue, QueuedDrop},
    space::TrackedSpace,
    table::TrackingTable,
};
use crate::{
    coherence::{COHERENCE_LEASE, DRIFT_MARGIN},
    l1::Entry,
    model::BootInstant,
    proto,
    runtime::shrink_if_sparse,
};

/// For each stream. Beyond this, the handle whose tracked keys take the most memory is flushed.
const MAX_TRACKED_BYTES: usize = 64 << 20;

/// The near caches behind one stream's handles.
///
/// To build a frame, call [`Self::grant_lease`], then [`Self::take_drops`], then [`Self::admit_entry`] and
/// [`Self::push_entry`]. The client applies the drops, then the values, then the lease, so a lease never covers a key
/// whose drop is unsent.
pub struct NearCaches {
    table: Arc<TrackingTable>,
    queue: Arc<InvalidationQueue>,
    handles: HashMap<u32, AttachedHandle>,
    is_released: bool,
}

struct AttachedHandle {
    tracked: Arc<TrackedHandle>,
    /// When its credential expires, if that may read and the client accepts pushed values.
    push_until: Option<BootInstant>,
}

impl NearCaches {
    pub fn new(table: Arc<TrackingTable>) -> Self {
        Self {
            table,
            queue: Arc::default(),
            handles: HashMap::new(),
            is_released: false,
        }
    }

    /// Tracks a handle that was just bound, unless its tenant has no near caches. Renewing its credential
    /// keeps what it holds.
    pub fn attach_handle(
        &mut self,
        handle_id: u32,
        space: Arc<dyn TrackedSpace>,
        push_until: Option<BootInstant>,
    ) -> Option<Arc<TrackedHandle>> {
        let tracked = match self.handles.get(&handle_id) {
            Some(existing) if Arc::ptr_eq(&existing.tracked.space, &space) => {
                existing.tracked.clone()
            }
            _ => {
                self.detach_handle(handle_id);
                if !space.placement().near_cache || self.is_released {
                    return None;
                }
                self.table
                    .create_handle(self.queue.clone(), handle_id, space)
            }
        };
        let handle = AttachedHandle {
            tracked: tracked.clone(),
            push_until,
        };
        self.handles.insert(handle_id, handle);
        Some(tracked)
    }

    pub fn detach_handle(&mut self, handle_id: u32) {
        if let Some(handle) = self.handles.remove(&handle_id) {
            self.table.retire_handle(handle.tracked);
            shrink_if_sparse(&mut self.handles);
        }
    }

    /// Frees the tracked keys of each handle whose near-cache entries have all expired.
    pub fn flush_expired_handles(&self, now: BootInstant) {
        self.list_handles()
            .for_each(|handle| handle.flush_if_expired(now));
    }

    /// Returns for how many milliseconds the client may keep the entry, which may be zero.
    pub fn admit_entry(
        &self,
        handle_id: u32,
        handle: &Arc<TrackedHandle>,
        entry: &Entry,
        delivery: Delivery,
        credential_expires_at: BootInstant,
        now: BootInstant,
    ) -> u32 {
        // The handle may have been bound to something else since the call began.
        let current = self.handles.get(&handle_id);
        if !current.is_some_and(|current| Arc::ptr_eq(&current.tracked, handle))
            || self.queue.is_suspended()
        {
            return 0;
        }
        let Some(until) = handle.track_entry(entry, delivery) else {
            return 0;
        };
        let remaining = until.min(credential_expires_at) - now;
        remaining.as_millis().try_into().unwrap_or(u32::MAX)
    }

    /// Puts the value of `entry` into `drop`, if its client may keep that.
    pub fn push_entry(&self, drop: &mut proto::Drop, entry: &Entry, now: BootInstant) {
        let Some(AttachedHandle {
            tracked,
            push_until: Some(push_until),
        }) = self.handles.get(&drop.handle)
        else {
            return;
        };
        // The handle may have been bound to another space since the drop was queued.
        if !entry
            .key
            .starts_with(tracked.space.keys().prefix().as_bytes())
        {
            return;
        }
        drop.near_ms = self.admit_entry(
            drop.handle,
            tracked,
            entry,
            Delivery::Push,
            *push_until,
            now,
        );
        if drop.near_ms > 0 {
            tracked.space.charge_bandwidth(entry.value.len());
            drop.value = entry.value.clone();
        }
    }

    /// Answers the lease request `id`. The lease ends no later than any coherence lease or placement lease of the
    /// stream's handles.
    pub fn grant_lease(&self, id: u64, now: BootInstant) -> proto::NearLease {
        let decision = self.queue.decide_lease(now);
        let latest_end = match decision {
            LeaseDecision::Extend => now + COHERENCE_LEASE,
            LeaseDecision::Keep => self.queue.get_lease_end(),
            LeaseDecision::Suspend => {
                self.list_handles()
                    .for_each(|handle| drop(handle.drop_all_keys()));
                now
            }
        };
        let lease_ends = self
            .list_handles()
            .filter_map(|handle| handle.check_lease_or_flush(now));
        let until = lease_ends.min().unwrap_or(now).min(latest_end);
        self.queue.extend_lease(until);
        proto::NearLease {
            id,
            micros: (until - now).saturating_sub(DRIFT_MARGIN).as_micros() as u32,
            suspended: decision == LeaseDecision::Suspend,
        }
    }

    /// Returns the drops, and the sequence number that the client must confirm them with, or zero.
    pub fn take_drops(&self) -> (Vec<QueuedDrop>, u64) {
        if self.queue.tracked_bytes.load(Relaxed) > MAX_TRACKED_BYTES
            && let Some(largest) = self
                .list_handles()
                .max_by_key(|handle| handle.get_memory_bytes())
        {
            largest.drop_all_keys();
        }
        self.queue.take_drops()
    }

    pub async fn wait_for_drops(&self) {
        self.queue.drops_queued.notified().await;
    }

    pub fn confirm_drops(&self, sequence: u64) {
        self.queue.confirm_drops(sequence);
    }

    /// Called when the client gives up its near-cache lease for good. No write waits for it after this.
    pub fn release_lease(&mut self) {
        self.is_released = true;
        self.queue.release_lease();
        self.retire_all_handles();
    }

    fn list_handles(&self) -> impl Iterator<Item = &Arc<TrackedHandle>> {
        self.handles.values().map(|handle| &handle.tracked)
    }

    fn retire_all_handles(&mut self) {
        self.handles
            .drain()
            .for_each(|(_, handle)| self.table.retire_handle(handle.tracked));
    }
}

impl Drop for NearCaches {
    fn drop(&mut self) {
        self.retire_all_handles();
    }
}
