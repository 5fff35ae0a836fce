//! A serde deserializer over the configuration tree, which adds the key path and origin to each error.

use serde::de::{
    self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor,
};

use super::{
    error::ConfigError,
    tree::{ConfigNode, Value},
};

/// Accepts numbers and booleans with or without quotes, because templates write both.
macro_rules! parse_scalar {
    ($($method:ident $visit:ident $expected:literal,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
            let text = match &self.value {
                Value::Text(text) | Value::Untyped(text) => text.clone(),
                Value::Integer(number) => number.to_string(),
                Value::Float(number) => number.to_string(),
                Value::Boolean(flag) => flag.to_string(),
                Value::Table(_) | Value::List(_) => String::new(),
            };
            let parsed = text.trim().to_ascii_lowercase().parse();
            visitor.$visit(parsed.map_err(|_| de::Error::custom(concat!("expected ", $expected)))?)
        }
    )*};
}

impl<'de> Deserializer<'de> for ConfigNode {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.value {
            Value::Table(table) => visitor.visit_map(TableAccess {
                remaining: table.into_iter(),
                current: None,
            }),
            Value::List(items) => visitor.visit_seq(ListAccess(items.into_iter().enumerate())),
            Value::Text(text) | Value::Untyped(text) => visitor.visit_string(text),
            Value::Integer(number) => visitor.visit_i64(number),
            // Helm writes a large size as `1.048576e+06`.
            Value::Float(number) if number as i64 as f64 == number => {
                visitor.visit_i64(number as i64)
            }
            Value::Float(number) => visitor.visit_f64(number),
            Value::Boolean(flag) => visitor.visit_bool(flag),
        }
    }

    parse_scalar! {
        deserialize_bool visit_bool "true or false",
        deserialize_u8 visit_u8 "a whole number from 0 to 255",
        deserialize_u16 visit_u16 "a whole number from 0 to 65535",
        deserialize_u32 visit_u32 "a whole number from 0 to 4294967295",
        deserialize_u64 visit_u64 "a whole number, not below zero",
        deserialize_i8 visit_i8 "a whole number from -128 to 127",
        deserialize_i16 visit_i16 "a whole number from -32768 to 32767",
        deserialize_i32 visit_i32 "a whole number from -2147483648 to 2147483647",
        deserialize_i64 visit_i64 "a whole number",
        deserialize_f32 visit_f32 "a number",
        deserialize_f64 visit_f64 "a number",
    }

    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, ConfigError> {
        if let Value::Untyped(text) = &self.value {
            let items = text.split_terminator(',').map(|item| ConfigNode {
                origin: self.origin.clone(),
                value: Value::Untyped(item.trim().to_owned()),
            });
            self.value = Value::List(items.collect());
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        match self.value {
            Value::Table(_) => self.deserialize_any(visitor),
            _ => Err(de::Error::custom("expected one table of keys")),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        match self.value {
            Value::Text(text) | Value::Untyped(text) => {
                visitor.visit_enum(text.to_ascii_lowercase().into_deserializer())
            }
            _ => Err(de::Error::unknown_variant("", variants)),
        }
    }

    serde::forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct tuple tuple_struct map identifier ignored_any
    }
}

struct TableAccess {
    remaining: std::collections::btree_map::IntoIter<String, ConfigNode>,
    current: Option<(String, ConfigNode)>,
}

impl<'de> MapAccess<'de> for TableAccess {
    type Error = ConfigError;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, ConfigError> {
        self.current = self.remaining.next();
        let deserialize = |(key, node): &(String, ConfigNode)| {
            let name = ConfigNode {
                origin: node.origin.clone(),
                value: Value::Text(key.clone()),
            };
            deserialize_child(seed, key, name)
        };
        self.current.as_ref().map(deserialize).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(
        &mut self,
        seed: V,
    ) -> Result<V::Value, ConfigError> {
        let (key, node) = self.current.take().expect("serde reads a key first");
        deserialize_child(seed, &key, node)
    }
}

struct ListAccess(std::iter::Enumerate<std::vec::IntoIter<ConfigNode>>);

impl<'de> SeqAccess<'de> for ListAccess {
    type Error = ConfigError;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, ConfigError> {
        let deserialize =
            |(index, node): (usize, ConfigNode)| deserialize_child(seed, &index.to_string(), node);
        self.0.next().map(deserialize).transpose()
    }
}

/// Deserializes `node`, and adds `key` to the path of any error.
fn deserialize_child<'de, T: DeserializeSeed<'de>>(
    seed: T,
    key: &str,
    node: ConfigNode,
) -> Result<T::Value, ConfigError> {
    let origin = node.origin.clone();
    seed.deserialize(node)
        .map_err(|error| error.with_parent_key(key, &origin))
}
