//! Builds and parses every Redis key.
//!
//! ```text
//! {namespace}:t:{tenant}:{space}:{key}                 an entry
//! {namespace}:t:{tenant}:~:gen                         the tenant's generation
//! {namespace}:t:{tenant}:~:{space}:gen                 a space's generation
//! {namespace}:t:{tenant}:~:{space}:tag:{tag}           a tag's generation
//! {namespace}:t:{tenant}:~:{space}:request:{id}        the result of a write that has a request id
//! {namespace}:t:{tenant}:~:{space}:{kind}-pin:{name}   exempts a generation from eviction
//! {namespace}:t:{tenant}:~:{space}:adopted             the digests of the keys that were adopted
//! {namespace}:t:{tenant}:~:probe-{id}                  written and deleted by `tenantcache doctor`
//! {namespace}:receipt:{id}                             a purge's receipt, which outlives the tenant
//! {namespace}:adopted:{digest}                         marks a space as adopted, and outlives a purge
//! {namespace}:colocated:{digest}                       says that only one shard has a tenant's keys
//! {namespace}:probe:{id}                               shows whether two databases are one store
//! {namespace}:checkpoint:{tag}                         the replicas' checkpoints on one primary
//! {namespace}:checkpoint:{tag}:candidates              what they may restore, during a repair
//! {namespace}:coherence                                the channel, and the key whose primary carries it
//! ```
//!
//! That is the spread layout. In the colocated one, a hash tag follows the tenant's prefix: see [`KeyLayout`].

use std::{borrow::Cow, ops::Range, sync::Arc};

use bytes::Bytes;
use percent_encoding::percent_decode;
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    Error, Result, SpaceId, TenantId,
    slots::{find_hash_tag, hash_slot},
};

/// Marks the service's own records. It is not a legal space name.
const OWN: &str = "~";

/// How a tenant's keys are distributed over a cluster's slots.
///
/// Both layouts are under the tenant's prefix, so one pattern covers them in a scan or an ACL rule. They also share
/// the key of the tenant's generation, so deleting that invalidates both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyLayout {
    /// `tc:t:acme:shop:key`, in the slot that the whole key hashes to.
    Spread,
    /// `tc:t:acme:{N}shop:key`, where the hash tag `{N}` selects the slot of the tenant's generation.
    Colocated,
}

impl KeyLayout {
    pub fn from_setting(colocate: bool) -> Self {
        match colocate {
            true => Self::Colocated,
            false => Self::Spread,
        }
    }

    /// What encloses the slot number in a request record's key. A colocated key already has a hash tag, and not
    /// every hosted Redis uses the first of two.
    fn get_request_brackets(self) -> [u8; 2] {
        match self {
            Self::Spread => *b"{}",
            Self::Colocated => *b"()",
        }
    }
}

/// The first segment of every key, which lets deployments share a Redis.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Namespace(Arc<str>);

impl Default for Namespace {
    fn default() -> Self {
        Self("tc".into())
    }
}

impl TryFrom<String> for Namespace {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        super::ids::check("namespace", &name).map(|()| Self(name.into()))
    }
}

impl Namespace {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn tenant(&self, tenant: &TenantId) -> TenantKeys {
        let prefix = format!("{}{tenant}:", self.tenants_prefix());
        TenantKeys {
            generation: format!("{prefix}{OWN}:gen").into(),
            prefix: prefix.into(),
        }
    }

    /// What every tenant's keys start with.
    pub fn tenants_prefix(&self) -> String {
        format!("{}:t:", self.0)
    }

    pub fn receipt(&self, id: u128) -> Bytes {
        format!("{}:receipt:{id:032x}", self.0).into()
    }

    pub fn probe(&self, id: u64) -> Bytes {
        format!("{}:probe:{id:016x}", self.0).into()
    }

    /// The Redis user of a worker that reaches the tenant's keys directly.
    pub fn worker_user(&self, tenant: &TenantId) -> String {
        format!("{}-worker-{tenant}", self.0)
    }

