//! What every stage of a call needs to know about its tenant and space.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use super::{
    local::LocalCaches,
    settings::{Limits, SpaceSettings},
};
use crate::{
    backend::StoreClock,
    coherence::{Coherence, NO_EPOCH},
    fairness::Quota,
    l1::EpochPair,
    model::{BootInstant, CallStats, MissCause, SpaceId, Tenant, keys::SpaceKeys},
    routing::Placement,
    runtime::{MemoryPermit, MemoryPool},
    tracking::TrackedSpace,
};

/// One tenant's space under one version of the configuration. Whoever holds it has been authorized.
pub struct Space {
    pub tenant: Arc<Tenant>,
    pub id: SpaceId,
    pub keys: SpaceKeys,
    pub placement: Placement,
    pub limits: Limits,
    pub quota: Quota,
    pub(super) stats: Arc<CallStats>,
    pub(super) settings: SpaceSettings,
    pub(super) l1_ttl: Duration,
    pub(super) caches: Arc<LocalCaches>,
    /// Whether a call has opened it since the last check for idle spaces.
    pub(super) is_used: AtomicBool,
    pub(super) _memory_permit: MemoryPermit,
}

impl Space {
    pub fn coherence(&self) -> &Coherence {
        &self.placement.backend.coherence
    }

    /// Counts a call of the stored `key` towards the tenant's hottest keys.
    #[inline]
    pub(super) fn record_key_call(&self, key: &[u8], now: BootInstant) {
        self.caches.top_keys.record_call(&self.tenant.id, key, now);
    }

    #[inline]
    pub(super) fn record_value_size(&self, key: &[u8], bytes: usize, now: BootInstant) {
        self.caches
            .top_keys
            .record_size(&self.tenant.id, key, bytes, now);
    }

    pub(super) fn get_miss_cause(&self, key: &[u8], now: BootInstant) -> MissCause {
        let (history, epoch) = (&self.caches.key_history, self.placement.interest.epoch());
        history.get_miss_cause(key, now, epoch, || self.coherence().may_have_peers())
    }

    pub fn get_call_pool(&self) -> &'static MemoryPool {
        &self.caches.memory.calls
    }

    pub fn clock(&self) -> &StoreClock {
        self.placement.backend.store.clock()
    }

    /// The space's `outage_stale_for`, unless that is zero.
    pub fn get_outage_window(&self) -> Option<Duration> {
        Some(self.settings.outage_stale_for).filter(|it| !it.is_zero())
    }

    /// The epochs under which entries are cached from now on.
    pub fn epochs(&self) -> EpochPair {
        EpochPair {
            coherence: self.placement.interest.epoch(),
            placement: self.placement.epoch,
        }
    }

    /// The epochs whose cached entries may be served at `now`, or `None` without a coherence lease or before
    /// the tenant is registered. Every use of L1 begins here, which is what registers the tenant.
    pub(super) fn get_leased_epochs(&self, now: BootInstant) -> Option<EpochPair> {
        self.placement.interest.mark_used();
        let epochs = (now < self.placement.lease_until()).then(|| self.epochs());
        epochs.filter(|epochs| epochs.coherence != NO_EPOCH)
    }
}

impl TrackedSpace for Space {
    fn tenant(&self) -> &Tenant {
        &self.tenant
    }

    fn keys(&self) -> &SpaceKeys {
        &self.keys
    }

    fn placement(&self) -> &Placement {
        &self.placement
    }

    fn epochs(&self) -> EpochPair {
        Space::epochs(self)
    }

    fn get_tracking_pool(&self) -> &'static MemoryPool {
        &self.caches.memory.tracking
    }

    fn charge_bandwidth(&self, bytes: usize) {
        self.quota.charge_bandwidth(bytes);
    }
}
