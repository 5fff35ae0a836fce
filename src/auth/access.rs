//! Authorization: the tenants, spaces and scopes that an authenticated caller may use.

use std::{ops::Range, sync::Arc};

use super::{
    jwt::expired_error,
    refusals::{RefusedCaller, record_refusal},
    scope::{Scope, ScopeSet},
    tenant_set::TenantSet,
};
use crate::model::{BootInstant, Error, Reason, Result, SpaceId, TenantId};

/// A set of scopes that applies to a set of spaces in a set of tenants.
#[derive(Clone, Debug)]
pub(super) struct Permission {
    pub tenants: TenantSet,
    /// `None` means every space.
    pub spaces: Option<Vec<SpaceId>>,
    pub scopes: ScopeSet,
}

impl Permission {
    /// Whether it has no tenant or no space, which an issuer's limits can cause.
    fn is_empty(&self) -> bool {
        self.tenants.is_empty() || self.spaces.as_ref().is_some_and(Vec::is_empty)
    }

    /// A `space` of `None` requires that every space is covered.
    fn covers(&self, tenant: &TenantId, space: Option<&SpaceId>) -> bool {
        let covers_space = match (&self.spaces, space) {
            (None, _) => true,
            (Some(spaces), Some(space)) => spaces.contains(space),
            (Some(_), None) => false,
        };
        covers_space && self.tenants.contains(tenant)
    }
}

/// An authenticated caller and its permissions.
#[derive(Clone, Debug)]
pub struct Credential {
    principal: Arc<str>,
    expires_at: BootInstant,
    permissions: Arc<[Permission]>,
    /// The default tenant of a call, if the permissions cover exactly one.
    only_tenant: Option<TenantId>,
}

impl Credential {
    pub(super) fn new(
        principal: &str,
        expires_at: BootInstant,
        mut permissions: Vec<Permission>,
    ) -> Self {
        permissions.retain(|permission| !permission.is_empty());
        let only_tenant = permissions
            .first()
            .and_then(|first| first.tenants.get_single_tenant())
            .filter(|&id| {
                permissions
                    .iter()
                    .all(|each| each.tenants.get_single_tenant() == Some(id))
            })
            .cloned();
        Self {
            principal: principal.escape_debug().to_string().into(),
            expires_at,
            permissions: permissions.into(),
            only_tenant,
        }
    }

    pub(super) fn with_expiry(&self, expires_at: BootInstant) -> Self {
        Self {
            expires_at,
            ..self.clone()
        }
    }

    pub fn principal(&self) -> &str {
        &self.principal
    }

    pub fn expires_at(&self) -> BootInstant {
        self.expires_at
    }

    /// Authorizes the `tenant` and `space` that a call names.
    ///
    /// A call that names no space succeeds even if the default space is not granted, because it may be a purge
    /// of another space. Its `Access` then has no scope in the default space.
    pub fn authorize(
        self: &Arc<Self>,
        tenant: Option<&str>,
        space: Option<&str>,
    ) -> Result<Access> {
        let tenant = self.resolve_tenant(tenant)?;
        let is_space_named = space.is_some();
        let space = space.map_or_else(|| Ok(SpaceId::default()), str::parse)?;
        let scopes = self.get_scopes(&tenant, Some(&space));
        if scopes.is_none() {
            if !self
                .permissions
                .iter()
                .any(|it| it.tenants.contains(&tenant))
            {
                return Err(self.refuse_as_not_granted(format_args!("tenant {tenant}")));
            }
            if is_space_named {
                return Err(
                    self.refuse_as_not_granted(format_args!("space {space} of tenant {tenant}"))
                );
            }
        }
        Ok(Access {
            credential: self.clone(),
            tenant,
            space,
            scopes: scopes.unwrap_or_default(),
        })
    }

    pub fn has_in_every_space(&self, tenant: &TenantId, scope: Scope) -> bool {
        (self.get_scopes(tenant, None)).is_some_and(|scopes| scopes.contains(scope))
    }

    /// Ranges of the sorted ids that contain exactly the tenants with `scope` in every space. They may overlap.
    pub fn list_tenant_ranges(&self, scope: Scope) -> impl Iterator<Item = Range<String>> {
        (self.permissions.iter())
            .filter(move |it| it.spaces.is_none() && it.scopes.contains(scope))
            .flat_map(|it| it.tenants.list_id_ranges())
    }

    /// Whether some tenant has `scope` in every space. It logs no refusal.
    pub fn has_for_some_tenant(&self, scope: Scope) -> bool {
        (self.permissions.iter()).any(|it| it.spaces.is_none() && it.scopes.contains(scope))
    }

    /// For a call that covers many tenants. The caller must then check each tenant.
    pub fn require_for_some_tenant(&self, scope: Scope) -> Result<()> {
        if self.has_for_some_tenant(scope) {
            return Ok(());
        }
        Err(self.refuse_as_not_granted(format_args!("{scope} on every space")))
    }