    /// The key in which replicas keep their checkpoints, in `slot` on a cluster.
    pub fn checkpoint(&self, slot: Option<usize>) -> String {
        format!(
            "{}:checkpoint:{{{}}}",
            self.0,
            slot.map_or(0, find_hash_tag)
        )
    }

    pub fn coherence(&self) -> String {
        format!("{}:coherence", self.0)
    }
}

#[derive(Clone, Debug)]
pub struct TenantKeys {
    prefix: Arc<str>,
    generation: Bytes,
}

impl TenantKeys {
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn generation(&self) -> &Bytes {
        &self.generation
    }

    pub fn probe(&self, id: u64) -> Bytes {
        format!("{}{OWN}:probe-{id:x}", self.prefix).into()
    }

    /// The keys of `space` in the spread layout.
    pub fn space(&self, space: &SpaceId) -> SpaceKeys {
        self.build_space_keys(space, KeyLayout::Spread)
    }

    pub fn build_space_keys(&self, space: &SpaceId, layout: KeyLayout) -> SpaceKeys {
        let (prefix, hash_tag) = (&self.prefix, self.format_hash_tag(layout));
        let own_prefix = format!("{prefix}{hash_tag}{OWN}:{space}:");
        SpaceKeys {
            prefix: format!("{prefix}{hash_tag}{space}:").into(),
            hash_tag_range: match layout {
                KeyLayout::Spread => 0..0,
                KeyLayout::Colocated => prefix.len()..prefix.len() + hash_tag.len(),
            },
            generation: format!("{own_prefix}gen").into(),
            own_prefix: own_prefix.into(),
        }
    }

    /// What follows the tenant's prefix in `layout`.
    fn format_hash_tag(&self, layout: KeyLayout) -> String {
        match layout {
            KeyLayout::Spread => String::new(),
            KeyLayout::Colocated => format!("{{{}}}", find_hash_tag(hash_slot(&self.generation))),
        }
    }

    /// The layout of a `stored` key of the tenant.
    pub fn detect_layout(&self, stored: &[u8]) -> KeyLayout {
        let rest = stored.get(self.prefix.len()..).unwrap_or_default();
        KeyLayout::from_setting(
            rest.starts_with(b"{")
                && rest.starts_with(self.format_hash_tag(KeyLayout::Colocated).as_bytes()),
        )
    }

    /// Converts a `stored` key of the layout `from` to the layout `to`. The tenant's generation, and any key outside
    /// its prefix, is the same in both.
    pub fn convert_key(&self, stored: &Bytes, from: KeyLayout, to: KeyLayout) -> Bytes {
        if from == to || *stored == self.generation {
            return stored.clone();
        }
        let (prefix, [old_tag, new_tag]) = (
            self.prefix.as_bytes(),
            [from, to].map(|it| self.format_hash_tag(it)),
        );
        match (stored.strip_prefix(prefix)).and_then(|it| it.strip_prefix(old_tag.as_bytes())) {
            Some(rest) if is_request_record(stored) => {
                let [old, new] = [from, to].map(KeyLayout::get_request_brackets);
                let convert_byte = |byte: &u8| {
                    old.iter()
                        .position(|it| it == byte)
                        .map_or(*byte, |index| new[index])
                };
                let rest = Vec::from_iter(rest.iter().map(convert_byte));
                [prefix, new_tag.as_bytes(), &rest].concat().into()
            }
            Some(rest) => [prefix, new_tag.as_bytes(), rest].concat().into(),
            None => stored.clone(),
        }
    }

    /// In the tenant's slot, but outside its prefix, so it names the tenant only by a digest.
    pub fn build_colocation_marker(&self) -> Bytes {
        let namespace = self.prefix.split(':').next().unwrap_or_default();
        let hash_tag = self.format_hash_tag(KeyLayout::Colocated);
        let digest = xxh3_128(self.prefix.as_bytes());
        format!("{namespace}:colocated:{hash_tag}{digest:032x}").into()
    }

