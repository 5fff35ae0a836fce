//! Begins and ends a move in the tenant's record. `move_tenant` does the copying in between.

use std::sync::Arc;

use super::{
    tenants::{TenantManager, build_unfinished_move_error, poll_until},
    worker,
};
use crate::{
    auth::{Access, Scope},
    cache::Cache,
    model::{Error, Reason, Result, keys::KeyLayout},
    proto::MoveTenantRequest,
    registry::TenantRecord,
    routing::Backend,
};

pub struct MoveRoute {
    pub source: Arc<Backend>,
    destination: Arc<Backend>,
    /// Whether the tenant's record orders the move, and not its table.
    pub is_in_record: bool,
}

/// Begins the move that `request` asks for, unless it has begun or is a dry run. Returns `None` if the tenant
/// is on `to_backend` and is not moving.
pub async fn begin_move(
    cache: &Cache,
    tenants: &TenantManager,
    access: &Access,
    request: &MoveTenantRequest,
) -> Result<Option<MoveRoute>> {
    let (id, target) = (access.tenant(), request.to_backend.as_str());
    access.require_in_every_space(Scope::Admin)?;
    if !poll_until(|| !cache.get_router().is_move_deferred(id)).await {
        let message = format_args!(
            "the move has not begun, since a live replica's configuration lacks tenants.{id}.moving_from"
        );
        return Err(Error::new(Reason::PreconditionFailed, message));
    }
    let (space, router) = (cache.open_space(id, access.space())?, cache.get_router());
    let (placement, is_in_record) = (
        &space.placement,
        !router.settings().tenants.contains_key(id),
    );
    // A dry run needs it too: it reveals which backends exist and their free memory, and writes a probe key.
    if is_in_record && (!target.is_empty() || placement.source.is_some()) {
        access.require_in_every_space(Scope::Operator)?;
    }
    let current = placement.backend.clone();
    let layout = request
        .colocate
        .map_or(placement.layout, KeyLayout::from_setting);
    if layout != placement.layout && (target.is_empty() || target == current.name) {
        let colocate = layout == KeyLayout::Colocated;
        let advice = match is_in_record {
            true => format!("run `tenantcache tenant set {id} --colocate={colocate}`"),
            false => format!("set tenants.{id}.colocate = {colocate}, and raise its epoch"),
        };
        let message = format_args!(
            "colocate: it is {} for tenant {id} on backend {}, and changes only when a move to another backend \
             begins, or with a new epoch that starts empty: {advice}",
            !colocate, current.name
        );
        return Err(Error::new(Reason::PreconditionFailed, message));
    }
    if placement.source.is_none() && target == current.name {
        return Ok(None);
    }
    let route = match &placement.source {
        Some(source) if target.is_empty() || target == current.name => MoveRoute {
            source: source.clone(),
            destination: current,
            is_in_record,
        },
        Some(source) => return Err(build_unfinished_move_error(id, &source.name, &current.name)),
        None if target.is_empty() => {
            let message = "the tenant is not moving: name its new backend with --to, or in the configuration \
                           set that backend, raise its epoch by one, and name the old backend in moving_from";
            return Err(Error::new(Reason::PreconditionFailed, message));
        }
        None => {
            tenants.require_writable(id)?;
            MoveRoute {
                source: current,
                destination: router.get_backend("to_backend", target)?.clone(),
                is_in_record,
            }
        }
    };

    // These come before the record changes, since a move that has begun cannot be abandoned.
    let (source, destination) = (&route.source, &route.destination);
    worker::require_worker_disabled(source, router.namespace(), id, request.assume_no_worker)
        .await?;
    placement.wait_until_active().await?;
    if placement.source.is_none()
        && destination
            .probe_same_store(source, router.namespace())
            .await?
    {
        let message = format_args!(
            "to_backend: `{}` is the same store as backend `{}`, and must differ",
            destination.name, source.name
        );
        return Err(Error::new(Reason::PreconditionFailed, message));
    }
    (cache.require_room_to_move(id, &source.name, &destination.name, layout)).await?;

    if placement.source.is_none() && !request.dry_run {
        let edit = |old: Option<TenantRecord>| {
            let mut record = old.unwrap_or_default();
            if record.epoch != placement.epoch || record.refuse {
                let message = format_args!(
                    "the record of tenant {id} has changed meanwhile: repeat the move"
                );
                return Err(Error::new(Reason::PreconditionFailed, message));
            }
            // The source's entries are read under the previous epoch, so it rises by exactly one.
            record.place_on(target, 0);
            record.moving_from = Some(source.name.clone());
            record.colocate = layout == KeyLayout::Colocated;
            tenants.require_backend("to_backend", &record)?;
            Ok(Some(record))
        };
        tenants
            .change_record(access, "begin move", None, edit)
            .await?;
    }
    Ok(Some(route))
}

/// Removes the source from the record of the move to `epoch`. Another call may have done that already.
pub async fn end_move(tenants: &TenantManager, access: &Access, epoch: u64) -> Result<()> {
    let edit = |mut record: Option<TenantRecord>| {
        if let Some(record) = record.as_mut().filter(|it| it.epoch == epoch) {
            record.moving_from = None;
        }
        Ok(record)
    };
    tenants
        .change_record(access, "end move", None, edit)
        .await?;
    tenants.wait_until_in_force().await
}
