//! A cached value or generation token, and the guard that ties its index slot to its lifetime.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool, AtomicU8, AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{
    model::{BootInstant, Tenant, record::Header},
    proto::GetResponse,
    runtime::coop::YIELD_AFTER_BYTES,
};

/// The entry itself, its index slot, and moka's bookkeeping.
const ENTRY_OVERHEAD_BYTES: usize = size_of::<Entry>() + 440;
/// Weights are rounded up to a multiple of this, so that a value that grows a little can reuse its cell.
const WEIGHT_GRANULARITY_BYTES: usize = 64;

/// An entry is valid only under the epochs that it was cached with. `coherence` changes with each
/// registration of interest in the tenant, and `placement` when the tenant changes backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EpochPair {
    pub coherence: u64,
    pub placement: u64,
}

/// The tenant's generation, the space's, then the tags' in order. Each is an entry of its own.
pub type Generations = SmallVec<Arc<Entry>, PARENT_COUNT>;
/// How many generations come before the tags'.
pub const PARENT_COUNT: usize = 2;

/// Something read from the store or written to it, which L1 may or may not hold.
#[derive(Default)]
#[repr(C)] // The fields that a hit reads come first, so that they span few cache lines.
pub struct Entry {
    /// Set once the entry is invalidated, replaced or refused by L1. No cache may serve it after that.
    pub is_superseded: AtomicBool,
    pub hits: AtomicU8,
    /// Set by each hit of the entry, or for a generation of any entry under it. The backend's evictor clears it.
    pub is_referenced: AtomicBool,
    /// How many writes in a row, this one included, the key has had with no read between them.
    pub unread_write_count: u8,
    /// Until when it is served without asking the store. A generation's is renewed in place.
    pub trusted_until: AtomicU64,
    pub epochs: EpochPair,
    pub generations: Generations,
    pub key: Bytes,
    pub value: Bytes,
    pub expires: AtomicU64,
    /// From this instant, GetOrLease grants a fill lease to refresh it ahead of its expiry.
    pub refresh_at: BootInstant,
    /// Until when it may be served as stale during an outage.
    pub outage_until: BootInstant,
    pub header: Header,
    /// `Some` if its weight is charged to L1.
    pub index_guard: Option<IndexGuard>,
}

/// When its entry is dropped, removes the entry's index slot and subtracts its weight from L1's usage.
pub struct IndexGuard {
    pub(super) owner: Arc<dyn EntryOwner>,
    pub(super) hash: u64,
    pub(super) tenant: Arc<Tenant>,
    pub(super) weight: u32,
}

/// The index shard of an entry. It is a trait so that this file need not import the index, which imports it.
pub(super) trait EntryOwner: Send + Sync {
    fn release_entry(&self, guard: &IndexGuard);
}

impl Drop for IndexGuard {
    fn drop(&mut self) {
        self.owner.release_entry(self);
    }
}

impl Entry {
    /// Whether it has these `epochs`, and neither it nor a generation of it is superseded. Invalidations
    /// reach only the entries in the index, so this proves nothing about one that was never offered to L1.
    pub fn is_current(&self, epochs: EpochPair) -> bool {
        !self.is_superseded.load(SeqCst) && self.epochs == epochs && self.has_current_generations()
    }

    pub fn has_current_generations(&self) -> bool {
        !self
            .generations
            .iter()
            .any(|token| token.is_superseded.load(SeqCst))
    }

    pub fn supersede(&self) {
        self.is_superseded.store(true, SeqCst);
    }

    pub fn trusted_until(&self) -> BootInstant {
        BootInstant(self.trusted_until.load(Relaxed))
    }

    pub fn expires(&self) -> BootInstant {
        BootInstant(self.expires.load(Relaxed))
    }

    pub fn is_stale(&self, now: BootInstant) -> bool {
        now >= self.expires()
    }

    /// The end of its lifetime and of the time that it may be served stale.
    pub fn kept_until(&self) -> BootInstant {
        self.expires().plus_ms(self.header.windows.stale_for)
    }

    pub fn to_response(&self, now: BootInstant, stale: bool) -> GetResponse {
        GetResponse {
            found: true,
            value: self.value.clone(),
            ttl: self.get_ttl(now),
            version: self.header.version,
            stale,
        }
    }

    pub fn get_ttl(&self, now: BootInstant) -> Option<prost_types::Duration> {
        (self.expires() - now).try_into().ok()
    }

    /// The tenant that it is charged to, if L1 took it.
    pub fn get_tenant(&self) -> Option<&Tenant> {
        self.index_guard.as_ref().map(|guard| &*guard.tenant)
    }

    /// The bytes that are charged to L1 for it, or zero.
    pub(super) fn get_weight(&self) -> u32 {
        self.index_guard.as_ref().map_or(0, |guard| guard.weight)
    }

    /// The bytes to charge for it.
    pub(super) fn compute_weight(&self) -> u64 {
        // A token that moka evicts stays in memory while an entry refers to it. So an entry pays for each
        // token that only it and moka refer to.
        let tokens = self.generations.iter();
        let token_bytes = tokens
            .filter(|token| Arc::strong_count(token) <= 2)
            .map(|token| token.get_weight() as usize);
        let tags = self.header.validity.tags.iter();
        let tag_bytes = tags.map(|tag| size_of::<String>() + tag.len());
        let bytes = ENTRY_OVERHEAD_BYTES
            + self.key.len()
            + self.value.len()
            + tag_bytes.sum::<usize>()
            + token_bytes.sum::<usize>();
        bytes.next_multiple_of(WEIGHT_GRANULARITY_BYTES) as u64
    }

    /// Keys and small values are slices of larger network buffers, which a cached entry must not keep alive.
    pub(super) fn copy_out_of_buffers(&mut self) {
        if self.value.len() < YIELD_AFTER_BYTES {
            self.value = [&self.key[..], &self.value].concat().into();
            self.key = self.value.split_to(self.key.len());
        } else {
            self.key = self.key.to_vec().into();
        }
    }
}