    /// The space and key of an entry in either layout. `None` for the service's own records and for foreign keys.
    pub fn parse_entry<'a>(&self, stored: &'a [u8]) -> Option<(SpaceId, Cow<'a, str>)> {
        let (_, rest) = split_hash_tag(stored.strip_prefix(self.prefix.as_bytes())?);
        let (space, key) = str::from_utf8(rest).ok()?.split_once(':')?;
        Some((space.parse().ok()?, unescape(key.as_bytes())?))
    }
}

#[derive(Clone, Debug)]
pub struct SpaceKeys {
    prefix: Box<str>,
    own_prefix: Box<str>,
    generation: Bytes,
    /// Where each key has the tenant's hash tag. Empty in the spread layout.
    hash_tag_range: Range<usize>,
}

impl SpaceKeys {
    /// What the space's entries start with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// What the service's own records about the space start with.
    pub fn own_prefix(&self) -> &str {
        &self.own_prefix
    }

    pub fn generation(&self) -> &Bytes {
        &self.generation
    }

    /// Also turns a prefix of keys into the prefix of their entries.
    pub fn entry(&self, key: &str) -> Bytes {
        let mut stored = Vec::with_capacity(self.prefix.len() + key.len());
        self.write_entry(key.as_bytes(), &mut stored);
        stored.into()
    }

    /// Like [`Self::entry`], onto the end of a buffer.
    pub fn write_entry(&self, key: &[u8], stored: &mut Vec<u8>) {
        stored.extend_from_slice(self.prefix.as_bytes());
        escape(key, stored);
    }

    pub fn parse_entry<'a>(&self, stored: &'a [u8]) -> Option<Cow<'a, str>> {
        unescape(stored.strip_prefix(self.prefix.as_bytes())?)
    }

    pub fn tag(&self, tag: &str) -> Bytes {
        build_tag_key(self.own_prefix.as_bytes(), tag)
    }

    pub fn adoption_log(&self) -> Bytes {
        format!("{}adopted", self.own_prefix).into()
    }

    /// Outside the tenant's prefix, so it names the tenant and the space only by a digest.
    pub fn adoption_marker(&self) -> Bytes {
        let namespace = self.prefix.split(':').next().unwrap_or_default();
        let digest = xxh3_128(&self.remove_hash_tag(self.prefix.as_bytes()));
        format!("{namespace}:adopted:{digest:032x}").into()
    }

    /// A `stored` key of this space as the spread layout has it. A move can change the layout, so whatever is derived
    /// from a key and must survive one is derived from this.
    pub fn remove_hash_tag<'a>(&self, stored: &'a [u8]) -> Cow<'a, [u8]> {
        match self.hash_tag_range {
            Range { end: 0, .. } => stored.into(),
            Range { start, end } => [&stored[..start], &stored[end..]].concat().into(),
        }
    }

    /// The record of a write to `entry`. It is in the entry's slot, so one script can change both.
    pub fn request(&self, entry: &[u8], request_id: &[u8]) -> Bytes {
        let entry = &*self.remove_hash_tag(entry);
        // No UTF-8 holds 0xff, so it separates the two.
        let digest = xxh3_128(&[entry, &[0xff], request_id].concat());
        let hash_tag = find_hash_tag(hash_slot(entry));
        let layout = KeyLayout::from_setting(!self.hash_tag_range.is_empty());
        let [open, close] = layout.get_request_brackets().map(char::from);
        format!(
            "{}request:{open}{hash_tag}{close}{digest:032x}",
            self.own_prefix
        )
        .into()
    }
}

/// The segments of a key that starts with [`Namespace::tenants_prefix`].
pub struct KeyParts<'a> {
    pub tenant: &'a [u8],
    /// `None` for a record about the whole tenant, and for a foreign key with no such segment.
    pub space: Option<&'a [u8]>,
    /// What follows the space, still escaped.
    pub name: &'a [u8],
    pub is_own_record: bool,
}

