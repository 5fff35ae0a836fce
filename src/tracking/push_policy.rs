//! Decides whether a drop carries the key's new value.
//!
//! A pushed value saves a read if the client uses it before the key's next write. Otherwise it costs that write a
//! drop and a wait. The replica sees none of a near cache's hits, so it learns from the drops that had no value.

use std::sync::atomic::{AtomicI8, Ordering::Relaxed};

/// In bytes. Above this, a value that is never read costs more than the read that another saves.
const MAX_PUSHED_VALUE_BYTES: usize = 4 << 10;
/// One drop in this many has no value. That keeps the score current, and ends the pushes of a key that is not read.
const PLAIN_DROP_INTERVAL: u32 = 16;
/// A change of workload changes the decision after at most this many drops.
const MAX_SCORE: i8 = 16;

#[derive(Default)]
pub struct PushPolicy {
    /// The recent dropped keys that were read again, less those that were written again first.
    score: AtomicI8,
}

impl PushPolicy {
    pub fn record_read_after_drop(&self) {
        self.add_to_score(1);
    }

    pub fn record_write_after_drop(&self) {
        self.add_to_score(-1);
    }

    pub fn should_push(&self, value_bytes: usize) -> bool {
        value_bytes <= MAX_PUSHED_VALUE_BYTES
            && self.score.load(Relaxed) > 0
            && !rand::random_ratio(1, PLAIN_DROP_INTERVAL)
    }

    fn add_to_score(&self, amount: i8) {
        let add = |score: i8| (score + amount).clamp(-MAX_SCORE, MAX_SCORE);
        self.score.update(Relaxed, Relaxed, add);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_pushed_only_while_most_dropped_keys_are_read_again() {
        let policy = PushPolicy::default();
        let is_pushing = || (0..100).any(|_| policy.should_push(1));
        assert!(!is_pushing());
        (0..1_000).for_each(|_| policy.record_read_after_drop());
        policy.record_write_after_drop();
        assert!(is_pushing());
        (0..MAX_SCORE).for_each(|_| policy.record_write_after_drop());
        assert!(!is_pushing());
    }
}
