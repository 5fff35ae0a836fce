//! Encrypts and decrypts a tenant's records, and keeps the mark in its generation token current.
//!
//! A ciphertext is bound to its tenant, space and key, and to every byte of the header. So
//! whatever changes a header encrypts the value again.

use bytes::Bytes;

use super::{
    generations::{CachedParents, validate_generations},
    space::Space,
    store,
};
use crate::{
    backend::Command,
    encryption::{EncryptionMark, Keyring, Purpose},
    l1::{Generations, StoreRead, StoredKind},
    model::{
        Error, Reason, Result, add_to_counter,
        record::{self, Header, Kind, Record},
    },
    routing::Backend,
};

/// Why a record that parses is not read.
#[derive(Clone, Copy, PartialEq)]
pub enum Rejection {
    /// It is altered, copied, under a key that is gone, or plaintext after the encryption was complete.
    Undecryptable,
    /// It is a set, which an encrypted tenant cannot have.
    Set,
}

/// The tenant's keyring, if records of `kind` are encrypted with it.
#[inline]
pub fn find_keyring(space: &Space, kind: Kind) -> Option<&Keyring> {
    (space.placement.keyring.as_deref()).filter(|_| kind.is_encryptable())
}

/// Returns the record with its value in plaintext, or else what a read reports for it: a miss.
pub(super) async fn decrypt_record(
    space: &Space,
    key: &Bytes,
    stored: Bytes,
    parents: &CachedParents,
) -> Result<Result<Bytes, StoreRead>> {
    let Some(Record { header, value }) = Record::decode_any(&stored) else {
        return Ok(Ok(stored));
    };
    let header_len = stored.len() - value.len();
    if let Some(keyring) = &space.placement.keyring {
        match keyring
            .decrypt(
                Purpose::Record,
                stored.clone(),
                header_len,
                &list_names(space, key),
            )
            .await?
        {
            Some(decrypted) => return Ok(Ok(decrypted)),
            None => add_to_counter(&space.tenant.stats.unreadable, 1),
        }
    } else if Box::pin(validate_generations(
        space,
        header.kind,
        &header.validity,
        parents,
    ))
    .await?
    .is_some()
    {
        return Err(build_missing_keys_error(space));
    }
    Ok(Err(StoreRead {
        head: Some(Bytes::copy_from_slice(&stored[..header_len])),
        stored: StoredKind::Record,
        ..StoreRead::default()
    }))
}

/// Whether a record of `kind` that is valid under `generations` may be served.
#[inline]
pub(super) fn accept_record(
    space: &Space,
    kind: Kind,
    is_encrypted: bool,
    generations: &Generations,
) -> Result<bool> {
    apply_mark(space, generations)?;
    let Some(keyring) = &space.placement.keyring else {
        return Ok(true);
    };
    let is_accepted =
        is_encrypted || kind == Kind::Counter || !keyring.rejects_plaintext(space.placement.epoch);
    if !is_accepted {
        add_to_counter(&space.tenant.stats.unreadable, 1);
    }
    Ok(is_accepted)
}

/// Decodes and decrypts a record for an export or a move, or returns `None` if it does not parse. `backend` is the
/// tenant's own, or the source of its move.
pub async fn open_record(
    space: &Space,
    backend: &Backend,
    key: &Bytes,
    stored: Bytes,
) -> Result<Option<Result<Record, Rejection>>> {
    let Some(mut record) = Record::decode_any(&stored) else {
        return Ok(None);
    };
    let is_source = !space.placement.is_own_backend(backend);
    let epoch = space.placement.epoch - u64::from(is_source);
    let read_mark = async || -> Result<_> {
        let token = backend.get(space.tenant.keys.generation()).await?;
        Ok(token.and_then(|it| EncryptionMark::from_token(&it)))
    };
    let is_readable = match (&space.placement.keyring, record::is_encrypted(&stored)) {
        (None, false) => true,
        (None, true) if read_mark().await?.is_some_and(|mark| mark.epoch >= epoch) => {
            return Err(build_missing_keys_error(space));
        }
        // It is from before the encryption was turned off.
        (None, true) => false,
        (Some(keyring), true) => {
            let header_len = stored.len() - record.value.len();
            let decrypted = keyring
                .decrypt(Purpose::Record, stored, header_len, &list_names(space, key))
                .await?;
            decrypted
                .map(|it| record.value = it.slice(header_len..))
                .is_some()
        }
        (Some(_), false) if record.header.kind == Kind::Set => {
            return Ok(Some(Err(Rejection::Set)));
        }
        (Some(_), false) if !record.header.kind.is_encryptable() => true,
        (Some(keyring), false) => {
            if !keyring.is_complete(epoch)
                && read_mark().await?.is_some_and(|mark| mark.is_complete)
            {
                keyring.record_completion(epoch);
            }
            !keyring.rejects_plaintext(epoch)
        }
    };
    if !is_readable {
        add_to_counter(&space.tenant.stats.unreadable, 1);
    }
    Ok(Some(
        is_readable
            .then_some(record)
            .ok_or(Rejection::Undecryptable),
    ))
}

