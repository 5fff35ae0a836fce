//! What tracking needs to know about the space that a near cache holds keys of.

use crate::{
    l1::EpochPair,
    model::{Tenant, keys::SpaceKeys},
    routing::Placement,
    runtime::MemoryPool,
};

pub trait TrackedSpace: Send + Sync {
    fn tenant(&self) -> &Tenant;

    fn keys(&self) -> &SpaceKeys;

    fn placement(&self) -> &Placement;

    /// The epochs under which entries are cached from now on.
    fn epochs(&self) -> EpochPair;

    fn get_tracking_pool(&self) -> &'static MemoryPool;

    /// Counts `bytes` against the tenant's `bytes_per_second`.
    fn charge_bandwidth(&self, bytes: usize);
}
