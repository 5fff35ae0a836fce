//! GetTenant and ListTenants, from this replica's copy of the registry and its configuration.

use std::{collections::BTreeMap, ops::Bound};

use super::manager::TenantManager;
use crate::{
    auth::{Access, Credential, Scope},
    model::{Error, Reason, Result, TenantId},
    proto::{ListTenantsRequest, ListTenantsResponse, TenantInfo},
    registry::TenantRecord,
    routing::{Router, TenantSettings},
};

const DEFAULT_PAGE_SIZE: u32 = 1_000;
const MAX_PAGE_SIZE: u32 = 10_000;

impl TenantManager {
    pub fn get_tenant(&self, access: &Access) -> Result<TenantInfo> {
        if !access.has_scope(None, Scope::Admin) {
            access.require_in_every_space(Scope::Operator)?;
        }
        self.cache.get_registry_sync().check_lease()?;
        let (router, id) = (self.cache.get_router(), access.tenant());
        let settings = router.settings();
        if let Some(table) = settings.tenants.get(id) {
            return Ok(describe_table(&router, id, table));
        }
        let loaded = settings.records.get_record(id).ok_or_else(|| {
            Error::new(Reason::NotFound, format_args!("tenant {id} has no record"))
        })?;
        Ok(describe_record(&router, id, loaded.version, &loaded.record))
    }

    pub fn list_tenants(
        &self,
        credential: &Credential,
        request: &ListTenantsRequest,
    ) -> Result<ListTenantsResponse> {
        if !credential.has_for_some_tenant(Scope::Admin) {
            credential.require_for_some_tenant(Scope::Operator)?;
        }
        let after_id = request.page_token.as_str();
        if !after_id.is_empty() && after_id.parse::<TenantId>().is_err() {
            return Err(Error::invalid(
                "page_token must be the next_page_token of an earlier page",
            ));
        }
        self.cache.get_registry_sync().check_lease()?;
        let page_size = match request.page_size {
            0 => DEFAULT_PAGE_SIZE,
            page_size => page_size.min(MAX_PAGE_SIZE),
        } as usize;
        let ranges = [Scope::Admin, Scope::Operator].map(|it| credential.list_tenant_ranges(it));
        let first_id = format!("{after_id}\0");

        // One more than a page shows whether another page follows.
        let (router, limit) = (self.cache.get_router(), page_size + 1);
        let settings = router.settings();
        let mut by_id = BTreeMap::new();
        for range in ranges.into_iter().flatten() {
            let ids = range.start.as_str().max(&first_id)..range.end.as_str();
            if ids.is_empty() {
                continue;
            }
            let bounds = (Bound::Included(ids.start), Bound::Excluded(ids.end));
            for (id, loaded) in settings.records.list_records_in_range(ids, limit) {
                let tenant = describe_record(&router, &id, loaded.version, &loaded.record);
                by_id.insert(id, tenant);
            }
            for (id, table) in settings.tenants.range::<str, _>(bounds).take(limit) {
                by_id.insert(id.clone(), describe_table(&router, id, table));
            }
            while by_id.len() > limit {
                by_id.pop_last();
            }
        }
        let has_next_page = by_id.len() > page_size;
        let tenants = Vec::from_iter(by_id.into_values().take(page_size));
        let last = tenants.last().filter(|_| has_next_page);
        Ok(ListTenantsResponse {
            next_page_token: last.map(|it| it.id.clone()).unwrap_or_default(),
            tenants,
        })
    }
}

fn describe_table(router: &Router, id: &TenantId, table: &TenantSettings) -> TenantInfo {
    // The tenant's calls take the same path, so the two cannot disagree.
    let refusal = router.create_placement(id).err();
    TenantInfo {
        id: id.to_string(),
        version: 0,
        plan: table.plan.clone().unwrap_or_default(),
        backend: table.backend.clone(),
        epoch: table.epoch,
        moving_from: table.moving_from.clone().unwrap_or_default(),
        region: table.region.clone().unwrap_or_default(),
        colocate: table.colocate,
        refuse: table.refuse,
        deleted: false,
        read_only: true,
        refusal: refusal.map(|it| it.to_string()).unwrap_or_default(),
    }
}

pub(super) fn describe_record(
    router: &Router,
    id: &TenantId,
    version: u64,
    record: &TenantRecord,
) -> TenantInfo {
    TenantInfo {
        version,
        deleted: record.deleted,
        read_only: false,
        ..describe_table(router, id, &record.into())
    }
}
