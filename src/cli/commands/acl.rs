//! Redis users: one for the service, and one for each worker that needs Redis itself.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base16ct::HexDisplay;
use clap::{ArgGroup, Args, builder::NonEmptyStringValueParser};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    backend,
    backend::{DirectClient, Location, build_service_rules, read_secret},
    cli::{exit::Exit, global_options::GlobalOptions},
    config::Config,
    model::{TenantId, keys::Namespace},
    routing::{SHARED_BACKEND, TenantSettings},
};

/// Lists commands one by one, because `@read`, `@write` and `@keyspace` include SCAN, KEYS and FLUSHALL,
/// which no key pattern restricts. COPY and MOVE are omitted, since they could put a key in a database that
/// no purge scans. So is CLIENT SETINFO, which Redis 7.0 rejects in a rule, and whose failure clients ignore.
const WORKER_COMMANDS: &str = "\
    +@string +@hash +@list +@set +@sortedset +@stream +@bitmap +@hyperloglog +@geo +@transaction -@dangerous \
    +del +unlink +exists +type +touch +rename +renamenx \
    +expire +pexpire +expireat +pexpireat +expiretime +pexpiretime +ttl +pttl +persist \
    +publish +subscribe +unsubscribe +psubscribe +punsubscribe +spublish +ssubscribe +sunsubscribe \
    +eval +evalsha +script|load +ping +echo +client|setname \
    +asking +readonly +cluster|slots +cluster|shards +cluster|nodes";

#[derive(Args)]
#[command(group = ArgGroup::new("user_kind").required(true))]
pub struct Acl {
    /// The user for a worker of this tenant
    #[arg(long, value_name = "ID", group = "user_kind")]
    tenant: Option<TenantId>,
    /// The user for the service itself
    #[arg(long, group = "user_kind")]
    service: bool,
    /// Holds the user's password, of which only the hash is printed or sent
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Take everything from the worker's user, on its open connections too
    #[arg(long, conflicts_with_all = ["service", "password_file"])]
    disable: bool,
    /// Set the user on every node, instead of printing the command
    #[arg(long)]
    apply: bool,
    /// The backend [default: the tenant's, or shared; to disable during a move, its source]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// The Redis user to apply it as [default: the backend's own]
    #[arg(long, value_name = "NAME", requires = "admin_password_file", value_parser = NonEmptyStringValueParser::new())]
    admin_user: Option<String>,
    /// Holds that user's password
    #[arg(long, value_name = "FILE", requires = "apply")]
    admin_password_file: Option<PathBuf>,
}

impl Acl {
    pub async fn run(self, global: &GlobalOptions) -> Result<Exit> {
        let config = Config::read(global.config.as_deref())?;
        let (routing, name) = (&config.routing, &self.select_backend_name(&config).await?);
        if let Some(id) = self.tenant.as_ref().filter(|_| !self.disable) {
            ensure!(
                !routing.tenants.get(id).is_some_and(|it| it.is_encrypted()),
                "--tenant: a worker would store plaintext, and tenants.{id}.encryption_key_files is set"
            );
        }
        let namespace = &routing.namespace;
        let settings = routing.backends.get(name);
        let database = match settings.map(|settings| &settings.url) {
            Some(Location::Redis(url)) => url.database,
            _ if self.apply || self.backend.is_some() => {
                bail!("the configuration has no Redis backend named {name}")
            }
            _ => 0,
        };
        let (user, rules) = self.build_user_rules(namespace, database)?;
        let Some(settings) = settings.filter(|_| self.apply) else {
            let command = format!("ACL SETUSER {user} {}", rules.join(" "));
            global.print(&json!({ "user": user, "rules": rules }), &command)?;
            return Ok(Exit::Done);
        };
        ensure!(
            self.disable || self.password_file.is_some(),
            "--apply needs --password-file"
        );

        let settings = self.with_admin_credentials(settings.clone());
        let mut primary = None;
        if !settings.sentinels.is_empty() {
            primary = backend::open(name, &settings, namespace)?
                .read_topology()
                .await?
                .primaries
                .pop();
        }
        let redis = DirectClient::connect(&settings, primary.as_deref()).await?;
        let nodes = redis
            .set_user(&user, &rules)
            .await
            .context("cannot set the user on every node")?;
        let text = format!("{user} is set on {}", nodes.join(", "));
        global.print(
            &json!({ "user": user, "rules": rules, "nodes": nodes }),
            &text,
        )?;
        Ok(Exit::Done)
    }

    async fn select_backend_name(&self, config: &Config) -> Result<String> {
        let id = match (&self.backend, &self.tenant) {
            (Some(name), _) => return Ok(name.clone()),
            (None, None) => return Ok(SHARED_BACKEND.into()),
            (None, Some(id)) => id,
        };
        let tenant = match config.routing.tenants.get(id) {
            Some(table) => table.clone(),
            None => (read_record(config, id).await)
                .context("cannot find the tenant's backend in the registry: give --backend")?,
        };
        let source = tenant.moving_from.filter(|_| self.disable);
        Ok(source.unwrap_or(tenant.backend))
    }

    /// The rules start with `reset`, so that applying them again leaves nothing of an earlier grant.
    fn build_user_rules(
        &self,
        namespace: &Namespace,
        database: u32,
    ) -> Result<(String, Vec<String>)> {
        let (user, grants) = match &self.tenant {
            Some(tenant) => {
                let keys = namespace.tenant(tenant);
                let prefix = keys.prefix();
                let grants = format!("~{prefix}* &{prefix}* {WORKER_COMMANDS} +select|{database}");
                (namespace.worker_user(tenant), grants)
            }
            None => (
                format!("{}-service", namespace.as_str()),
                build_service_rules(namespace).join(" "),
            ),
        };
        // After `reset` alone, some servers allow every channel.
        let mut rules = vec!["reset".to_owned(), "resetchannels".to_owned()];
        if !self.disable {
            let password = self.password_file.as_deref().map(read_secret).transpose()?;
            rules.push("on".into());
            rules.extend(
                password.map(|password| format!("#{:x}", HexDisplay(&Sha256::digest(password.0)))),
            );
            rules.extend(grants.split_whitespace().map(String::from));
        }
        Ok((user, rules))
    }

    fn with_admin_credentials(&self, mut settings: backend::Settings) -> backend::Settings {
        if let (Location::Redis(url), Some(file)) = (&mut settings.url, &self.admin_password_file) {
            (url.username, url.password) = (self.admin_user.clone(), None);
            (settings.password_file, settings.entra) = (Some(file.clone()), None);
        }
        settings
    }
}

/// Returns the default settings if the tenant has no record.
async fn read_record(config: &Config, id: &TenantId) -> Result<TenantSettings> {
    let stored = match config.resolve_registry().open_store().await? {
        Some(store) => store.read_record(id).await?,
        None => None,
    };
    Ok(stored.map(|it| (&it.record).into()).unwrap_or_default())
}
