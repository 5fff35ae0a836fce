//! UpdateTenant and DeleteTenant.

use super::{manager::TenantManager, queries::describe_record};
use crate::{
    auth::Access,
    model::{Error, Reason, Result, TenantId},
    proto::{DeleteTenantRequest, TenantInfo, UpdateTenantRequest},
    registry::TenantRecord,
};

const MAX_NAME_BYTES: usize = 128;

impl TenantManager {
    pub async fn update_tenant(
        &self,
        access: &Access,
        request: &UpdateTenantRequest,
    ) -> Result<Option<TenantInfo>> {
        let edit = |old| self.apply_update(access.tenant(), old, request).map(Some);
        (self.run_change(
            access,
            "update",
            request.expected_version,
            request.wait,
            edit,
        ))
        .await
    }

    /// Returns the tombstone, if there is one.
    pub async fn delete_tenant(
        &self,
        access: &Access,
        request: &DeleteTenantRequest,
    ) -> Result<Option<TenantInfo>> {
        let edit = |old: Option<TenantRecord>| {
            let kept = old.filter(|it| it.needs_tombstone || it.is_placed() || it.refuse);
            Ok(kept.map(TenantRecord::into_tombstone))
        };
        (self.run_change(
            access,
            "delete",
            request.expected_version,
            request.wait,
            edit,
        ))
        .await
    }

    async fn run_change(
        &self,
        access: &Access,
        action: &'static str,
        expected_version: Option<u64>,
        should_wait: bool,
        edit: impl Fn(Option<TenantRecord>) -> Result<Option<TenantRecord>>,
    ) -> Result<Option<TenantInfo>> {
        let stored = (self.change_record(access, action, expected_version, edit)).await?;
        if should_wait {
            self.wait_until_in_force().await?;
        }
        let router = self.cache.get_router();
        Ok(stored.map(|it| describe_record(&router, access.tenant(), it.version, &it.record)))
    }

    fn apply_update(
        &self,
        id: &TenantId,
        old: Option<TenantRecord>,
        request: &UpdateTenantRequest,
    ) -> Result<TenantRecord> {
        let mut record = old.clone().unwrap_or_default();
        if record.is_invalid() {
            let backend = request.backend.as_ref().ok_or_else(|| {
                Error::new(
                    Reason::PreconditionFailed,
                    TenantRecord::describe_invalid(id),
                )
            })?;
            record = TenantRecord::create_replacement(backend);
        } else if record.deleted {
            // Otherwise a late change of plan would serve a tenant that has been offboarded.
            if request.refuse != Some(false) {
                let message = format_args!(
                    "tenant {id} has been deleted: set refuse to false to create it again, without its entries"
                );
                return Err(Error::new(Reason::PreconditionFailed, message));
            }
            record = record.into_recreated();
        }
        if let Some(plan) = &request.plan {
            record.plan = parse_name("plan", plan)?;
            if !plan.is_empty() && !self.cache.has_plan(plan) {
                let plan = plan.escape_debug();
                return Err(Error::invalid(format_args!(
                    "plan: there is no [plans.{plan}]"
                )));
            }
        }
        if let Some(region) = &request.region {
            record.region = parse_name("region", region)?;
        }
        record.refuse = request.refuse.unwrap_or(record.refuse);

        let backend = match &request.backend {
            Some(name) => parse_name("backend", name)?
                .ok_or_else(|| Error::invalid("backend: must not be empty"))?,
            None => record.backend.clone(),
        };
        let colocate = request.colocate.unwrap_or(record.colocate);
        let is_new_placement = (&backend, colocate) != (&record.backend, record.colocate);
        if let Some(source) = record.moving_from.as_ref().filter(|_| is_new_placement) {
            return Err(build_unfinished_move_error(id, source, &record.backend));
        }
        // A table that the configuration once had for the tenant may have used higher epochs.
        let highest_epoch = self.cache.peer_routes().get_highest_epoch(id);
        if is_new_placement || highest_epoch > record.epoch {
            record.place_on(&backend, highest_epoch);
            record.colocate = colocate;
        }
        let is_newly_served =
            !record.refuse && old.is_none_or(|old| old.refuse || old.region != record.region);
        if is_newly_served || request.backend.is_some() {
            self.require_backend("backend", &record)?;
        }
        Ok(record)
    }
}

pub(in crate::lifecycle) fn build_unfinished_move_error(
    id: &TenantId,
    source: &str,
    destination: &str,
) -> Error {
    let message = format_args!(
        "tenant {id} is moving from backend {source} to {destination}: finish that first, with \
         `tenantcache move --tenant {id}`"
    );
    Error::new(Reason::PreconditionFailed, message)
}

/// Returns `None` for an empty `name`.
fn parse_name(field: &str, name: &str) -> Result<Option<String>> {
    if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(Error::invalid(format_args!(
            "{field}: must be at most {MAX_NAME_BYTES} bytes, with no control character"
        )));
    }
    Ok((!name.is_empty()).then(|| name.into()))
}
