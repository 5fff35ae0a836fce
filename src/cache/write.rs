//! The write path: every change that a cache could make stale goes through [`commit`] or [`commit_transaction`].
//!
//! These futures must run to completion once they are polled, even if the caller disconnects. Otherwise the
//! store could have a write that no cache was told of.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use super::{prepare::PreparedWrite, records::build_entry, space::Space, store};
use crate::{
    backend::{Change, Command, Replacement, Reply, list_writes},
    coherence::{Consistency, PendingAck, PendingInvalidation, RetryAction, WriteOrder},
    l1::{Entry, EpochPair, FillGuard},
    model::{BootInstant, Error, Result, add_to_counter, record},
    runtime::coop::YIELD_AFTER_BYTES,
    telemetry::traces::StageSpan,
    tracking::Origin,
};

pub struct Committed {
    pub reply: Reply,
    /// The version of the prepared write, if that was stored.
    pub version: u64,
    /// The stored value's entry, if L1 took it.
    pub entry: Option<Arc<Entry>>,
}

impl Committed {
    /// The result of a command whose condition did not hold.
    pub const MISMATCH: Self = Self {
        reply: Reply::Mismatch,
        version: 0,
        entry: None,
    };

    pub fn is_applied(&self) -> bool {
        self.reply != Reply::Mismatch
    }
}

/// What the key history learns from a command that is applied.
enum HistoryUpdate {
    Deadline(BootInstant),
    Removal,
}

impl HistoryUpdate {
    fn new(space: &Space, command: &Command, prepared: Option<&PreparedWrite>) -> Option<Self> {
        match (prepared, command) {
            (Some(prepared), _) => Some(Self::Deadline(prepared.compute_expiry(space))),
            (
                _,
                Command::Update {
                    change: Change::Deadline { deadline, .. },
                    ..
                },
            ) => Some(Self::Deadline(space.clock().to_instant(*deadline))),
            // SetTtl of an encrypted value.
            (
                _,
                Command::Swap {
                    with: Replacement::Record { record, .. },
                    ..
                },
            ) if record::is_encrypted(record) => {
                let (_, validity) = record::peek_validity(record)?;
                Some(Self::Deadline(space.clock().to_instant(validity.deadline)))
            }
            (
                _,
                Command::Delete
                | Command::GetAndDelete
                | Command::Swap {
                    with: Replacement::Delete,
                    ..
                },
            ) => Some(Self::Removal),
            _ => None,
        }
    }
}

/// Runs `command`, and returns once no cache in the fleet serves what it replaced.
///
/// `prepared` is the value that it stores, if L1 may cache that, and is left empty once it is stored. It is
/// borrowed because a future holds two copies of each argument. `origin` is the writer's own near cache.
pub async fn commit(
    space: &Space,
    key: &Bytes,
    command: Command,
    prepared: Option<&mut PreparedWrite>,
    origin: Origin<'_>,
) -> Result<Committed> {
    space.placement.check_not_ended()?;
    // 1. Take the guard that keeps this value out of L1 if another write of the key overlaps.
    let update = LocalUpdate::new(space, key, &command, prepared.as_deref());

    // 2. Change the store. If that fails, enqueue a retry where one is needed.
    let retry_action = RetryAction::for_command(&command);
    let applied = apply_command(space, key, command).await;
    let (reply, pending) =
        applied.map_err(|error| enqueue_retry(space, key, retry_action, error))?;
    if reply == Reply::Mismatch {
        return space
            .placement
            .check_not_ended()
            .map(|()| Committed::MISMATCH);
    }

    // 3. Replace the key in L1.
    let (version, entry) = update_l1(space, key, update, prepared, &reply, pending.order, origin);

    // 4. Drop the key from this replica's near caches, or replace it there.
    let near_cache_acks = space
        .caches
        .invalidate_after_l1(key, entry.as_ref(), origin);

    // 5. Publish the key, unless step 2 did or no peer caches the tenant. Wait for the peers and the near caches.
    wait_until_fresh(space, key, pending, near_cache_acks, origin).await?;
    Ok(Committed {
        reply,
        version,
        entry,
    })
}