impl KeyParts<'_> {
    pub fn parse_space(&self) -> Option<SpaceId> {
        str::from_utf8(self.space?).ok()?.parse().ok()
    }
}

pub fn split_key(stored: &[u8]) -> KeyParts<'_> {
    let is_own_record = is_own_record(stored);
    let space_index = 3 + usize::from(is_own_record);
    let segments = stored.splitn(space_index + 2, |&byte| byte == b':');
    let mut segments = segments.skip(space_index);
    let (space, name) = segments.next().zip(segments.next()).unzip();
    KeyParts {
        tenant: tenant_of(stored),
        space: space.map(|segment| split_hash_tag(segment).1),
        name: name.unwrap_or_default(),
        is_own_record,
    }
}

/// Splits what follows a tenant's prefix into the colocated layout's hash tag, which may be empty, and the rest.
fn split_hash_tag(segment: &[u8]) -> (&[u8], &[u8]) {
    let tag_len = segment.strip_prefix(b"{").and_then(|rest| {
        let digit_count = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (digit_count > 0 && rest.get(digit_count) == Some(&b'}')).then_some(digit_count + 2)
    });
    segment.split_at(tag_len.unwrap_or(0))
}

/// The tenant segment of a stored key, or nothing if the key belongs to no tenant.
pub fn tenant_of(stored: &[u8]) -> &[u8] {
    let mut segments = stored.split(|&byte| byte == b':').skip(1);
    match (segments.next(), segments.next()) {
        (Some(b"t"), Some(tenant)) => tenant,
        _ => &[],
    }
}

/// The generation of the space that a stored key belongs to, or the tenant's if it is in no space.
pub fn space_generation_of(stored: &[u8]) -> Bytes {
    let segments = Vec::from_iter(stored.splitn(6, |&byte| byte == b':'));
    let (tenant, rest) = segments.split_at(segments.len().min(3));
    let own = OWN.as_bytes();
    let (hash_tag, first) = split_hash_tag(rest.first().copied().unwrap_or_default());
    let tagged_own = &[hash_tag, own].concat();
    let suffix: &[&[u8]] = match *rest {
        [_, space, _] if first == own => &[tagged_own, space, b"gen"],
        [_, _, ..] if first != own => &[tagged_own, first, b"gen"],
        _ => &[own, b"gen"],
    };
    [tenant, suffix].concat().join(&b':').into()
}

/// The generation of the tenant that a stored key belongs to.
pub fn tenant_generation_of(stored: &[u8]) -> Bytes {
    let tenant = stored.split(|&byte| byte == b':').take(3);
    Vec::from_iter(tenant.chain([OWN.as_bytes(), b"gen"]))
        .join(&b':')
        .into()
}

/// Whether the key is a generation or another record of the service, rather than an entry.
pub fn is_own_record(stored: &[u8]) -> bool {
    let segment = stored.split(|&byte| byte == b':').nth(3);
    segment.is_some_and(|segment| split_hash_tag(segment).1 == OWN.as_bytes())
}

/// Whether the key has one of the forms of the service's records. A worker can write others beside them.
pub fn is_known_record(stored: &[u8]) -> bool {
    if !is_own_record(stored) {
        return false;
    }
    let is_hex = |text: &str| u128::from_str_radix(text, 16).is_ok();
    let is_space = |text: &str| text.parse::<SpaceId>().is_ok();
    let segments = str::from_utf8(stored).unwrap_or_default().splitn(7, ':');
    match Vec::from_iter(segments.skip(4))[..] {
        [name] => name == "gen" || name.strip_prefix("probe-").is_some_and(is_hex),
        [space, "gen" | "adopted"] | [space, "tag", _] => is_space(space),
        [space, "lock-pin" | "structure-pin", name] => is_space(space) && name.starts_with('{'),
        [space, "request", id] => {
            let digest = get_request_digest(id.as_bytes());
            is_space(space) && digest.len() == 32 && str::from_utf8(digest).is_ok_and(is_hex)
        }
        _ => false,
    }
}

