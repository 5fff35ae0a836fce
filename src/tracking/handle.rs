//! The near cache behind one handle: its tracked keys under a lock, and its stream's queue of drops.

use std::sync::{Arc, Weak, atomic::Ordering::Relaxed};

use parking_lot::Mutex;

use super::{
    holder_index::HolderIndex,
    push_policy::PushPolicy,
    queue::{InvalidationQueue, QueuedDrop},
    space::TrackedSpace,
    tracked_keys::{DropScope, TrackedKeys},
};
use crate::{
    l1::{Entry, PARENT_COUNT},
    model::BootInstant,
    runtime::{MemoryPermit, Priority, coop::YieldBudget},
};

/// In bytes. A larger value is sent in chunks, which are not ordered with drops.
pub const MAX_NEAR_VALUE_BYTES: usize = 256 << 10;

/// The index entries that are removed between two yields, after a flush.
const REMOVALS_PER_YIELD: usize = 512;
/// A handle that is refused memory is flushed if it holds at least this much, so that its near cache can take
/// new keys. Flushing a smaller one would cost more than it frees.
const MIN_FLUSHED_BYTES: usize = 256 << 10;

/// Lists a handle under each key, tag and generation whose invalidation must drop something from its near
/// cache, or wait for an earlier drop. Lock it after [`TrackedHandle::keys`], never before.
pub(super) type TenantIndex = Mutex<HolderIndex<TrackedHandle>>;

/// How a value reaches a near cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    ReadReply,
    /// The client keeps the value that it sent.
    WriteReply,
    Push,
}

pub struct TrackedHandle {
    queue: Arc<InvalidationQueue>,
    index: Arc<TenantIndex>,
    pub(super) space: Arc<dyn TrackedSpace>,
    handle_id: u32,
    keys: Mutex<TrackedKeys>,
    /// Lock it after `keys`.
    memory: Mutex<TrackedMemory>,
    push_policy: PushPolicy,
}

struct TrackedMemory {
    /// Covers the tracked keys, with up to an eighth to spare, so that most keys need no atomic operation.
    permit: MemoryPermit,
    /// When the near cache can no longer serve any tracked key, even as stale.
    expires_at: BootInstant,
}

impl TrackedHandle {
    pub(super) fn new(
        queue: Arc<InvalidationQueue>,
        index: Arc<TenantIndex>,
        handle_id: u32,
        space: Arc<dyn TrackedSpace>,
    ) -> Self {
        let memory = TrackedMemory {
            permit: (space.get_tracking_pool())
                .create_empty_permit(space.tenant().id.compute_hash()),
            expires_at: BootInstant::default(),
        };
        Self {
            memory: memory.into(),
            queue,
            index,
            space,
            handle_id,
            keys: Mutex::default(),
            push_policy: PushPolicy::default(),
        }
    }

    pub(super) fn get_memory_bytes(&self) -> usize {
        self.keys.lock().get_memory_bytes()
    }

    /// Starts tracking the entry, and returns until when the near cache may keep it, if at all.
    pub(super) fn track_entry(
        self: &Arc<Self>,
        entry: &Entry,
        delivery: Delivery,
    ) -> Option<BootInstant> {
        let epochs = self.space.epochs();
        let mut keys = self.keys.lock();
        if entry.value.len() > MAX_NEAR_VALUE_BYTES
            || !entry.is_current(epochs)
            || keys.is_outdated(epochs)
            // The near-cache lease that the client already has must not outlast the replica's own leases.
            || self.space.placement().lease_until() < self.queue.get_lease_end()
        {
            return None;
        }
        let tags = entry.generations.iter().skip(PARENT_COUNT);
        let tags = tags.map(|tag| &tag.key[..]);
        let required_bytes =
            keys.get_memory_bytes() + TrackedKeys::estimate_insert_bytes(&entry.key, tags.clone());
        let mut memory = self.memory.lock();
        if let Some(missing_bytes @ 1..) = required_bytes.checked_sub(memory.permit.get_bytes())
            && !(memory.permit).try_grow(missing_bytes + required_bytes / 8, Priority::Normal)
        {
            drop(memory);
            if keys.get_memory_bytes() >= MIN_FLUSHED_BYTES {
                self.enqueue_drops(&mut keys, DropScope::All);
            }
            return None;
        }
        let until = entry.trusted_until().min(entry.refresh_at);
        memory.expires_at = memory.expires_at.max(until).max(entry.outage_until);
        drop(memory);

        if delivery == Delivery::ReadReply && keys.is_newly_dropped(&entry.key) {
            self.push_policy.record_read_after_drop();
        }
        let index_key = |key: &[u8]| self.index.lock().insert_holder(key, self);
        if keys.is_empty() {
            self.get_generation_keys().into_iter().for_each(index_key);
        }
        let added_bytes = keys.insert_key(&entry.key, tags, epochs, index_key);
        self.queue.tracked_bytes.fetch_add(added_bytes, Relaxed);
        // An invalidation supersedes the entry, then reads the index, then takes this handle's lock. So either
        // this second check fails, or the invalidation finds the handle indexed and the key tracked.
        entry.is_current(epochs).then_some(until)
    }

    /// Frees the tracked keys if all have expired in the near cache.
    pub(super) fn flush_if_expired(self: &Arc<Self>, now: BootInstant) {
        let mut keys = self.keys.lock();
        if self.memory.lock().expires_at < now {
            self.enqueue_drops(&mut keys, DropScope::All);
        }
    }

    /// Queues a drop for the client's own write, just before its reply. The client does not confirm this
    /// drop, so the key stays tracked.
    pub fn drop_with_reply(&self, key: &[u8]) {
        if self.keys.lock().contains_key(key) {
            self.queue
                .enqueue_without_ack(self.build_drop(Some(key), None));
        }
    }

