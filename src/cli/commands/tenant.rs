use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use crate::{
    cli::{
        connection::{Connection, ConnectionOptions, TenantClient},
        exit::Exit,
        global_options::GlobalOptions,
        output::{escape_text, format_fields},
        pagination::PAGE_SIZE,
    },
    model::{TenantId, input::parse_trimmed},
    proto::*,
};

#[derive(Subcommand)]
pub enum Tenant {
    /// Print a tenant's plan, placement, region and state
    Get(Target),
    /// List the tenants that have a record, or a table in the configuration
    #[command(mut_arg("space", |it| it.hide(true)), mut_arg("tenant", |it| it.hide(true)))]
    List(ConnectionOptions),
    /// Create or change a tenant's record
    Set(Set),
    /// Delete a tenant's record, and none of its entries
    Delete(Delete),
}

#[derive(Args)]
#[command(mut_arg("space", |it| it.hide(true)), mut_arg("tenant", |it| it.hide(true)))]
pub struct Target {
    /// The tenant's id
    #[arg(value_parser = parse_trimmed::<TenantId>)]
    id: TenantId,
    #[command(flatten)]
    connection: ConnectionOptions,
}

#[derive(Args)]
struct ChangeOptions {
    /// Change nothing unless the record has this version. 0 requires that there is no record
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
    /// Do not wait until the change is in force on every replica
    #[arg(long)]
    no_wait: bool,
}

#[derive(Args)]
pub struct Set {
    /// A plan of the configuration, or '' for the default plan
    #[arg(long, value_name = "NAME")]
    plan: Option<String>,
    /// A backend of the configuration, on which the tenant starts empty. `move` keeps its entries
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Put the tenant's keys in one slot of a cluster, or with =false spread them. After a change it starts empty
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    colocate: Option<bool>,
    /// The only region whose replicas serve the tenant, or '' for any
    #[arg(long, value_name = "NAME")]
    region: Option<String>,
    /// Refuse all of the tenant's calls, or with =false serve them again
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    refuse: Option<bool>,
    #[command(flatten)]
    options: ChangeOptions,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
pub struct Delete {
    #[command(flatten)]
    options: ChangeOptions,
    #[command(flatten)]
    target: Target,
}

impl Tenant {
    pub async fn run(self, global: &GlobalOptions) -> Result<Exit> {
        let tenant = match self {
            Self::List(connection) => return print_all_tenants(connection, global).await,
            Self::Get(target) => {
                let mut server = target.connect(global).await?;
                let response = server.read(TenantClient::get_tenant, GetTenantRequest {});
                response.await?.tenant
            }
            Self::Set(set) => {
                let request = UpdateTenantRequest {
                    plan: set.plan,
                    backend: set.backend,
                    colocate: set.colocate,
                    region: set.region,
                    refuse: set.refuse,
                    expected_version: set.options.if_version,
                    wait: !set.options.no_wait,
                };
                let mut server = set.target.connect(global).await?;
                let response = server.write(TenantClient::update_tenant, request);
                response.await?.tenant
            }
            Self::Delete(Delete { options, target }) => {
                let request = DeleteTenantRequest {
                    expected_version: options.if_version,
                    wait: !options.no_wait,
                };
                let mut server = target.connect(global).await?;
                let response = server.write(TenantClient::delete_tenant, request);
                response.await?.tombstone
            }
        };
        let Some(tenant) = tenant else {
            return global.print_done();
        };
        global.print(&format_json(&tenant), &format_fields(&list_fields(&tenant)))?;
        Ok(Exit::Done)
    }
}

impl Target {
    async fn connect(mut self, global: &GlobalOptions) -> Result<Connection<TenantClient>> {
        if let Some(other) = &self.connection.tenant {
            ensure!(
                *other == self.id,
                "the command names tenant {}, but --tenant or TENANTCACHE_TENANT names {other}",
                self.id
            );
        }
        self.connection.tenant = Some(self.id);
        self.connection.connect_to_registry(global).await
    }
}

async fn print_all_tenants(connection: ConnectionOptions, global: &GlobalOptions) -> Result<Exit> {
    let mut server = connection.connect_to_registry(global).await?;
    let mut page_token = String::new();
    loop {
        let request = ListTenantsRequest {
            page_size: PAGE_SIZE,
            page_token,
        };
        let page = server.read(TenantClient::list_tenants, request).await?;
        for tenant in &page.tenants {
            let fields = list_fields(tenant).into_iter().skip(1);
            let pairs = fields.filter(|(_, value)| !value.is_empty());
            let pairs = Vec::from_iter(pairs.map(|(name, value)| format!("{name}={value}")));
            let line = format!("{:<24} {}", tenant.id, pairs.join(" "));
            global.print(&format_json(tenant), &escape_text(&line))?;
        }
        if page.next_page_token.is_empty() {
            return Ok(Exit::Done);
        }
        page_token = page.next_page_token;
    }
}

fn list_fields(tenant: &TenantInfo) -> [(&'static str, String); 10] {
    let state = match (tenant.deleted, tenant.refusal.is_empty()) {
        (true, _) => "deleted",
        (false, false) => "refused",
        (false, true) => "served",
    };
    let version = match tenant.read_only {
        true => "read-only".into(),
        false => tenant.version.to_string(),
    };
    [
        ("tenant", tenant.id.clone()),
        ("state", state.into()),
        ("plan", tenant.plan.clone()),
        ("backend", tenant.backend.clone()),
        ("source", tenant.moving_from.clone()),
        ("epoch", tenant.epoch.to_string()),
        ("colocate", if tenant.colocate { "true" } else { "" }.into()),
        ("region", tenant.region.clone()),
        ("version", version),
        ("refusal", tenant.refusal.clone()),
    ]
}

fn format_json(tenant: &TenantInfo) -> Value {
    json!({
        "id": tenant.id,
        "version": tenant.version.to_string(),
        "plan": tenant.plan,
        "backend": tenant.backend,
        "epoch": tenant.epoch,
        "moving_from": tenant.moving_from,
        "colocate": tenant.colocate,
        "region": tenant.region,
        "refuse": tenant.refuse,
        "refusal": tenant.refusal,
        "deleted": tenant.deleted,
        "read_only": tenant.read_only,
    })
}