/// Whether the key is a tenant's or a space's generation.
pub fn is_parent_generation(stored: &[u8]) -> bool {
    stored.ends_with(b":gen")
        && is_own_record(stored)
        && stored.split(|&byte| byte == b':').count() <= 6
}

/// Whether the key is a tenant's generation.
pub fn is_tenant_generation(stored: &[u8]) -> bool {
    is_parent_generation(stored) && stored.split(|&byte| byte == b':').count() == 5
}

/// Whether the key is the record of a write that has a request id.
pub fn is_request_record(stored: &[u8]) -> bool {
    classify_key(stored) == KeyClass::RequestRecord
}

/// What a key under a tenant's prefix holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyClass {
    Entry,
    SpaceGeneration,
    TagGeneration,
    Pin(PinKind),
    RequestRecord,
    AdoptionLog,
    /// The tenant's generation, or a key that the service does not write.
    Other,
}

pub fn classify_key(stored: &[u8]) -> KeyClass {
    if !is_own_record(stored) {
        return KeyClass::Entry;
    }
    match stored.split(|&byte| byte == b':').nth(5) {
        Some(b"gen") => KeyClass::SpaceGeneration,
        Some(b"tag") => KeyClass::TagGeneration,
        Some(b"lock-pin") => KeyClass::Pin(PinKind::Lock),
        Some(b"structure-pin") => KeyClass::Pin(PinKind::Structure),
        Some(b"request") => KeyClass::RequestRecord,
        Some(b"adopted") => KeyClass::AdoptionLog,
        _ => KeyClass::Other,
    }
}

/// A *pin* is a key whose existence says that an entry of this kind may depend on a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinKind {
    Lock,
    /// A counter or a set.
    Structure,
}

/// The pin of a space's or a tag's `generation`. It is in the same slot, so one script can access both.
pub fn build_pin_key(generation: &[u8], kind: PinKind) -> Bytes {
    let (own_prefix, name) = split_own_prefix(generation);
    let kind = match kind {
        PinKind::Lock => "lock",
        PinKind::Structure => "structure",
    };
    let infix = format!("{kind}-pin:{{{}}}", find_hash_tag(hash_slot(generation)));
    [own_prefix, infix.as_bytes(), name].concat().into()
}

/// The inverse of [`build_pin_key`].
pub fn build_pinned_generation_key(pin: &[u8]) -> Bytes {
    let (own_prefix, name) = split_own_prefix(pin);
    [own_prefix, strip_hash_tag(name)].concat().into()
}

/// What follows the bracketed slot number in a request record's key. It is the same in both layouts.
pub fn get_request_digest(stored: &[u8]) -> &[u8] {
    let brackets = [KeyLayout::Spread, KeyLayout::Colocated].map(KeyLayout::get_request_brackets);
    let is_closing_bracket = |byte: &u8| brackets.iter().any(|[_, close]| close == byte);
    stored.rsplit(is_closing_bracket).next().unwrap_or(stored)
}

/// Returns what follows the hash tag in the `name` of an own record, if it has one. For a pin, that is the name of
/// its generation.
pub fn strip_hash_tag(name: &[u8]) -> &[u8] {
    name.rsplit(|&byte| byte == b'}').next().unwrap_or(name)
}

/// The lock pins that the lock with the stored key `lock` and these `tags` depends on.
pub fn list_lock_pins(lock: &[u8], tags: &[String]) -> Vec<Bytes> {
    let space_generation = space_generation_of(lock);
    let (own_prefix, _) = split_own_prefix(&space_generation);
    let tag_generations = tags.iter().map(|tag| build_tag_key(own_prefix, tag));
    let generations = tag_generations.chain([space_generation.clone()]);
    Vec::from_iter(generations.map(|generation| build_pin_key(&generation, PinKind::Lock)))
}

