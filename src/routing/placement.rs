//! Where and how one tenant is served.

use std::{
    collections::HashSet,
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
};

use bytes::Bytes;

use super::{backend::Backend, lease::PlacementLease};
use crate::{
    coherence::{Consistency, Interest},
    encryption::Keyring,
    model::{BootInstant, Error, Reason, Result, keys::KeyLayout},
    runtime::prefetch,
};

/// A tenant's settings, resolved to open backends. Clones share one placement lease.
#[derive(Clone)]
pub struct Placement {
    pub backend: Arc<Backend>,
    /// During a move, the tenant's backend under the previous epoch.
    pub source: Option<Arc<Backend>>,
    pub interest: Arc<Interest>,
    pub epoch: u64,
    /// Of the keys in `backend`, in every cache and in invalidation messages.
    pub layout: KeyLayout,
    pub consistency: Consistency,
    pub l1: bool,
    pub near_cache: bool,
    /// `Some` if the tenant has `encryption_key_files`.
    pub keyring: Option<Arc<Keyring>>,
    /// Every configured backend. They are weak, so that a backend which a reload removes is closed.
    pub(super) all_backends: Arc<[Weak<Backend>]>,
    /// The names of the backends that have exactly one tenant.
    pub(super) dedicated_backends: Arc<HashSet<String>>,
    pub(super) lease: Arc<PlacementLease>,
}

impl Placement {
    /// Takes over the placement lease of `earlier` if that has the same backend, epoch and layout, and returns
    /// whether it did. A lease without a keyring ends when the tenant gets one, since its calls write plaintext.
    pub fn inherit_lease(&mut self, earlier: &Self) -> bool {
        let is_same = (&self.backend.name, self.epoch, self.layout)
            == (&earlier.backend.name, earlier.epoch, earlier.layout)
            && self.keyring.is_some() == earlier.keyring.is_some();
        if is_same {
            self.lease = earlier.lease.clone();
        }
        is_same
    }

    /// Whether `backend` is the tenant's backend. It compares names, since a reload that changes a backend's settings
    /// replaces its [`Backend`], and a job may still hold the previous one.
    pub fn is_own_backend(&self, backend: &Backend) -> bool {
        backend.name == self.backend.name
    }

    /// Whether `backend` is the tenant's backend, or the source of its move.
    pub fn uses_backend(&self, backend: &str) -> bool {
        self.backend.name == backend || self.source.as_ref().is_some_and(|it| it.name == backend)
    }

    /// The layout of the tenant's entries in `backend`, which is its own or the source of its move. The placement must
    /// be active.
    pub fn get_layout_in(&self, backend: &Backend) -> KeyLayout {
        if self.is_own_backend(backend) {
            return self.layout;
        }
        self.lease
            .source_layout
            .get()
            .copied()
            .unwrap_or(self.layout)
    }

    /// Converts a `key` of this placement's layout to [that of `backend`](Self::get_layout_in).
    pub fn locate_key(&self, backend: &Backend, key: &Bytes) -> Bytes {
        (self.lease.keys).convert_key(key, self.layout, self.get_layout_in(backend))
    }

    /// The keys that may hold `key` in the source of a move: one for each layout, until activation has detected it.
    pub fn list_source_keys(&self, key: &Bytes) -> impl Iterator<Item = Bytes> {
        let is_possible =
            |layout: &KeyLayout| self.lease.source_layout.get().is_none_or(|it| it == layout);
        ([KeyLayout::Spread, KeyLayout::Colocated]
            .into_iter()
            .filter(is_possible))
        .map(|layout| self.lease.keys.convert_key(key, self.layout, layout))
    }

    /// Whether the two have one placement lease.
    pub fn shares_lease(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lease, &other.lease)
    }

    /// Ends the placement lease no later than `end`.
    pub fn end_lease_at(&self, end: BootInstant) {
        self.lease.end.fetch_min(end.0, SeqCst);
    }

    /// Until when caches may be served: the end of the coherence lease or of the placement lease,
    /// whichever is earlier.
    pub fn lease_until(&self) -> BootInstant {
        let end = self.lease.get_end();
        self.backend.coherence.lease_until().min(end)
    }

    /// Fails once the placement lease has ended. A reply that arrives after that must not be used, since
    /// another replica may already serve the tenant from another backend.
    pub fn check_not_ended(&self) -> Result<()> {
        let end = self.lease.get_end();
        if end == BootInstant::NEVER || BootInstant::now() < end {
            return Ok(());
        }
        Err(self.build_outdated_error())
    }

    /// Prefetches what an L1 hit reads of the placement lease and the interest.
    pub fn prefetch(&self) {
        prefetch(&self.lease.end);
        prefetch(&*self.interest);
    }

    #[cold]
    fn build_outdated_error(&self) -> Error {
        if let Err(error) = self.lease.registry_sync.check_lease() {
            return error;
        }
        let message = format_args!(
            "the placement of tenant {} on backend `{}` at epoch {} has ended",
            self.lease.tenant_id, self.backend.name, self.epoch
        );
        Error::new(Reason::PlacementOutdated, message)
    }
}
