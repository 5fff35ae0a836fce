use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, builder::NonEmptyStringValueParser};
use serde_json::json;

use crate::{
    auth,
    auth::{Scope, TokenSpec},
    cli::{exit::Exit, global_options::GlobalOptions},
    config::Config,
    model::{SpaceId, TenantId, input::parse_duration},
};

#[derive(Args)]
pub struct Token {
    /// A tenant to grant; repeat for several
    #[arg(long, value_name = "ID", required_unless_present = "all_tenants")]
    tenant: Vec<TenantId>,
    /// Grant every tenant, to an application that serves them all
    #[arg(long, conflicts_with = "tenant")]
    all_tenants: bool,
    /// Any of read, write, purge, admin and operator
    #[arg(long, value_delimiter = ',', default_value = "read,write")]
    scope: Vec<Scope>,
    /// Limit the token to a space; repeat for several [default: any]
    #[arg(long)]
    space: Vec<SpaceId>,
    /// How long the token lasts
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    ttl: Duration,
    /// Names the holder in audit lines
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    subject: Option<String>,
}

impl Token {
    pub fn run(self, global: &GlobalOptions) -> Result<Exit> {
        let config = Config::read(global.config.as_deref())?;
        let spec = TokenSpec {
            tenants: self.tenant,
            all_tenants: self.all_tenants,
            scopes: self.scope,
            spaces: self.space,
            ttl: self.ttl,
            subject: self.subject,
        };
        let token = auth::sign(&config.auth, &spec).with_context(|| config.get_error_prefix())?;
        global.print(&json!({ "token": token }), &token)?;
        Ok(Exit::Done)
    }
}
