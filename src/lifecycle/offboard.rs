//! Makes every replica refuse a tenant, or confirms that they do, and removes it from every backend.

use std::{sync::Arc, time::Duration};

use futures_util::Stream;
use tokio::time::sleep;

use super::{PurgeRunner, tenants::TenantManager, worker};
use crate::{
    auth::{Access, Scope},
    cache::Cache,
    coherence::{COHERENCE_LEASE, DRIFT_MARGIN, RetryAction},
    model::{BootInstant, Error, Reason, Result, TenantId},
    proto::{OffboardTenantRequest, PurgeResponse},
    registry::TenantRecord,
    routing::{Backend, SHARED_BACKEND, TenantSettings},
};

/// How long to wait for every replica to refuse the tenant. It must exceed the two leases for which a
/// stopped replica's routing table stays in effect after its last heartbeat.
const CONFIG_PROPAGATION_TIMEOUT: Duration = COHERENCE_LEASE.saturating_mul(6);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub async fn offboard(
    cache: &Cache,
    purges: &PurgeRunner,
    tenants: &TenantManager,
    access: Access,
    request: OffboardTenantRequest,
) -> Result<impl Stream<Item = Result<PurgeResponse>> + use<>> {
    access.require_in_every_space(Scope::Admin)?;
    let (tenant, backends, namespace) = (access.tenant(), cache.list_backends(), cache.namespace());
    cache.get_registry_sync().check_lease()?;
    let record = cache.get_router().settings().find_record(tenant);
    if record.is_some_and(|it| it.record.is_invalid()) {
        let message = TenantRecord::describe_invalid(tenant);
        return Err(Error::new(Reason::PreconditionFailed, message));
    }
    let settings = cache.tenant_settings(tenant);
    if let Some(settings) = &settings {
        require_backends(tenant, settings, &backends)?;
    }
    if !request.dry_run {
        for backend in &backends {
            worker::require_worker_disabled(backend, &namespace, tenant, request.assume_no_worker)
                .await?;
        }
        if let Some(settings) = settings {
            ensure_refused(tenants, &access, settings.refuse).await?;
        }
        wait_until_all_replicas_refuse(cache, &backends, tenant).await?;
        for backend in &backends {
            // Makes every replica drop the tenant's L1 entries.
            backend.coherence.enqueue_retry(
                namespace.tenant(tenant).generation().clone(),
                RetryAction::Publish,
            );
        }
        tracing::info!(target: "audit", principal = access.principal(), %tenant, "offboarding started");
    }
    let receipt_backend = backends
        .iter()
        .find(|backend| backend.name == SHARED_BACKEND)
        .or(backends.first());
    let receipt_backend = receipt_backend
        .ok_or_else(|| Error::invalid("no backend is configured"))?
        .clone();
    purges.start_offboarding(&access, backends, receipt_backend, request)
}

fn require_backends(
    tenant: &TenantId,
    settings: &TenantSettings,
    backends: &[Arc<Backend>],
) -> Result<()> {
    let mut names = settings.moving_from.iter().chain([&settings.backend]);
    let Some(name) = names.find(|name| backends.iter().all(|backend| backend.name != **name))
    else {
        return Ok(());
    };
    let message = format_args!(
        "tenant {tenant} has data on backend {}, which this replica lacks: offboard it on one that has it",
        name.escape_debug()
    );
    Err(Error::new(Reason::PreconditionFailed, message))
}

/// Replaces the tenant's record with a tombstone. A tenant that is refused already needs none. Replicas also
/// reject a tenant of another region, so their routing tables alone do not prove a refusal.
async fn ensure_refused(tenants: &TenantManager, access: &Access, is_refused: bool) -> Result<()> {
    let tenant = access.tenant();
    let is_operator = access.has_scope(None, Scope::Operator);
    match tenants.require_writable(tenant) {
        Ok(_) if is_operator || !is_refused => {
            let edit =
                |old: Option<TenantRecord>| Ok(Some(old.unwrap_or_default().into_tombstone()));
            tenants
                .change_record(access, "offboard", None, edit)
                .await?;
            Ok(())
        }
        Err(cause) if !is_refused => {
            let message = format_args!(
                "tenant {tenant} is not refused: set tenants.{tenant}.refuse = true on every replica ({cause})"
            );
            Err(Error::new(Reason::PreconditionFailed, message))
        }
        _ => Ok(()),
    }
}

async fn wait_until_all_replicas_refuse(
    cache: &Cache,
    backends: &[Arc<Backend>],
    tenant: &TenantId,
) -> Result<()> {
    let (deadline, mut refused_since) = (BootInstant::now() + CONFIG_PROPAGATION_TIMEOUT, None);
    let (sync, peer_routes) = (cache.get_registry_sync(), cache.peer_routes());
    let revision = sync.get_position().unwrap_or_default().revision;
    let is_refused_everywhere = || match cache.get_router().settings().find_record(tenant) {
        // A replica that has a table for the tenant ignores its record.
        Some(loaded) => {
            loaded.record.refuse
                && sync.is_settled_everywhere(revision)
                && peer_routes.find_lowest_listed_epoch(tenant).is_none()
        }
        None => peer_routes.is_refused_everywhere(tenant),
    };
    loop {
        // The list of peers is complete only once this replica is subscribed on every backend.
        for backend in backends {
            backend.coherence.wait_until_writable().await?;
        }
        let now = BootInstant::now();
        // A publish-only channel is writable, but receives no routing table and gives no lease.
        let unsubscribed = backends.iter().find(|it| !it.coherence.has_lease(now));
        if unsubscribed.is_none() && is_refused_everywhere() {
            // Calls that were admitted before the refusal have one lease to finish.
            if now >= *refused_since.get_or_insert(now) + COHERENCE_LEASE + DRIFT_MARGIN {
                return Ok(());
            }
        } else if now < deadline {
            refused_since = None;
        } else if let Some(backend) = unsubscribed {
            return Err(Error::unavailable(format_args!(
                "this replica has no coherence lease on backend {} after {CONFIG_PROPAGATION_TIMEOUT:?}, so it cannot \
                 verify that every replica refuses tenant {tenant}: if Redis is at maxmemory, free memory first",
                backend.name
            )));
        } else {
            let message = format_args!(
                "a replica still serves tenant {tenant} after {CONFIG_PROPAGATION_TIMEOUT:?}: set tenants.{tenant}.refuse = true on every one"
            );
            return Err(Error::new(Reason::PreconditionFailed, message));
        }
        sleep(POLL_INTERVAL).await;
    }
}