pub(super) async fn encrypt_record(
    space: &Space,
    keyring: &Keyring,
    key: &[u8],
    header: &Header,
    value: Bytes,
) -> Result<Bytes> {
    let write_header = |buffer: &mut _| header.write_encrypted(buffer);
    keyring
        .encrypt(
            Purpose::Record,
            write_header,
            &list_names(space, key),
            value,
        )
        .await
}

/// Whether a write under `generations` must call [`update_mark`] first.
#[inline]
pub(super) fn is_mark_outdated(space: &Space, generations: &Generations) -> Result<bool> {
    Ok(apply_mark(space, generations)? != build_mark(space))
}

/// Stores what this replica knows of the tenant's encryption in its token, if it has one.
pub async fn update_mark(space: &Space) -> Result<()> {
    let key = space.tenant.keys.generation();
    let salt = build_mark(space).map_or_default(EncryptionMark::encode);
    let updated = store::run_in_destination(space, key, Command::Salt { salt }).await;
    space.caches.l1.invalidate(key);
    updated.map(drop).map_err(Error::into_not_applied)
}

/// Sets are compared by Redis, so their members cannot be encrypted.
pub(super) fn require_unencrypted_for_sets(space: &Space) -> Result<()> {
    if space.placement.keyring.is_none() {
        return Ok(());
    }
    let message = format_args!(
        "sets are not available with tenants.{}.encryption_key_files, since Redis must compare their members",
        space.tenant.id
    );
    Err(Error::new(Reason::PreconditionFailed, message))
}

/// What the entry with the stored `key` is bound to. That leaves out the key's prefix, which a move may change.
fn list_names<'a>(space: &'a Space, key: &'a [u8]) -> [&'a [u8]; 3] {
    let name = key
        .strip_prefix(space.keys.prefix().as_bytes())
        .unwrap_or(key);
    [
        space.tenant.id.as_str().as_bytes(),
        space.id.as_str().as_bytes(),
        name,
    ]
}

fn build_mark(space: &Space) -> Option<EncryptionMark> {
    let epoch = space.placement.epoch;
    let is_complete = space.placement.keyring.as_ref()?.is_complete(epoch);
    Some(EncryptionMark { epoch, is_complete })
}

/// Returns the mark of the tenant's token, after acting on it: a keyring learns that the encryption is complete, and a
/// replica without one refuses the tenant.
#[inline]
fn apply_mark(space: &Space, generations: &Generations) -> Result<Option<EncryptionMark>> {
    // The tenant's token comes first.
    let Some(mark) =
        (generations.first()).and_then(|token| EncryptionMark::from_token(&token.value))
    else {
        return Ok(None);
    };
    let epoch = space.placement.epoch;
    match &space.placement.keyring {
        None if mark.epoch >= epoch => return Err(build_missing_keys_error(space)),
        Some(keyring) if mark.is_complete && !keyring.is_complete(epoch) => {
            keyring.record_completion(epoch)
        }
        _ => {}
    }
    Ok(Some(mark))
}

#[cold]
fn build_missing_keys_error(space: &Space) -> Error {
    let message = format_args!(
        "tenant {0} is encrypted in its backend, but this replica has no tenants.{0}.encryption_key_files",
        space.tenant.id
    );
    Error::new(Reason::PlacementOutdated, message)
}