    /// Returns whether the near cache holds the stored `key`, or an entry under that generation. An entry is also
    /// dropped, and counts as held until the client has applied the drop and so could have read it again.
    pub(super) fn revoke_key(self: &Arc<Self>, key: &[u8]) -> bool {
        let Some(scope) =
            DropScope::classify_key(key, &self.space.tenant().keys, self.space.keys())
        else {
            return false;
        };
        let mut keys = self.keys.lock();
        let is_held = keys.is_held(scope, self.queue.get_applied_sequence());
        if let DropScope::Key(_) = scope {
            if is_held {
                self.enqueue_drops(&mut keys, scope);
            } else if keys.complete_drop(scope) {
                self.index.lock().remove_holder(key, self);
            }
        }
        is_held
    }

    /// Drops what the stored `key` covers, and may push its `new_entry`. Returns the wait for the client, if there is any.
    pub(super) fn invalidate(
        self: &Arc<Self>,
        key: &[u8],
        new_entry: Option<&Arc<Entry>>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let scope = DropScope::classify_key(key, &self.space.tenant().keys, self.space.keys())?;
        // A client without a lease is not reading from its near cache, and perhaps not from its stream.
        let pushed_entry = new_entry.filter(|entry| {
            self.push_policy.should_push(entry.value.len())
                && BootInstant::now() < self.queue.get_lease_end()
        });
        let mut keys = self.keys.lock();
        let sequence = self.enqueue_drops_with_push(&mut keys, scope, pushed_entry);
        let ack = self.queue.wait_for_ack(sequence);
        // Otherwise every later write of the key would visit each client that ever held it.
        if ack.is_none() && keys.complete_drop(scope) {
            self.index.lock().remove_holder(key, self);
            if new_entry.is_some() {
                self.push_policy.record_write_after_drop();
            }
        }
        ack
    }

    pub(super) fn drop_all_keys(self: &Arc<Self>) -> Option<impl Future<Output = ()> + use<>> {
        let sequence = self.enqueue_drops(&mut self.keys.lock(), DropScope::All);
        self.queue.wait_for_ack(sequence)
    }

    /// Returns until when the replica has both its coherence lease and the placement lease. If either has
    /// expired or an epoch has changed, an invalidation may have been missed, so every key is dropped.
    pub(super) fn check_lease_or_flush(self: &Arc<Self>, now: BootInstant) -> Option<BootInstant> {
        let lease_end = Some(self.space.placement().lease_until()).filter(|&end| end > now);
        let mut keys = self.keys.lock();
        if lease_end.is_none() || keys.is_outdated(self.space.epochs()) {
            self.enqueue_drops(&mut keys, DropScope::All);
        } else if !keys.is_empty() {
            // The replica sees none of the near cache's hits, so renewing its lease counts as a use of the tenant.
            self.space.placement().interest.mark_used();
        }
        lease_end
    }

    /// Returns the sequence number to wait for.
    fn enqueue_drops(self: &Arc<Self>, keys: &mut TrackedKeys, scope: DropScope<'_>) -> u64 {
        self.enqueue_drops_with_push(keys, scope, None)
    }

    fn enqueue_drops_with_push(
        self: &Arc<Self>,
        keys: &mut TrackedKeys,
        scope: DropScope<'_>,
        new_entry: Option<&Arc<Entry>>,
    ) -> u64 {
        let bytes_before = keys.get_memory_bytes();
        let enqueue_drop = |key: Option<&[u8]>| self.queue.enqueue(self.build_drop(key, new_entry));
        let (sequence, flushed_keys) = keys.invalidate(scope, &enqueue_drop);
        if let freed_bytes @ 1.. = bytes_before - keys.get_memory_bytes() {
            self.queue.tracked_bytes.fetch_sub(freed_bytes, Relaxed);
        }
        if let Some(flushed_keys) = flushed_keys {
            let ack = self.queue.wait_for_ack(sequence);
            let permit = self.memory.lock().permit.take_bytes();
            tokio::spawn(self.clone().remove_from_index(flushed_keys, permit, ack));
        }
        sequence
    }

    /// Waits for the flush's `ack` first, because until then a write of a flushed key must find this handle.
    async fn remove_from_index(
        self: Arc<Self>,
        flushed_keys: TrackedKeys,
        _permit: MemoryPermit,
        ack: Option<impl Future<Output = ()>>,
    ) {
        if let Some(ack) = ack {
            ack.await;
        }
        let generation_keys = self.get_generation_keys().map(Arc::from);
        let mut yield_budget = YieldBudget::new(REMOVALS_PER_YIELD);
        for key in generation_keys
            .into_iter()
            .chain(flushed_keys.into_indexed_keys())
        {
            self.index.lock().remove_holder(&key, &self);
            yield_budget.consume(1).await;
        }
    }

    /// These cover every entry, so the handle is indexed under them from its first key until a flush.
    fn get_generation_keys(&self) -> [&[u8]; PARENT_COUNT] {
        [
            self.space.tenant().keys.generation(),
            self.space.keys().generation(),
        ]
    }

    fn build_drop(&self, stored_key: Option<&[u8]>, new_entry: Option<&Arc<Entry>>) -> QueuedDrop {
        let key = stored_key.and_then(|key| self.space.keys().parse_entry(key));
        QueuedDrop {
            handle_id: self.handle_id,
            key: key.unwrap_or_default().into(),
            new_entry: new_entry.map_or_else(Weak::new, Arc::downgrade),
        }
    }
}
