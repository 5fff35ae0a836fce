//! A worker is a tenant's process that accesses Redis directly, with its own Redis user. The service does
//! not see its writes, so a move or an offboarding requires that the user is disabled.

use crate::{
    model::{Error, Reason, Result, TenantId, keys::Namespace},
    routing::Backend,
};

pub async fn require_worker_disabled(
    backend: &Backend,
    namespace: &Namespace,
    tenant: &TenantId,
    assume_no_worker: bool,
) -> Result<()> {
    let user = namespace.worker_user(tenant);
    for node in backend.store.read_topology().await?.primaries {
        let backend_name = &backend.name;
        let message = match backend.store.is_user_enabled(&node, &user).await {
            Ok(false) => continue,
            Err(_) if assume_no_worker => continue,
            Ok(true) => format!(
                "the Redis user {user} is enabled on {node} of backend {backend_name}: stop the worker, and run \
                 `tenantcache acl --tenant {tenant} --backend {backend_name} --disable --apply`"
            ),
            Err(cause) => format!(
                "cannot tell whether the Redis user {user} is enabled on {node}: \
                 allow ACL GETUSER, or give --assume-no-worker ({cause})"
            ),
        };
        return Err(Error::new(Reason::PreconditionFailed, message));
    }
    Ok(())
}