/// The stages of [`commit`] for a [`Command::Transact`], which may have a request id, and each key that it writes.
///
/// `prepared` has an item for each of those keys: the value that is stored there, if any. Its values are taken
/// unless the reply is `Mismatch`, after which the caller can try again with them.
pub async fn commit_transaction(
    space: &Space,
    command: Command,
    prepared: &mut [Option<PreparedWrite>],
    origin: Origin<'_>,
) -> Result<Reply> {
    space.placement.check_not_ended()?;
    let steps = command
        .get_steps()
        .expect("the command is a transaction")
        .clone();
    let writes = Vec::from_iter(list_writes(&steps));
    let updates = Vec::from_iter(
        writes
            .iter()
            .zip(&*prepared)
            .map(|(&(key, write), prepared)| {
                LocalUpdate::new(space, key, write, prepared.as_ref())
            }),
    );

    let applied = async {
        space.coherence().wait_until_writable().await?;
        let source_updates =
            (writes.iter()).map(|&(key, write)| store::update_source(space, key, write));
        try_join_all(Vec::from_iter(source_updates)).await?;
        store::send_transaction(space, &steps, command).await
    };
    // Unlike a lone removal, a transaction's is never retried: that would apply a part of the transaction.
    let reply = applied.await.inspect_err(|error| {
        for &(key, _) in &writes {
            enqueue_retry(space, key, RetryAction::Publish, error.clone());
        }
    })?;
    if reply == Reply::Mismatch {
        return space.placement.check_not_ended().map(|()| reply);
    }

    // Every key leaves the local caches before the first wait.
    let mut waits = Vec::with_capacity(writes.len());
    for ((&(key, _), update), prepared) in writes.iter().zip(updates).zip(prepared) {
        update_l1(
            space,
            key,
            update,
            prepared.take().as_mut(),
            &reply,
            None,
            None,
        );
        let near_cache_acks = space.caches.invalidate_after_l1(key, None, origin);
        let pending = PendingInvalidation::default();
        waits.push(wait_until_fresh(
            space,
            key,
            pending,
            near_cache_acks,
            origin,
        ));
    }
    // Not `try_join_all`: a key whose wait fails must still be queued for a retry.
    join_all(waits).await.into_iter().collect::<Result<()>>()?;
    if writes.is_empty() {
        store::confirm_placement(space, &steps[0].key).await?;
    }
    Ok(reply)
}

/// What [`update_l1`] needs from before the command was sent.
struct LocalUpdate<'a> {
    guard: FillGuard<'a>,
    epochs: EpochPair,
    history_update: Option<HistoryUpdate>,
}

impl<'a> LocalUpdate<'a> {
    fn new(
        space: &'a Space,
        key: &[u8],
        command: &Command,
        prepared: Option<&PreparedWrite>,
    ) -> Self {
        Self {
            guard: space.caches.l1.create_fill_guard(key),
            epochs: space.epochs(),
            history_update: HistoryUpdate::new(space, command, prepared),
        }
    }
}

/// Replaces `key` in L1 and in the key history. Returns the version that was stored, and its entry if L1 took it.
#[inline]
fn update_l1(
    space: &Space,
    key: &Bytes,
    LocalUpdate {
        guard,
        epochs,
        history_update,
    }: LocalUpdate<'_>,
    prepared: Option<&mut PreparedWrite>,
    reply: &Reply,
    order: Option<WriteOrder>,
    origin: Origin<'_>,
) -> (u64, Option<Arc<Entry>>) {
    match history_update {
        _ if matches!(reply, Reply::Repeated(_)) => {}
        Some(HistoryUpdate::Deadline(deadline)) => {
            space
                .caches
                .key_history
                .record_deadline(key, deadline, epochs.coherence)
        }
        Some(HistoryUpdate::Removal) => space.caches.key_history.record_removal(key),
        None => {}
    }

    // A repeated request stored nothing, but its first call may not have published.
    let prepared = prepared.filter(|_| !matches!(reply, Reply::Repeated(_)));
    let version = prepared.as_ref().map_or(0, |it| it.record.header.version);
    let entry = prepared.and_then(|prepared| {
        let ((record, generations), prepared_at) = (prepared.take_record(), prepared.prepared_at);
        add_to_counter(&space.stats.bytes_written, record.value.len());
        space.record_value_size(key, record.value.len(), prepared_at);
        if space.placement.keyring.is_some() && record.value.len() >= YIELD_AFTER_BYTES {
            // L1 does not copy a value of this size, and this one may be a slice of a whole batch's buffer.
            return None;
        }
        let unread_write_count = match guard.should_admit_write() {
            Some(count) => count,
            // L1 sees none of a near cache's hits, and a near cache may keep only what L1 has.
            None if origin.is_some() => 0,
            None => return None,
        };
        let mut entry = build_entry(space, key.clone(), record, generations, epochs, prepared_at);
        entry.unread_write_count = unread_write_count;
        Some(Arc::new(entry))
    });
    let entry = guard.overwrite(key, entry, &space.tenant, order);
    // An entry that L1 refused is of no use to a near cache, and would keep its arena block allocated.
    (version, entry.filter(|entry| entry.is_current(epochs)))
}

