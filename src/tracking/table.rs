//! Finds the near caches that a write must invalidate.

use std::sync::Arc;

use futures_util::{FutureExt, future::join_all};
use hashbrown::HashMap;
use parking_lot::RwLock;

use super::{
    handle::{TenantIndex, TrackedHandle},
    queue::InvalidationQueue,
    space::TrackedSpace,
};
use crate::{coherence::PendingAck, l1::Entry, model::keys};

/// Every near cache that is connected to this replica.
#[derive(Default)]
pub struct TrackingTable(RwLock<HashMap<Box<[u8]>, TrackedTenant>>);

/// The near cache of the client that writes. It keeps its old value until the write's reply replaces it,
/// so the write does not wait for it, and its readers do not miss meanwhile.
pub type Origin<'a> = Option<&'a TrackedHandle>;

#[derive(Default)]
struct TrackedTenant {
    index: Arc<TenantIndex>,
    /// Includes retired handles that writers must still wait for.
    handle_count: usize,
}

impl TrackingTable {
    /// Drops `key` from every near cache but `origin`, and returns `None` if there is none to wait for.
    /// L1 must have dropped the key already, so that no near cache is sent the old value after this.
    /// `new_entry` is what L1 has under the key now, which a drop may push.
    pub fn invalidate(
        &self,
        key: &[u8],
        new_entry: Option<&Arc<Entry>>,
        origin: Origin<'_>,
    ) -> Option<PendingAck> {
        let by_tenant = self.0.read();
        let index = &by_tenant.get(keys::tenant_of(key))?.index;
        // The index is unlocked before any handle is locked, since a handle locks them in the other order.
        let handles = index.lock().find_holders(key);
        drop(by_tenant);
        let is_origin =
            |handle: &TrackedHandle| origin.is_some_and(|origin| std::ptr::eq(origin, handle));
        let other_handles = handles.iter().filter(|handle| !is_origin(handle));
        let acks =
            Vec::from_iter(other_handles.filter_map(|handle| handle.invalidate(key, new_entry)));
        (!acks.is_empty()).then(|| join_all(acks).map(drop).boxed())
    }

    /// Returns whether any near cache holds the stored `key`, or an entry under that generation. An entry is also
    /// dropped from them, without waiting.
    pub fn revoke_key(&self, key: &[u8]) -> bool {
        let by_tenant = self.0.read();
        let Some(tenant) = by_tenant.get(keys::tenant_of(key)) else {
            return false;
        };
        let handles = tenant.index.lock().find_holders(key);
        drop(by_tenant);
        handles.iter().filter(|it| it.revoke_key(key)).count() > 0
    }

    pub(super) fn create_handle(
        &self,
        queue: Arc<InvalidationQueue>,
        handle_id: u32,
        space: Arc<dyn TrackedSpace>,
    ) -> Arc<TrackedHandle> {
        let mut by_tenant = self.0.write();
        let tenant = by_tenant.entry(get_tenant_id(&*space).into()).or_default();
        tenant.handle_count += 1;
        Arc::new(TrackedHandle::new(
            queue,
            tenant.index.clone(),
            handle_id,
            space,
        ))
    }

    /// Drops all of the handle's keys, and removes it once the client has confirmed that or lost its
    /// near-cache lease. Until then writers must wait for it, since a client may not know that its stream broke.
    pub(super) fn retire_handle(self: &Arc<Self>, handle: Arc<TrackedHandle>) {
        let Some(ack) = handle.drop_all_keys() else {
            return self.remove_handle(&handle);
        };
        let table = self.clone();
        tokio::spawn(async move {
            ack.await;
            table.remove_handle(&handle);
        });
    }

    fn remove_handle(&self, handle: &TrackedHandle) {
        let tenant_id = get_tenant_id(&*handle.space);
        let mut by_tenant = self.0.write();
        if let Some(tenant) = by_tenant.get_mut(tenant_id) {
            tenant.handle_count -= 1;
            if tenant.handle_count == 0 {
                by_tenant.remove(tenant_id);
            }
        }
    }
}

fn get_tenant_id(space: &dyn TrackedSpace) -> &[u8] {
    space.tenant().id.as_str().as_bytes()
}
