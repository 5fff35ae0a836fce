//! Counters live in the store alone, so an addition has no cached copy to invalidate. A value that is a decimal
//! integer can be added to as well, as in Redis, and that is a write like any other.

use bytes::Bytes;

use super::requests::{IdempotentWrite, ResultFormat};
use crate::{
    auth::Scope,
    backend::{Change, Command, KeyGuard, Replacement, Reply, overflow_error},
    cache::{
        attempts::limit_attempts,
        encryption::accept_record,
        generations::{CachedParents, MaxAge, compute_entry_digest},
        input::Lifetime,
        prepare::prepare_write,
        read,
        rewrite::build_rewrite_command,
        session::Session,
        space::Space,
        store, write,
    },
    l1::Entry,
    model::{
        BootInstant, Error, Reason, Result,
        record::{self, DEADLINE_RANGE, Header, Kind, Record, parse_decimal},
    },
    proto::*,
    runtime::arena,
};

/// What an Increment creates if its key has no live entry.
struct NewCounter {
    tags: Vec<String>,
    lifetime: Lifetime,
}

impl Session {
    pub async fn increment(&self, request: IncrementRequest) -> Result<IncrementResponse> {
        let (key, start) = self.begin_with_key(&[Scope::Read, Scope::Write], &request.key)?;
        let space = &self.space;
        let idempotent_write = match request.never_repeated && request.request_id.is_empty() {
            true => IdempotentWrite::without_id(space),
            false => IdempotentWrite::new(space, &key, "increment", &request.request_id)?,
        };
        let new_counter = NewCounter {
            tags: space.limits.check_tags(request.tags)?,
            lifetime: Lifetime::plain(space.limits.resolve_ttl(&space.settings, request.ttl)?),
        };
        let new_counter = (!request.if_exists).then_some(new_counter);
        space.coherence().wait_until_writable().await?;

        let sum = match idempotent_write.admit().await? {
            Some(record) => {
                // The first call may have died before publishing its change to a decimal value.
                write::invalidate_caches(space, &key).await?;
                idempotent_write.parse_sum(record).await?
            }
            None => match self
                .add_to_entry(&key, request.delta, new_counter, &idempotent_write, start)
                .await
            {
                Ok(Some(sum)) => Some(sum),
                Err(error) if error.reason != Reason::WrongKind => return Err(error),
                // The entry that an earlier call with this id added to may have been removed or replaced since.
                not_applied => match idempotent_write.read_record().await? {
                    Some(record) => idempotent_write.parse_sum(record).await?,
                    None => not_applied?,
                },
            },
        };
        Ok(IncrementResponse {
            value: sum.unwrap_or_default(),
            missing: sum.is_none(),
        })
    }

    pub async fn get_counter(&self, request: GetCounterRequest) -> Result<GetCounterResponse> {
        let (key, start) = self.begin_with_key(&[Scope::Read], &request.key)?;
        let found = read::read_uncached(&self.space, &key, start).await?;
        let Some(entry) = found.get_live_entry() else {
            return Ok(GetCounterResponse::default());
        };
        Ok(GetCounterResponse {
            found: true,
            value: read_number(entry)?,
            ttl: entry.get_ttl(BootInstant::now()),
        })
    }

    /// Returns the sum, or `None` if there is neither a live entry nor a `new_counter`.
    async fn add_to_entry(
        &self,
        key: &Bytes,
        delta: i64,
        new_counter: Option<NewCounter>,
        idempotent_write: &IdempotentWrite<'_>,
        start: BootInstant,
    ) -> Result<Option<i64>> {
        let (space, mut update_guard) = (&self.space, None);
        if let Some(command) = build_guarded_addition(space, key, delta) {
            match run_addition(space, key, command, idempotent_write).await? {
                Reply::Mismatch => space.caches.counter_stamps.remove_stamp(key),
                reply => return parse_reply(reply, delta, idempotent_write).await,
            }
        }
        for attempt in limit_attempts() {
            attempt?;
            // The result, if the store's reply does not have it.
            let mut sum = delta;
            let found = read::read_uncached(space, key, start).await?;
            let head = found.head.clone().unwrap_or_default();
            let command = match (found.get_live_entry(), &new_counter) {
                (None, None) => break,
                (None, Some(NewCounter { tags, lifetime })) => {
                    let value = Bytes::copy_from_slice(&delta.to_be_bytes());
                    let prepared = prepare_write(
                        space,
                        key,
                        Kind::Counter,
                        value.clone(),
                        tags.clone(),
                        *lifetime,
                        MaxAge::Since(start),
                    );
                    let prepared = prepared.await?;
                    record_stamp(space, key, &prepared.record.header);
                    let (record, ttl) = (prepared.encoded, lifetime.ttl);
                    let with = Replacement::Record { record, ttl };
                    idempotent_write
                        .wrap(Command::Swap { head, with }, ResultFormat::Binary, &value)
                        .await?
                }
                (Some(counter), _) if counter.header.kind == Kind::Counter => {
                    record_stamp(space, key, &counter.header);
                    let (head, guards) = (record::head(counter.header.stamp()), Vec::new());
                    let command = Command::Add {
                        head,
                        delta,
                        guards,
                    };
                    match run_addition(space, key, command, idempotent_write).await? {
                        Reply::Mismatch => continue,
                        reply => return parse_reply(reply, sum, idempotent_write).await,
                    }
                }
                (Some(value), _) if let Some(keyring) = &space.placement.keyring => {
                    let number = read_number(value)?;
                    if update_guard.is_none() {
                        update_guard = Some(keyring.lock_for_update(key).await);
                        continue;
                    }
                    let Some(new_sum) = number.checked_add(delta) else {
                        // An earlier call with this id may have made the addition that would overflow now.
                        let record = idempotent_write.read_record().await?;
                        return idempotent_write
                            .parse_sum(record.ok_or_else(overflow_error)?)
                            .await;
                    };
                    sum = new_sum;
                    let digits = Bytes::from(sum.to_string());
                    let record = Record {
                        header: renew_version(value),
                        value: digits.clone(),
                    };
                    match Box::pin(build_rewrite_command(space, key, head, record)).await? {
                        Some(command) => idempotent_write.wrap_encrypted(command, digits).await?,
                        None => continue,
                    }
                }
                (Some(value), _) => {
                    read_number(value)?;
                    let command = build_decimal_addition(value, head, delta);
                    idempotent_write
                        .wrap(command, ResultFormat::Decimal, &[])
                        .await?
                }
            };
            let committed = write::commit(space, key, command, None, None).await?;
            if committed.is_applied() {
                return parse_reply(committed.reply, sum, idempotent_write).await;
            }
        }
        // An L1 may have outlived the store's copy of a value, and would go on serving it.
        write::invalidate_caches(space, key)
            .await
            .map_err(Error::into_not_applied)?;
        Ok(None)
    }
}