/// Deletes an entry or a generation. If that fails it is retried, so its outcome is reported as unknown.
pub async fn delete(space: &Space, key: &Bytes, origin: Origin<'_>) -> Result<()> {
    commit(space, key, Command::Delete, None, origin)
        .await
        .map(drop)
}

/// Makes every cache drop a key, or all that depends on a generation, and leaves the store unchanged.
pub async fn invalidate_caches(space: &Space, key: &Bytes) -> Result<()> {
    let (pending, near_cache_acks) = (Default::default(), space.caches.invalidate(key));
    wait_until_fresh(space, key, pending, near_cache_acks, None).await
}

/// Returns the invalidation message too, if that shared the command's round trip.
async fn apply_command(
    space: &Space,
    key: &Bytes,
    command: Command,
) -> Result<(Reply, PendingInvalidation)> {
    let (placement, coherence) = (&space.placement, space.coherence());
    // A write must not reach the store unless it can be published.
    coherence.wait_until_writable().await?;
    let command = match command {
        // An earlier caller's removal is still queued, so this caller must not be told that it removed the entry.
        Command::GetAndDelete if coherence.has_pending_retry(key) => Command::Delete,
        command => command,
    };
    store::update_source(space, key, &command).await?;
    let reservation = store::admit_command(space, key, &command).await?;
    let span = placement.backend.start_span(&command);
    let result = match coherence
        .try_pipeline_write(key, &command, placement.consistency)
        .await
    {
        Ok(Some(pipelined)) => Ok(pipelined),
        Ok(None) => {
            let reply = placement.backend.store.run(key.clone(), command).await;
            reply.map(|reply| (reply, PendingInvalidation::default()))
        }
        Err(error) => Err(error),
    };
    span.end(result.as_ref().err());
    store::settle_command(
        space,
        key,
        reservation,
        result.as_ref().map(|(reply, _)| reply),
    );
    result
}

async fn wait_until_fresh(
    space: &Space,
    key: &Bytes,
    pending: PendingInvalidation,
    near_cache_acks: Option<PendingAck>,
    origin: Origin<'_>,
) -> Result<()> {
    let (coherence, consistency) = (space.coherence(), space.placement.consistency);
    let span = StageSpan::start_internal("coherence wait");
    let acknowledged = coherence.invalidate_peers(key, consistency, pending).await;
    if let (Ok(()), Some(acks), Consistency::Strong) = (&acknowledged, near_cache_acks, consistency)
    {
        acks.await;
    }
    span.end(acknowledged.as_ref().err());
    if let Some(origin) = origin {
        origin.drop_with_reply(key);
    }
    acknowledged.map_err(|error| enqueue_retry(space, key, RetryAction::Publish, error))?;
    // The echo of its message, or the coherence lease under which it skipped that, shows that this replica has
    // applied every routing update that is in force.
    space
        .placement
        .check_not_ended()
        .map_err(Error::into_unknown)
}

/// Returns the error to report. A failed removal is always retried, so it may yet be applied and its outcome
/// is unknown. Any other write is never repeated: if it may have been applied, only its key is published again.
fn enqueue_retry(space: &Space, key: &Bytes, action: RetryAction, error: Error) -> Error {
    let placement = &space.placement;
    if action != RetryAction::Publish {
        if let Some(source) = &placement.source {
            for source_key in placement.list_source_keys(key) {
                source.coherence.enqueue_retry(source_key, action);
            }
        }
        space.coherence().enqueue_retry(key.clone(), action);
        return error.into_unknown();
    }
    if error.is_unknown() {
        space.coherence().enqueue_retry(key.clone(), action);
    }
    error
}