/// Splits the key of a space's own record after the space's segment.
fn split_own_prefix(stored: &[u8]) -> (&[u8], &[u8]) {
    stored.split_at(stored.len() - split_key(stored).name.len())
}

#[inline]
fn build_tag_key(own_prefix: &[u8], tag: &str) -> Bytes {
    let mut stored = Vec::with_capacity(own_prefix.len() + "tag:".len() + tag.len());
    stored.extend_from_slice(own_prefix);
    stored.extend_from_slice(b"tag:");
    escape(tag.as_bytes(), &mut stored);
    stored.into()
}

/// Braces would let a caller form a hash tag, and pile a tenant onto one cluster node.
fn escape(text: &[u8], stored: &mut Vec<u8>) {
    let special = |byte: u8| (byte == b'%') | (byte == b'{') | (byte == b'}');
    // Without an early exit this is vectorised, and nearly every key passes.
    if !text.iter().fold(false, |any, &byte| any | special(byte)) {
        return stored.extend_from_slice(text);
    }
    for &byte in text {
        if special(byte) {
            stored.extend_from_slice(percent_encoding::percent_encode_byte(byte).as_bytes());
        } else {
            stored.push(byte);
        }
    }
}

fn unescape(stored: &[u8]) -> Option<Cow<'_, str>> {
    percent_decode(stored).decode_utf8().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tenant() -> TenantKeys {
        Namespace::default().tenant(&"42".parse().unwrap())
    }

    #[test]
    fn an_entry_has_the_documented_key() {
        let shop = tenant().space(&"shop".parse().unwrap());
        assert_eq!(shop.entry("product:7"), "tc:t:42:shop:product:7");
        assert_eq!(shop.entry("{a}%é"), "tc:t:42:shop:%7Ba%7D%25é");
    }

    #[test]
    fn any_key_parses_back() {
        let space = tenant().space(&SpaceId::default());
        for key in ["%7B", "{", "a:b", "\0\n\u{1e}", "~:gen", "日本"] {
            let stored = space.entry(key);
            let parsed = tenant().parse_entry(&stored);
            assert_eq!(parsed, Some((SpaceId::default(), key.into())));
            assert_eq!(tenant_of(&stored), b"42");
            assert_eq!(space_generation_of(&stored), space.generation());
            assert_eq!(space_generation_of(&space.tag(key)), space.generation());
            assert!(!is_own_record(&stored));
        }
    }

    #[test]
    fn no_key_or_tag_passes_for_a_parent_generation() {
        let space = tenant().space(&SpaceId::default());
        assert!(
            is_parent_generation(tenant().generation()) && is_parent_generation(space.generation())
        );
        assert!(
            !is_parent_generation(&space.entry("gen")) && !is_parent_generation(&space.tag("gen"))
        );
    }

    #[test]
    fn only_the_documented_records_are_known() {
        let (tenant, space) = (tenant(), tenant().space(&SpaceId::default()));
        let others = [
            space.tag("a:{b}"),
            space.request(b"k", b"7"),
            build_pin_key(space.generation(), PinKind::Lock),
            build_pin_key(&space.tag("t"), PinKind::Structure),
            tenant.probe(7),
        ];
        for known in others
            .iter()
            .chain([tenant.generation(), space.generation()])
        {
            assert!(is_known_record(known), "{known:?}");
        }
        for rest in ["", ":mine", ":_:mine", ":_:gen:x", ":_:request:1", ":*:gen"] {
            assert!(!is_known_record(format!("tc:t:42:~{rest}").as_bytes()));
        }
        let long_digest = [&space.request(b"k", b"7")[..], b"0"].concat();
        assert!(!is_known_record(&long_digest));
    }

    #[test]
    fn no_key_or_tag_changes_the_class_of_its_stored_key() {
        let space = tenant().space(&"tag".parse().unwrap());
        assert_eq!(classify_key(tenant().generation()), KeyClass::Other);
        assert_eq!(classify_key(space.generation()), KeyClass::SpaceGeneration);
        for name in ["gen", "x:gen", "x:request:1", "lock-pin:{1}"] {
            assert_eq!(classify_key(&space.entry(name)), KeyClass::Entry);
            let tag = space.tag(name);
            assert_eq!(classify_key(&tag), KeyClass::TagGeneration);
            assert_eq!(
                list_lock_pins(&space.entry(name), &[name.to_owned()]),
                [&tag, space.generation()].map(|it| build_pin_key(it, PinKind::Lock))
            );
            for kind in [PinKind::Lock, PinKind::Structure] {
                let pin = build_pin_key(&tag, kind);
                assert_eq!(classify_key(&pin), KeyClass::Pin(kind));
                assert_eq!(hash_slot(&pin), hash_slot(&tag));
                assert_eq!(build_pinned_generation_key(&pin), tag);
                assert!(pin.starts_with(space.own_prefix().as_bytes()));
            }
        }
    }

    #[test]
    fn colocated_keys_share_one_slot_and_parse_like_spread_ones() {
        use KeyLayout::{Colocated, Spread};
        let (tenant, id) = (tenant(), "shop".parse().unwrap());
        let [spread, colocated] = [Spread, Colocated].map(|it| tenant.build_space_keys(&id, it));
        let list_keys = |space: &SpaceKeys, name: &str| {
            let entry = space.entry(name);
            let request = space.request(&entry, b"7");
            [
                entry,
                request,
                space.tag(name),
                space.generation().clone(),
                space.adoption_log(),
            ]
        };
        for name in ["k", "{1}", "~:gen", "a:}b{"] {
            for (plain, tagged) in list_keys(&spread, name)
                .iter()
                .zip(&list_keys(&colocated, name))
            {
                assert_eq!(hash_slot(tagged), hash_slot(tenant.generation()));
                assert_eq!(
                    [plain, tagged].map(|it| tenant.detect_layout(it)),
                    [Spread, Colocated]
                );
                assert_eq!(tenant.convert_key(plain, Spread, Colocated), tagged);
                assert_eq!(tenant.convert_key(tagged, Colocated, Spread), plain);
                assert_eq!(tenant.parse_entry(tagged), tenant.parse_entry(plain));
                assert_eq!(classify_key(tagged), classify_key(plain));
                assert_eq!(is_known_record(tagged), is_known_record(plain));
                if is_request_record(plain) {
                    let digest = &plain[plain.len() - 32..];
                    assert_eq!(get_request_digest(plain), digest);
                    assert_eq!(get_request_digest(tagged), digest);
                }
                assert_eq!(is_parent_generation(tagged), is_parent_generation(plain));
                assert_eq!(split_key(tagged).parse_space(), Some(id.clone()));
                assert_eq!(space_generation_of(tagged), colocated.generation());
                assert_eq!(tenant_generation_of(tagged), tenant.generation());
            }
        }
        let pin = build_pin_key(&colocated.tag("t"), PinKind::Lock);
        assert_eq!(hash_slot(&pin), hash_slot(tenant.generation()));
        assert_eq!(build_pinned_generation_key(&pin), colocated.tag("t"));
        assert_eq!(colocated.adoption_marker(), spread.adoption_marker());
        assert_eq!(
            tenant.convert_key(tenant.generation(), Spread, Colocated),
            tenant.generation()
        );
    }

    #[test]
    fn own_records_are_not_entries() {
        let space = tenant().space(&"gen".parse().unwrap());
        for own in [tenant().generation(), space.generation(), &space.tag("t")] {
            assert!(own.starts_with(tenant().prefix().as_bytes()));
            assert!(is_own_record(own));
            assert_eq!(
                space_generation_of(own) == space.generation(),
                own != tenant().generation()
            );
            assert_eq!(tenant().parse_entry(own), None);
        }
    }
}