/// Lets the next Increment of this counter use [`build_guarded_addition`].
fn record_stamp(space: &Space, key: &[u8], counter: &Header) {
    if counter.validity.tags.is_empty() {
        space.caches.counter_stamps.set_stamp(key, counter.stamp());
    }
}

/// Returns an addition that needs no read before it, if this replica knows the counter's stamp and generations. That
/// is one round trip and one command instead of two and four: 20 µs of server CPU instead of 23 in `headline`.
///
/// The store checks what [`read::read_uncached`] would, in the same atomic step. The head has the kind and the
/// digest, so it matches only a counter without tags that is valid under the cached tokens. The guards confirm those.
fn build_guarded_addition(space: &Space, key: &[u8], delta: i64) -> Option<Command> {
    let (stamp, placement) = (
        space.caches.counter_stamps.get_stamp(key)?,
        &space.placement,
    );
    // During a move, a write deletes the source's copy, which a read would have pulled first.
    if placement.source.is_some() || !placement.backend.store.has_one_slot() {
        return None;
    }
    let parents = CachedParents::from_l1(space, MaxAge::OneSecond);
    let generations = parents.get_cached_generations(space, &[])?;
    // A queued invalidation has not yet deleted its token from the store.
    if !(generations.iter()).all(|token| store::is_accessible(space, &token.key))
        || accept_record(space, Kind::Counter, false, &generations) != Ok(true)
    {
        return None;
    }
    let mut header = Header {
        kind: Kind::Counter,
        version: stamp,
        ..Header::default()
    };
    header.validity.digest = compute_entry_digest(space, Kind::Counter, &[], &generations);
    let mut head = arena::build_bytes(|buffer| header.write(buffer));
    head.truncate(DEADLINE_RANGE.start);
    let guards = Vec::from_iter(generations.iter().map(|token| KeyGuard {
        key: token.key.clone(),
        record: token.value.clone(),
    }));
    Some(Command::Add {
        head,
        delta,
        guards,
    })
}

fn build_decimal_addition(value: &Entry, header: Bytes, delta: i64) -> Command {
    let change = Change::AddDecimal {
        header: renew_version(value).encode(&[]),
        delta,
    };
    Command::Update { header, change }
}

/// Returns the header of `value` with a new version, for a write that changes only its contents.
fn renew_version(value: &Entry) -> Header {
    Header {
        version: rand::random(),
        ..value.header.clone()
    }
}

async fn run_addition(
    space: &Space,
    key: &Bytes,
    command: Command,
    idempotent_write: &IdempotentWrite<'_>,
) -> Result<Reply> {
    let command = idempotent_write
        .wrap(command, ResultFormat::Binary, &[])
        .await?;
    store::run(space, key, command).await
}

async fn parse_reply(
    reply: Reply,
    written_sum: i64,
    idempotent_write: &IdempotentWrite<'_>,
) -> Result<Option<i64>> {
    match reply {
        Reply::Repeated(record) => idempotent_write.parse_sum(record).await,
        Reply::Number(sum) => Ok(Some(sum)),
        // The call created the counter, or replaced an encrypted value.
        _ => Ok(Some(written_sum)),
    }
}

fn read_number(entry: &Entry) -> Result<i64> {
    let is_value = entry.header.kind == Kind::Value;
    if let Some(number) = parse_decimal(&entry.value).filter(|_| is_value) {
        return Ok(number);
    }
    entry.expect_kind(Kind::Counter)?;
    Ok(entry.value[..].try_into().map_or(0, i64::from_be_bytes))
}
