//! An invalid setting. The message has the origin and the key path, but never the value, which may be a secret.

use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

#[derive(Debug)]
pub struct ConfigError {
    cause: String,
    /// The key path, innermost key first.
    path: Vec<String>,
    /// The `file:line` or environment variable that set the innermost key.
    origin: Option<String>,
}

impl ConfigError {
    pub fn with_parent_key(mut self, key: &str, origin: &str) -> Self {
        self.path.push(key.to_owned());
        self.origin.get_or_insert_with(|| origin.to_owned());
        self
    }
}

impl Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(origin) = &self.origin {
            let path: Vec<_> = self.path.iter().rev().map(String::as_str).collect();
            write!(f, "{origin}: {}: ", path.join("."))?;
        }
        f.write_str(&self.cause)
    }
}

impl std::error::Error for ConfigError {}

impl de::Error for ConfigError {
    fn custom<T: Display>(cause: T) -> Self {
        Self {
            cause: cause.to_string(),
            path: Vec::new(),
            origin: None,
        }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(_) => "a boolean without quotes",
            Unexpected::Signed(_) | Unexpected::Unsigned(_) | Unexpected::Float(_) => {
                "a number without quotes"
            }
            Unexpected::Str(_) => "text",
            Unexpected::Seq => "a list",
            Unexpected::Map => "a table",
            _ => "another type",
        };
        Self::custom(format_args!("expected {expected}, found {found}"))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        match found {
            // Only a `NonZero` rejects it, and its `expected` names a Rust type.
            Unexpected::Unsigned(0) => Self::custom("expected a whole number above zero"),
            _ => Self::custom(format_args!("expected {expected}")),
        }
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self::custom(format_args!("expected one of: {}", expected.join(", ")))
    }

    fn unknown_field(_: &str, expected: &'static [&'static str]) -> Self {
        let known_keys = expected.join(", ");
        Self::custom(format_args!("unknown key; the keys here are: {known_keys}"))
    }
}
