//! Reads an entry for an export. Unlike a Get, it does not renew a sliding window, fill L1 or pull the key
//! from a move's source.

use std::sync::Arc;

use bytes::Bytes;

use super::SkipReason;
use crate::{
    backend::{Command, MemberCommand, Reply},
    cache::{
        Space,
        encryption::{Rejection, open_record},
        generations::{CachedParents, MaxAge, validate_generations},
        migration::{self, MEMBERS_PER_COMMAND},
    },
    model::{
        BootInstant, Result,
        record::{self, Header, Kind, Record},
    },
    proto::{EntryKind, PortableEntry},
    routing::Backend,
};

/// A live entry in one of the tenant's backends. For a set, [`Self::read_part`] reads the members.
pub struct ExportedEntry {
    pub entry: PortableEntry,
    pub stamp: u64,
    /// In the layout of the backend that has the entry.
    stored_key: Bytes,
}

/// `backend` is the tenant's backend, or the source of its move.
pub async fn export_entry(
    space: &Space,
    backend: &Arc<Backend>,
    key: &Bytes,
) -> Result<Result<ExportedEntry, SkipReason>> {
    let Record { header, value } = match read_record_from(space, backend, key).await? {
        Ok(record) => record,
        Err(reason) => return Ok(Err(reason)),
    };
    let is_valid = is_record_live(space, backend, &header).await?;
    let deadline = backend.store.clock().to_instant(header.validity.deadline);
    let ttl_ms = (deadline - BootInstant::now()).as_millis() as u64;
    let kind = match header.kind {
        _ if !is_valid || ttl_ms == 0 => return Ok(Err(SkipReason::Dead)),
        Kind::Vacant => return Ok(Err(SkipReason::Dead)),
        Kind::Lock => return Ok(Err(SkipReason::Lock)),
        Kind::Value => EntryKind::Value,
        Kind::Counter => EntryKind::Counter,
        Kind::Set => EntryKind::Set,
    };
    let (stamp, windows) = (header.stamp(), header.windows);
    let (stored_key, mut sliding_left_ms) = (space.placement.locate_key(backend, key), 0);
    if windows.sliding > 0 {
        match backend
            .run(&stored_key, Command::GetTtl)
            .await?
            .into_number()
        {
            Some(time_left_ms) => sliding_left_ms = time_left_ms as u64,
            None => return Ok(Err(SkipReason::Dead)),
        }
    }
    let entry = PortableEntry {
        space: space.id.to_string(),
        key: space.keys.parse_entry(key).unwrap_or_default().into_owned(),
        kind: kind.into(),
        value,
        tags: header.validity.tags,
        ttl_ms,
        sliding_ms: windows.sliding,
        sliding_left_ms,
        stale_for_ms: windows.stale_for,
        refresh_ahead_ms: windows.refresh_ahead,
        ..PortableEntry::default()
    };
    Ok(Ok(ExportedEntry {
        entry,
        stamp,
        stored_key,
    }))
}

/// Whether the deadline and the generations in `header` are valid in `backend`. It needs no encryption key.
pub async fn is_record_live(space: &Space, backend: &Backend, header: &Header) -> Result<bool> {
    if !space.placement.is_own_backend(backend) {
        return Box::pin(migration::is_valid_in_source(space, backend, header)).await;
    }
    let parents = CachedParents::from_l1(space, MaxAge::OneSecond);
    let generations = validate_generations(space, header.kind, &header.validity, &parents).await?;
    Ok(generations.is_some() && !migration::has_expired_in(backend, header))
}

/// The record's value is in plaintext.
pub async fn read_record_from(
    space: &Space,
    backend: &Backend,
    key: &Bytes,
) -> Result<Result<Record, SkipReason>> {
    // A job's placement lease may have been replaced by one that has yet to detect the source's layout.
    space.placement.wait_until_active().await?;
    let stored_key = space.placement.locate_key(backend, key);
    let stored = backend.get(&stored_key).await?;
    space.placement.check_not_ended()?;
    let Some(stored) = stored else {
        return Ok(Err(SkipReason::Dead));
    };
    let reason = match open_record(space, backend, key, stored.clone()).await? {
        None => return Ok(Err(SkipReason::Foreign)),
        Some(Ok(record)) => return Ok(Ok(record)),
        Some(Err(Rejection::Undecryptable)) => SkipReason::Undecryptable,
        Some(Err(Rejection::Set)) => SkipReason::Set,
    };
    // These two reasons fail the job, which a record that has expired or was invalidated must not do.
    Ok(Err(match Record::decode_any(&stored) {
        Some(record) if Box::pin(is_record_live(space, backend, &record.header)).await? => reason,
        _ => SkipReason::Dead,
    }))
}

impl ExportedEntry {
    /// The set's next part and the cursor after it, or `None` if the set is gone.
    pub async fn read_part(
        &self,
        backend: &Backend,
        part: u32,
        cursor: Bytes,
    ) -> Result<Option<(PortableEntry, Option<Bytes>)>> {
        let (head, count) = (record::head(self.stamp), MEMBERS_PER_COMMAND);
        let command = MemberCommand::Scan { cursor, count };
        let reply = backend
            .run(&self.stored_key, Command::Members { head, command })
            .await?;
        let Reply::Members {
            members,
            next_cursor,
        } = reply
        else {
            return Ok(None);
        };
        let decode_member = |member: &Bytes| String::from_utf8_lossy(member).into_owned();
        let entry = PortableEntry {
            members: members.iter().map(decode_member).collect(),
            part,
            has_more_parts: next_cursor.is_some(),
            ..self.entry.clone()
        };
        Ok(Some((entry, next_cursor)))
    }
}

/// The bytes of the value or the members, which is what `JobTotals.bytes` counts.
pub fn compute_payload_bytes(entry: &PortableEntry) -> usize {
    entry.value.len() + entry.members.iter().map(String::len).sum::<usize>()
}
