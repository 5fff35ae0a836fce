//! One stream's unsent drops, the last that its client has confirmed, and its near-cache lease.

use std::sync::{Arc, Weak, atomic::AtomicUsize};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::pace::{ConfirmationPace, LeaseDecision};
use crate::{l1::Entry, model::BootInstant};

pub struct QueuedDrop {
    pub handle_id: u32,
    /// Empty for every key of the handle.
    pub key: String,
    /// The key's new entry, to push if it is still current when the frame is built. It is weak so that a client
    /// that does not read keeps no value allocated.
    pub new_entry: Weak<Entry>,
}

#[derive(Default)]
pub struct InvalidationQueue {
    /// One lock covers the drops and the lease. So a writer that queues a drop either waits for the
    /// extended lease, or its drop is sent no later than that lease.
    state: Mutex<QueueState>,
    /// The last sequence number that the client has confirmed.
    confirmed_sequence: watch::Sender<u64>,
    /// Wakes the stream's task.
    pub drops_queued: Notify,
    /// The memory of the tracked keys of all the stream's handles.
    pub tracked_bytes: AtomicUsize,
}

#[derive(Default)]
struct QueueState {
    drops: Vec<QueuedDrop>,
    last_sequence: u64,
    sent_sequence: u64,
    lease_end: BootInstant,
    pace: ConfirmationPace,
}

impl QueueState {
    fn allocate_sequence(&mut self) -> u64 {
        self.last_sequence += 1;
        self.pace.on_drop(self.last_sequence, BootInstant::now);
        self.last_sequence
    }
}

impl InvalidationQueue {
    /// Queues a drop, and returns the sequence number with which the client will confirm it.
    pub fn enqueue(&self, drop: QueuedDrop) -> u64 {
        let mut state = self.state.lock();
        state.drops.push(drop);
        self.drops_queued.notify_one();
        state.allocate_sequence()
    }

    /// While the client is suspended, this also asks it to confirm a sequence number, to time that.
    pub fn decide_lease(&self, now: BootInstant) -> LeaseDecision {
        let mut state = self.state.lock();
        let decision = state.pace.decide_lease(now);
        if state.pace.needs_probe() {
            state.allocate_sequence();
        }
        decision
    }

    pub fn is_suspended(&self) -> bool {
        self.state.lock().pace.is_suspended()
    }

    /// Queues a drop that needs no confirmation, without waking the stream's task.
    pub fn enqueue_without_ack(&self, drop: QueuedDrop) {
        self.state.lock().drops.push(drop);
    }

    /// Returns the queued drops, and the sequence number to confirm them with, or zero if none needs that.
    pub fn take_drops(&self) -> (Vec<QueuedDrop>, u64) {
        let mut state = self.state.lock();
        let last_sequence = state.last_sequence;
        let needs_ack = std::mem::replace(&mut state.sent_sequence, last_sequence) != last_sequence;
        (
            std::mem::take(&mut state.drops),
            if needs_ack { last_sequence } else { 0 },
        )
    }

    /// A client cannot confirm a drop that has not been sent, so `sequence` is clamped.
    pub fn confirm_drops(&self, sequence: u64) {
        let mut state = self.state.lock();
        let (sequence, last_sequence) = (sequence.min(state.sent_sequence), state.last_sequence);
        state
            .pace
            .on_confirmation(sequence, last_sequence, BootInstant::now());
        drop(state);
        self.confirmed_sequence
            .send_modify(|confirmed| *confirmed = sequence.max(*confirmed));
    }

    pub fn get_lease_end(&self) -> BootInstant {
        self.state.lock().lease_end
    }

    /// Drops that are queued by now must be sent no later than the lease.
    pub fn extend_lease(&self, until: BootInstant) {
        let mut state = self.state.lock();
        state.lease_end = until.max(state.lease_end);
    }

    /// Ends the near-cache lease, and with it every wait for this client.
    pub fn release_lease(&self) {
        self.state.lock().lease_end = BootInstant::default();
        self.confirmed_sequence.send_replace(u64::MAX);
    }

    /// The last drop that the client has confirmed. One that has stopped renewing its lease serves nothing, which is
    /// the same as having applied every drop.
    pub fn get_applied_sequence(&self) -> u64 {
        /// A busy client may renew its lease this late.
        const RENEWAL_TIMEOUT_MS: u64 = 5_000;
        match BootInstant::now() < self.get_lease_end().plus_ms(RENEWAL_TIMEOUT_MS) {
            true => *self.confirmed_sequence.borrow(),
            false => u64::MAX,
        }
    }

    /// Returns a future that completes once the client has confirmed `sequence` or its near-cache lease
    /// has expired, or `None` if that is so already.
    pub fn wait_for_ack(
        self: &Arc<Self>,
        sequence: u64,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let until = self.get_lease_end();
        if *self.confirmed_sequence.borrow() >= sequence || until <= BootInstant::now() {
            return None;
        }
        let queue = self.clone();
        Some(async move {
            let mut confirmed_sequence = queue.confirmed_sequence.subscribe();
            tokio::select! {
                biased;
                _ = confirmed_sequence.wait_for(|&confirmed_sequence| confirmed_sequence >= sequence) => {}
                () = until.sleep_until() => {}
            }
        })
    }
}
