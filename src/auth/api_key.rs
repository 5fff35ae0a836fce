//! API keys. Each has 256 random bits, so SHA-256 protects it as well as a slow password hash would.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use base16ct::HexDisplay;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{jwt::to_boot_instant, secret::generate_random_text};
use crate::model::{BootInstant, input::deserialize_timestamp};

/// Distinguishes a key from a JWT, gives its format version, and lets secret scanners find it.
pub(super) const PREFIX: &str = "tck1_";

/// One `[[auth.api_keys]]` table. Keys may share a name, so that both are valid during a rotation.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApiKey {
    pub name: String,
    pub hash: String,
    #[serde(default, deserialize_with = "deserialize_timestamp")]
    pub expires: Option<SystemTime>,
}

impl ApiKey {
    /// Returns a new key, and the configuration entry that makes a server accept it.
    pub fn generate(name: &str) -> Result<(String, Self)> {
        let key = format!("{PREFIX}{}", generate_random_text());
        let entry = Self {
            name: name.into(),
            hash: hash_key(&key),
            expires: None,
        };
        entry.validate()?;
        Ok((key, entry))
    }

    pub(super) fn validate(&self) -> Result<()> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        ensure!(
            !self.name.is_empty() && self.name.chars().all(is_allowed),
            "an API key's name is made of A-Z a-z 0-9 . _ -, but is {:?}",
            self.name
        );
        let digits = self.hash.strip_prefix("sha256:").unwrap_or_default();
        ensure!(
            digits.len() == 64 && digits.chars().all(|c| c.is_ascii_hexdigit()),
            "hash must be `sha256:` and 64 hex digits, as `tenantcache api-key NAME` prints it"
        );
        Ok(())
    }

    /// `None` once it has expired.
    pub(super) fn expires_at(&self) -> Option<BootInstant> {
        let Some(time) = self.expires else {
            return Some(BootInstant::NEVER);
        };
        to_boot_instant(time.duration_since(UNIX_EPOCH).ok()?.as_secs_f64())
    }
}

pub(super) fn hash_key(key: &str) -> String {
    format!("sha256:{:x}", HexDisplay(&Sha256::digest(key)))
}