    /// Logs that the credential lacks `resource`, and returns the error for the caller.
    #[cold]
    fn refuse_as_not_granted(&self, resource: std::fmt::Arguments<'_>) -> Error {
        let message = format_args!("the credential does not grant {resource}");
        let error = Error::new(Reason::NotGranted, message);
        record_refusal(RefusedCaller::Verified(&self.principal), &error);
        error
    }

    fn resolve_tenant(&self, requested: Option<&str>) -> Result<TenantId> {
        match (requested, &self.only_tenant) {
            (Some(id), _) => id.parse(),
            (None, Some(get_single_tenant)) => Ok(get_single_tenant.clone()),
            (None, None) if self.permissions.is_empty() => {
                Err(self.refuse_as_not_granted(format_args!("any tenant to {}", self.principal)))
            }
            (None, None) => Err(Error::new(
                Reason::TenantRequired,
                "the credential grants several tenants: name one in x-tenant-id",
            )),
        }
    }

    /// The union of the scopes of the permissions that cover `tenant` and `space`, or `None` if none does.
    fn get_scopes(&self, tenant: &TenantId, space: Option<&SpaceId>) -> Option<ScopeSet> {
        self.permissions
            .iter()
            .filter(|permission| permission.covers(tenant, space))
            .map(|permission| permission.scopes)
            .reduce(|all, more| all | more)
    }
}

/// Proof that a caller may use one tenant. Only [`Credential::authorize`] creates one.
#[derive(Clone, Debug)]
pub struct Access {
    credential: Arc<Credential>,
    tenant: TenantId,
    space: SpaceId,
    scopes: ScopeSet,
}

impl Access {
    pub fn tenant(&self) -> &TenantId {
        &self.tenant
    }

    pub fn space(&self) -> &SpaceId {
        &self.space
    }

    /// The caller's name, for audit lines. It contains no secret and no control character.
    pub fn principal(&self) -> &str {
        self.credential.principal()
    }

    pub fn expires_at(&self) -> BootInstant {
        self.credential.expires_at
    }

    /// Logs a refusal that is not for lack of a permission. The `require_` methods log their own.
    pub fn record_refusal(&self, error: &Error) {
        record_refusal(RefusedCaller::Verified(self.principal()), error);
    }

    /// Whether the credential is valid at `now`, and has `scope` in the call's own space.
    #[inline]
    pub fn permits(&self, scope: Scope, now: BootInstant) -> bool {
        now < self.expires_at() && self.scopes.contains(scope)
    }

    #[inline]
    pub fn require_unexpired(&self, now: BootInstant) -> Result<()> {
        if now < self.expires_at() {
            return Ok(());
        }
        let error = expired_error();
        self.record_refusal(&error);
        Err(error)
    }

    /// Checks a scope in the call's own space.
    #[inline]
    pub fn require_scope(&self, scope: Scope) -> Result<()> {
        if self.scopes.contains(scope) {
            return Ok(());
        }
        self.require_in(&self.space, scope)
    }

    pub fn require_in(&self, space: &SpaceId, scope: Scope) -> Result<()> {
        if self.has_scope(Some(space), scope) {
            return Ok(());
        }
        Err(self.credential.refuse_as_not_granted(format_args!(
            "{scope} on space {space} of tenant {}",
            self.tenant
        )))
    }

    pub fn require_in_some_space(&self, scope: Scope) -> Result<()> {
        let grants_scope = |permission: &Permission| {
            permission.tenants.contains(&self.tenant) && permission.scopes.contains(scope)
        };
        if self.credential.permissions.iter().any(grants_scope) {
            return Ok(());
        }
        Err(self.credential.refuse_as_not_granted(format_args!(
            "{scope} on any space of tenant {}",
            self.tenant
        )))
    }

    pub fn require_in_every_space(&self, scope: Scope) -> Result<()> {
        if self.has_scope(None, scope) {
            return Ok(());
        }
        Err(self.credential.refuse_as_not_granted(format_args!(
            "{scope} on every space of tenant {}",
            self.tenant
        )))
    }

    /// Whether the credential has any scope on `tenant`, which need not be the call's own.
    pub fn grants_tenant(&self, tenant: &TenantId) -> bool {
        let mut permissions = self.credential.permissions.iter();
        permissions.any(|permission| permission.tenants.contains(tenant))
    }

    /// Like [`Self::grants_tenant`], for one space. A `space` of `None` requires every space.
    pub fn grants_space(&self, tenant: &TenantId, space: Option<&SpaceId>) -> bool {
        let scopes = self.credential.get_scopes(tenant, space);
        scopes.is_some_and(|scopes| Scope::ALL.iter().any(|&scope| scopes.contains(scope)))
    }

    /// A `space` of `None` requires every space. Unlike the `require_` methods, it logs no refusal.
    pub fn has_scope(&self, space: Option<&SpaceId>, scope: Scope) -> bool {
        let scopes = self.credential.get_scopes(&self.tenant, space);
        scopes.is_some_and(|scopes| scopes.contains(scope))
    }
}
