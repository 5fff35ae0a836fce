//! One credential's access to one space, and the checks that begin every call.

use std::sync::Arc;

use bytes::Bytes;

use super::space::Space;
use crate::{
    auth::{Access, Scope},
    l1::Entry,
    model::{BootInstant, Result, add_to_counter},
    tracking::{Delivery, NearCaches, Origin, TrackedHandle},
};

/// The operations in `ops` are its methods. Only authentication can create the [`Access`] that opens one.
#[derive(Clone)]
pub struct Session {
    pub access: Access,
    pub space: Arc<Space>,
    pub(super) near: Option<Arc<TrackedHandle>>,
}

/// A response, with the entry that it read or wrote, which a near cache might keep.
pub struct Answer<T> {
    pub response: T,
    pub entry: Option<Arc<Entry>>,
}

impl<T> From<T> for Answer<T> {
    fn from(response: T) -> Self {
        let entry = None;
        Self { response, entry }
    }
}

impl Session {
    pub fn has_near_cache(&self) -> bool {
        self.near.is_some()
    }

    /// Tracks what this session's client caches under `handle`.
    pub fn attach_near_cache(
        &mut self,
        near_caches: &mut NearCaches,
        handle: u32,
        accepts_pushes: bool,
    ) {
        let may_push = accepts_pushes && self.access.permits(Scope::Read, BootInstant::now());
        let push_until = may_push.then(|| self.access.expires_at());
        self.near = near_caches.attach_handle(handle, self.space.clone(), push_until);
    }

    /// Returns for how many milliseconds the client may keep `entry`, which may be zero.
    pub fn admit_to_near_cache(
        &self,
        near_caches: &NearCaches,
        handle: u32,
        entry: &Entry,
        delivery: Delivery,
        now: BootInstant,
    ) -> u32 {
        let admit = |tracked| {
            near_caches.admit_entry(
                handle,
                tracked,
                entry,
                delivery,
                self.access.expires_at(),
                now,
            )
        };
        self.near.as_ref().map_or(0, admit)
    }

    /// Every call starts here: it checks the credential's expiry, its `scopes`, and the tenant's rate limits
    /// for a call of this many `items`. Returns the current time.
    pub fn begin_call(&self, scopes: &[Scope], items: usize) -> Result<BootInstant> {
        let now = BootInstant::now();
        add_to_counter(&self.space.stats.calls, items);
        self.count_refusal(self.check_scopes(scopes, now))?;
        let admitted = self.space.quota.admit_call(items, now);
        self.count_refusal(admitted.inspect_err(|error| self.access.record_refusal(error)))?;
        Ok(now)
    }

    /// Like [`Self::begin_call`], for a call whose refusal would leave outdated values to be served.
    pub(super) async fn begin_invalidation(
        &self,
        scopes: &[Scope],
        items: usize,
    ) -> Result<BootInstant> {
        let now = BootInstant::now();
        add_to_counter(&self.space.stats.calls, items);
        self.count_refusal(self.check_scopes(scopes, now))?;
        let admitted = self.space.quota.admit_invalidation(items, now).await;
        self.count_refusal(admitted.inspect_err(|error| self.access.record_refusal(error)))?;
        Ok(now)
    }

    /// Starts a call about one key, and returns the key as it is stored.
    pub(super) fn begin_with_key(
        &self,
        scopes: &[Scope],
        key: &str,
    ) -> Result<(Bytes, BootInstant)> {
        let now = self.begin_call(scopes, 1)?;
        Ok((self.open_key(key, now)?, now))
    }

    /// Validates a key of a call that began at `now`, counts the call for it, and returns it as it is stored.
    pub(super) fn open_key(&self, key: &str, now: BootInstant) -> Result<Bytes> {
        self.space.limits.check_key("key", key)?;
        let key = self.space.keys.entry(key);
        self.space.record_key_call(&key, now);
        Ok(key)
    }

    pub fn count_refusal(&self, permitted: Result<()>) -> Result<()> {
        permitted.inspect_err(|_| add_to_counter(&self.space.stats.refusals, 1))
    }

    /// This session's near cache, as the origin of a write.
    pub(super) fn origin(&self) -> Origin<'_> {
        self.near.as_deref()
    }

    fn check_scopes(&self, scopes: &[Scope], now: BootInstant) -> Result<()> {
        self.access.require_unexpired(now)?;
        scopes
            .iter()
            .try_for_each(|&scope| self.access.require_scope(scope))
    }
}
