//! Which keys one near cache may hold, and what each invalidation drops, without locks or I/O.

use std::{mem::take, sync::Arc};

use hashbrown::{HashMap, HashSet};

use crate::{
    l1::EpochPair,
    model::keys::{SpaceKeys, TenantKeys},
};

/// A tag with more keys drops the whole handle instead, so that its invalidation takes bounded time.
const MAX_DROPS_PER_TAG: usize = 1_024;
/// The estimated memory of one map entry, without its key's bytes.
const KEY_OVERHEAD_BYTES: usize = 64;
/// The estimated memory of one entry in the tenant's index.
const INDEX_ENTRY_BYTES: usize = 32;
/// Sequence numbers of drops start at 1, so a wait for this one returns at once.
const NO_DROP: u64 = 0;
/// Replaces the sequence number of a drop that no writer needs to wait for any more.
const COMPLETED_DROP: u64 = u64::MAX;

/// What an invalidation covers in one space. Keys and tags are in their stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropScope<'a> {
    Key(&'a [u8]),
    Tag(&'a [u8]),
    All,
}

impl<'a> DropScope<'a> {
    /// Returns what an invalidation of the stored `key` covers in `space`, if anything.
    pub fn classify_key(key: &'a [u8], tenant: &TenantKeys, space: &SpaceKeys) -> Option<Self> {
        if key.starts_with(space.prefix().as_bytes()) {
            Some(Self::Key(key))
        } else if key == space.generation() || key == tenant.generation() {
            Some(Self::All)
        } else if key.starts_with(space.own_prefix().as_bytes()) {
            Some(Self::Tag(key))
        } else {
            None
        }
    }
}

#[derive(Default)]
pub struct TrackedKeys {
    /// Of every tracked entry.
    epochs: EpochPair,
    /// By key: [`NO_DROP`] while the near cache may hold it, then the sequence number of its drop, since a
    /// second write must wait for the same drop, and then [`COMPLETED_DROP`]. Only then is it not indexed.
    drop_sequences: HashMap<Arc<[u8]>, u64>,
    /// Each tag here is indexed. A dropped tag stays, with no keys, until its drops are complete.
    keys_by_tag: HashMap<Vec<u8>, HashSet<Arc<[u8]>>>,
    memory_bytes: usize,
    last_drop_sequence: u64,
    /// Of the last drop of every key, which may cover a key that is no longer in `drop_sequences`.
    last_flush_sequence: u64,
}

impl TrackedKeys {
    pub fn get_memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.drop_sequences.is_empty()
    }

    pub fn contains_key(&self, key: &[u8]) -> bool {
        self.drop_sequences.contains_key(key)
    }

    /// Whether `key` was dropped, and has been neither admitted nor invalidated again since.
    pub fn is_newly_dropped(&self, key: &[u8]) -> bool {
        (self.drop_sequences.get(key)).is_some_and(|&it| it != NO_DROP && it != COMPLETED_DROP)
    }

    /// Whether the near cache holds a key in `scope`. The drops after `applied_sequence` have not reached it.
    pub fn is_held(&self, scope: DropScope<'_>, applied_sequence: u64) -> bool {
        let is_held = |&sequence: &u64| {
            sequence == NO_DROP || sequence > applied_sequence && sequence != COMPLETED_DROP
        };
        let is_key_held = |key: &[u8]| self.drop_sequences.get(key).is_some_and(is_held);
        match scope {
            DropScope::Key(key) => is_key_held(key),
            DropScope::Tag(tag) => (self.keys_by_tag.get(tag))
                .is_some_and(|keys| keys.iter().any(|key| is_key_held(key))),
            DropScope::All => self.drop_sequences.values().any(is_held),
        }
    }

    /// Whether any key was tracked under other `epochs`. All must be dropped before another is inserted.
    pub fn is_outdated(&self, epochs: EpochPair) -> bool {
        self.epochs != epochs && !self.is_empty()
    }

    /// The most by which [`Self::insert_key`] can grow the memory.
    pub fn estimate_insert_bytes<'a>(key: &[u8], tags: impl Iterator<Item = &'a [u8]>) -> usize {
        let tag_bytes = tags.map(|tag| tag.len() + 3 * KEY_OVERHEAD_BYTES + INDEX_ENTRY_BYTES);
        key.len() + KEY_OVERHEAD_BYTES + INDEX_ENTRY_BYTES + tag_bytes.sum::<usize>()
    }

    /// Records that the near cache may hold `key`, and returns by how many bytes the memory grew. Calls
    /// `index_key` for the key and for each tag, unless it is indexed already.
    pub fn insert_key<'a>(
        &mut self,
        key: &[u8],
        tags: impl Iterator<Item = &'a [u8]>,
        epochs: EpochPair,
        mut index_key: impl FnMut(&[u8]),
    ) -> usize {
        self.epochs = epochs;
        let mut added_bytes = 0;
        let key = match self.drop_sequences.get_key_value_mut(key) {
            Some((key, sequence)) => {
                if *sequence == COMPLETED_DROP {
                    index_key(key);
                }
                *sequence = NO_DROP;
                key.clone()
            }
            None => {
                index_key(key);
                let key = Arc::<[u8]>::from(key);
                self.drop_sequences.insert(key.clone(), NO_DROP);
                added_bytes += key.len() + KEY_OVERHEAD_BYTES + INDEX_ENTRY_BYTES;
                key
            }
        };
        for tag in tags {
            let keys = self.keys_by_tag.entry_ref(tag).or_insert_with(|| {
                index_key(tag);
                added_bytes += tag.len() + 2 * KEY_OVERHEAD_BYTES + INDEX_ENTRY_BYTES;
                HashSet::new()
            });
            added_bytes += usize::from(keys.insert(key.clone())) * KEY_OVERHEAD_BYTES / 2;
        }
        self.memory_bytes += added_bytes;
        added_bytes
    }

    /// Queues the drops for `scope`, and returns the sequence number that the writer must wait for. That
    /// may be an earlier invalidation's, whose drop the client may not have applied yet.
    ///
    /// `enqueue_drop` queues a drop of a key, or of every key for `None`, and returns its sequence number.
    /// After a flush, also returns the flushed keys, which stay indexed until that wait is over.
    pub fn invalidate(
        &mut self,
        scope: DropScope<'_>,
        enqueue_drop: &impl Fn(Option<&[u8]>) -> u64,
    ) -> (u64, Option<Self>) {
        match scope {
            DropScope::Key(key) => (
                self.drop_key(key, enqueue_drop)
                    .max(self.last_flush_sequence),
                None,
            ),
            DropScope::Tag(tag) => self.drop_tag(tag, enqueue_drop),
            DropScope::All => self.drop_all(enqueue_drop),
        }
    }

    /// Records that the wait for the last invalidation of `scope` is over. Returns whether its key or tag
    /// must be removed from the index.
    pub fn complete_drop(&mut self, scope: DropScope<'_>) -> bool {
        match scope {
            DropScope::Key(key) => match self.drop_sequences.get_mut(key) {
                None | Some(&mut (NO_DROP | COMPLETED_DROP)) => false,
                Some(sequence) => {
                    *sequence = COMPLETED_DROP;
                    true
                }
            },
            DropScope::Tag(tag) => {
                self.keys_by_tag.get(tag).is_some_and(HashSet::is_empty)
                    && self.keys_by_tag.remove(tag).is_some()
            }
            DropScope::All => false,
        }
    }

    /// Returns the keys and tags that are still indexed.
    pub fn into_indexed_keys(self) -> impl Iterator<Item = Arc<[u8]>> {
        let keys = self.drop_sequences.into_iter();
        keys.filter_map(|(key, sequence)| (sequence != COMPLETED_DROP).then_some(key))
            .chain(self.keys_by_tag.into_keys().map(Arc::from))
    }

    fn drop_key(&mut self, key: &[u8], enqueue_drop: &impl Fn(Option<&[u8]>) -> u64) -> u64 {
        match self.drop_sequences.get_mut(key) {
            None | Some(&mut COMPLETED_DROP) => NO_DROP,
            Some(sequence) => {
                if *sequence == NO_DROP {
                    *sequence = enqueue_drop(Some(key));
                    self.last_drop_sequence = *sequence;
                }
                *sequence
            }
        }
    }

    fn drop_tag(
        &mut self,
        tag: &[u8],
        enqueue_drop: &impl Fn(Option<&[u8]>) -> u64,
    ) -> (u64, Option<Self>) {
        let keys = match self.keys_by_tag.get_mut(tag) {
            Some(keys) if keys.len() > MAX_DROPS_PER_TAG => return self.drop_all(enqueue_drop),
            keys => keys.map(take).unwrap_or_default(),
        };
        for key in keys {
            self.drop_key(&key, enqueue_drop);
        }
        (self.last_drop_sequence, None)
    }

    fn drop_all(&mut self, enqueue_drop: &impl Fn(Option<&[u8]>) -> u64) -> (u64, Option<Self>) {
        if self.is_empty() {
            return (self.last_drop_sequence, None);
        }
        let flushed_keys = take(self);
        self.last_flush_sequence = enqueue_drop(None);
        self.last_drop_sequence = self.last_flush_sequence;
        (self.last_flush_sequence, Some(flushed_keys))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::{DropScope::*, *};
    use crate::model::{SpaceId, keys::Namespace};

    /// The dropped keys in order, with `*` for every key.
    type Drops = RefCell<Vec<String>>;

    fn create_drop_recorder(drops: &Drops) -> impl Fn(Option<&[u8]>) -> u64 {
        |key: Option<&[u8]>| {
            let mut drops = drops.borrow_mut();
            drops.push(String::from_utf8_lossy(key.unwrap_or(b"*")).into());
            drops.len() as u64
        }
    }

    /// Returns the keys and tags that were added to the index.
    fn insert_key(keys: &mut TrackedKeys, key: &str, tags: &[&str]) -> Vec<String> {
        let tags = tags.iter().map(|tag| tag.as_bytes());
        let mut indexed_keys = Vec::new();
        let index_key = |key: &[u8]| indexed_keys.push(String::from_utf8_lossy(key).into());
        keys.insert_key(key.as_bytes(), tags, EpochPair::default(), index_key);
        indexed_keys
    }

    #[test]
    fn isolation_an_invalidation_covers_only_its_own_space() {
        let tenant = Namespace::default().tenant(&"acme".parse().unwrap());
        let space = tenant.space(&SpaceId::default());
        let other_space = tenant.space(&"other".parse().unwrap());
        let (entry, tag) = (space.entry("k"), space.tag("t"));
        for (key, expected) in [
            (&entry, Some(Key(&entry))),
            (&tag, Some(Tag(&tag))),
            (space.generation(), Some(All)),
            (tenant.generation(), Some(All)),
            (&other_space.entry("k"), None),
            (&other_space.tag("t"), None),
            (other_space.generation(), None),
        ] {
            assert_eq!(DropScope::classify_key(key, &tenant, &space), expected);
        }
    }

    #[test]
    fn freshness_a_second_write_waits_for_the_first_writes_drop() {
        let (mut keys, drops) = (TrackedKeys::default(), Drops::default());
        insert_key(&mut keys, "k", &[]);
        assert_eq!(
            keys.invalidate(Key(b"untracked"), &create_drop_recorder(&drops))
                .0,
            NO_DROP
        );
        assert_eq!(
            keys.invalidate(Key(b"k"), &create_drop_recorder(&drops)).0,
            1
        );
        assert_eq!(
            keys.invalidate(Key(b"k"), &create_drop_recorder(&drops)).0,
            1
        );
        insert_key(&mut keys, "k", &[]);
        assert_eq!(
            keys.invalidate(Key(b"k"), &create_drop_recorder(&drops)).0,
            2
        );
        assert_eq!(drops.take(), ["k", "k"]);
    }

    #[test]
    fn freshness_every_invalidation_waits_for_an_earlier_flush() {
        let (mut keys, drops) = (TrackedKeys::default(), Drops::default());
        insert_key(&mut keys, "k", &["t"]);
        for scope in [All, Key(b"k"), Tag(b"t"), All] {
            assert_eq!(keys.invalidate(scope, &create_drop_recorder(&drops)).0, 1);
        }
        assert_eq!(drops.take(), ["*"]);
    }

    #[test]
    fn a_key_or_tag_is_indexed_once_until_its_drop_is_complete() {
        for (scope, name) in [(Key(b"k"), "k"), (Tag(b"t"), "t")] {
            let (mut keys, drops) = (TrackedKeys::default(), Drops::default());
            assert_eq!(insert_key(&mut keys, "k", &["t"]), ["k", "t"]);
            keys.invalidate(scope, &create_drop_recorder(&drops));
            assert!(insert_key(&mut keys, "k", &["t"]).is_empty());
            assert!(!keys.complete_drop(scope), "{name} is held again");

            keys.invalidate(scope, &create_drop_recorder(&drops));
            assert!(keys.complete_drop(scope));
            assert!(!keys.complete_drop(scope));
            assert_eq!(insert_key(&mut keys, "k", &["t"]), [name]);
            assert_eq!(keys.invalidate(scope, &create_drop_recorder(&drops)).0, 3);
        }
    }

    #[test]
    fn a_flush_returns_exactly_what_is_still_indexed() {
        let (mut keys, drops) = (TrackedKeys::default(), Drops::default());
        insert_key(&mut keys, "completed", &[]);
        insert_key(&mut keys, "dropped", &["dropped tag"]);
        insert_key(&mut keys, "held", &["held tag"]);
        keys.invalidate(Key(b"completed"), &create_drop_recorder(&drops));
        keys.complete_drop(Key(b"completed"));
        keys.invalidate(Tag(b"dropped tag"), &create_drop_recorder(&drops));

        let flushed_keys = keys
            .invalidate(All, &create_drop_recorder(&drops))
            .1
            .unwrap();
        let mut indexed_keys = Vec::from_iter(flushed_keys.into_indexed_keys());
        indexed_keys.sort();
        let expected = ["dropped", "dropped tag", "held", "held tag"];
        assert_eq!(indexed_keys, expected.map(|key| Arc::from(key.as_bytes())));
        assert!(
            keys.invalidate(All, &create_drop_recorder(&drops))
                .1
                .is_none()
        );
        assert_eq!(insert_key(&mut keys, "held", &[]), ["held"]);
    }

    #[test]
    fn a_tag_drops_only_its_own_keys() {
        let (mut keys, drops) = (TrackedKeys::default(), Drops::default());
        insert_key(&mut keys, "a", &["t"]);
        insert_key(&mut keys, "b", &["t", "u"]);
        insert_key(&mut keys, "c", &["u"]);
        assert_eq!(
            keys.invalidate(Tag(b"t"), &create_drop_recorder(&drops)).0,
            2
        );
        assert_eq!(
            keys.invalidate(Tag(b"t"), &create_drop_recorder(&drops)).0,
            2
        );
        drops.borrow_mut().sort();
        assert_eq!(drops.take(), ["a", "b"]);
    }

    #[test]
    fn a_tag_with_too_many_keys_drops_the_whole_handle() {
        for (key_count, expected_drop_count) in [
            (MAX_DROPS_PER_TAG, MAX_DROPS_PER_TAG),
            (MAX_DROPS_PER_TAG + 1, 1),
        ] {
            let (mut keys, drops) = (TrackedKeys::default(), Drops::default());
            for index in 0..key_count {
                insert_key(&mut keys, &index.to_string(), &["t"]);
            }
            keys.invalidate(Tag(b"t"), &create_drop_recorder(&drops));
            assert_eq!(drops.take().len(), expected_drop_count);
        }
    }

    #[test]
    fn a_flush_frees_the_memory_and_allows_other_epochs() {
        let mut keys = TrackedKeys::default();
        let other_epochs = EpochPair {
            coherence: 1,
            placement: 0,
        };
        let mut insert =
            || keys.insert_key(b"k", [&b"t"[..]].into_iter(), EpochPair::default(), |_| ());
        let added_bytes = insert();
        assert_eq!(insert(), 0);
        assert_eq!(keys.get_memory_bytes(), added_bytes);
        assert!(keys.is_outdated(other_epochs) && !keys.is_outdated(EpochPair::default()));

        keys.invalidate(All, &create_drop_recorder(&Drops::default()));
        assert_eq!(keys.get_memory_bytes(), 0);
        assert!(!keys.is_outdated(other_epochs));
    }
}
