//! Encrypts every record of a tenant with its first key, and then makes replicas reject plaintext.
//!
//! It stores no progress, because the records that are not under that key are the remaining work. Scans repeat until
//! one changes nothing, which also catches a write that was encrypted with an older key and reached Redis late.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use futures_util::{
    Stream,
    future::{join_all, try_join_all},
};
use tokio::{sync::mpsc::Sender, time::sleep};

use super::{
    job::{TransferJob, run_until_disconnected, send_response},
    key_set::KeySet,
    scan::{KeyVisitor, incomplete_error, scan_keys},
    tenants::poll_until,
    transfer::{SkipReason, is_record_live},
    worker::require_worker_disabled,
};
use crate::{
    auth::Access,
    backend::{Command, KeyPattern, Replacement, Reply},
    cache::{
        Cache, Space, encrypt_request_record,
        encryption::update_mark,
        generations::{CachedParents, MaxAge},
        limit_attempts, read,
        rewrite::{build_rewrite_command, read_ttl},
        store, write,
    },
    coherence::{COHERENCE_LEASE, DRIFT_MARGIN},
    encryption::{Keyring, peek_key_id},
    model::{
        Error, Reason, Result,
        keys::is_request_record,
        record::{self, Header, Kind, Record},
    },
    proto::{EncryptTenantRequest, EncryptTenantResponse},
};

const MAX_SCANS: usize = 4;

type ResponseSender = Sender<Result<EncryptTenantResponse>>;

pub fn encrypt(
    cache: &Arc<Cache>,
    access: Access,
    request: EncryptTenantRequest,
) -> Result<impl Stream<Item = Result<EncryptTenantResponse>> + use<>> {
    let name = match request.dry_run {
        true => "encryption dry run",
        false => "encryption",
    };
    let job = TransferJob::new(name, cache, access)?;
    let (id, placement) = (job.access.tenant(), &job.initial_space.placement);
    let Some(keyring) = placement.keyring.clone() else {
        return Err(build_precondition_error(format!(
            "tenants.{id}.encryption_key_files is not set"
        )));
    };
    if let Some(source) = &placement.source {
        return Err(build_precondition_error(format!(
            "tenant {id} is moving from backend {}: finish the move first",
            source.name
        )));
    }
    let key_ids = keyring.get_status().key_ids;
    let key_id = *key_ids
        .first()
        .ok_or_else(|| incomplete_error("the key files have changed meanwhile"))?;
    Ok(job.spawn(move |job, responses| async move {
        let encryptor = Encryptor {
            job: &job,
            keyring: &keyring,
            key_id,
            responses: &responses,
            request,
            skipped: job.create_key_set(),
            counted: job.create_key_set(),
            has_changed: AtomicBool::new(false),
        };
        run_until_disconnected(&responses, encryptor.run_job()).await
    }))
}

fn build_precondition_error(message: String) -> Error {
    Error::new(Reason::PreconditionFailed, message)
}

async fn rewrite_request_record(space: &Space, key: &Bytes) -> Result<()> {
    let Some(stored) = space.placement.backend.get(key).await? else {
        return Ok(());
    };
    let record = encrypt_request_record(space, key, stored.clone()).await?;
    if record != stored
        && let Some(ttl) = read_ttl(space, key).await?
    {
        // The whole record is the condition, so that one which a purge has deleted meanwhile is not written again.
        let command = Command::compare_and_swap(Some(stored), record, ttl);
        store::run(space, key, command).await?;
    }
    Ok(())
}

struct Encryptor<'a> {
    job: &'a TransferJob,
    keyring: &'a Keyring,
    /// Of the first key.
    key_id: u64,
    responses: &'a ResponseSender,
    request: EncryptTenantRequest,
    /// The foreign keys, which later scans leave out.
    skipped: KeySet,
    /// The other keys that are in the totals.
    counted: KeySet,
    /// Whether the current scan has changed a key.
    has_changed: AtomicBool,
}

impl Encryptor<'_> {
    async fn run_job(&self) -> Result<()> {
        let space = &self.job.initial_space;
        let backend = &space.placement.backend;
        space.placement.wait_until_active().await?;
        let pattern = KeyPattern::from_prefix(space.tenant.keys.prefix().as_bytes());
        if self.request.dry_run {
            scan_keys(&*backend.store, &pattern, self).await?;
            return self.send_progress(true).await;
        }
        let (namespace, tenant) = (self.job.cache().namespace(), &space.tenant.id);
        require_worker_disabled(backend, &namespace, tenant, self.request.assume_no_worker).await?;
        self.require_key_everywhere().await?;
        // By then each peer has heard the same, or has lost its coherence lease.
        sleep(COHERENCE_LEASE + DRIFT_MARGIN).await;

        for scan_count in 1.. {
            scan_keys(&*backend.store, &pattern, self).await?;
            if !self.has_changed.swap(false, Relaxed) {
                break;
            }
            if scan_count == MAX_SCANS {
                return Err(incomplete_error(format_args!(
                    "each of {MAX_SCANS} scans found records that were not under the first key: stop what writes them"
                )));
            }
        }
        self.send_progress(false).await?;
        self.require_none_left()?;
        self.require_key_everywhere().await?;
        self.job.get_space(&space.id)?;
        self.require_confirmed_replicas().await?;

        self.keyring.record_completion(space.placement.epoch);
        update_mark(space).await?;
        // Every replica reads the token again, and drops any plaintext record that it has cached.
        write::invalidate_caches(space, space.tenant.keys.generation()).await?;
        self.send_progress(true).await
    }

    async fn require_key_everywhere(&self) -> Result<()> {
        let (cache, space) = (self.job.cache(), &self.job.initial_space);
        let id = &space.tenant.id;
        // Without a ready subscription, this replica may not know all its peers.
        let is_everywhere = || {
            space.coherence().is_ready()
                && cache.peer_routes().is_first_key_everywhere(id, self.key_id)
                && self.keyring.get_write_key_id() == Ok(self.key_id)
        };
        match poll_until(is_everywhere).await {
            true => Ok(()),
            false => Err(build_precondition_error(format!(
                "tenants.{id}.encryption_key_files must start with the same key on every live replica"
            ))),
        }
    }

    /// Fails if the scans have left keys that may be plaintext.
    fn require_none_left(&self) -> Result<()> {
        let skipped = self.job.get_totals().skipped;
        let get_count = |reason: SkipReason| skipped.get(reason.as_str());
        if let Some(count) = get_count(SkipReason::Set).filter(|_| !self.request.delete_sets) {
            return Err(incomplete_error(format_args!(
                "the tenant has {count} sets, which cannot be encrypted: remove them, or give --delete-sets"
            )));
        }
        match get_count(SkipReason::Foreign).filter(|_| !self.request.skip_foreign_keys) {
            Some(count) => Err(incomplete_error(format_args!(
                "the tenant has {count} keys that the service did not write, and cannot encrypt: \
                 delete them, or give --skip-foreign-keys"
            ))),
            None => Ok(()),
        }
    }

    /// A Redis replica that lags still has the plaintext, and could be promoted.
    async fn require_confirmed_replicas(&self) -> Result<()> {
        let store = &self.job.initial_space.placement.backend.store;
        for node in store.read_topology().await?.primaries {
            if let count @ 1.. = store.count_unconfirmed_replicas(&node).await? {
                return Err(incomplete_error(format_args!(
                    "{count} Redis replicas of node {node} have not confirmed the writes: repeat the job once they are in sync"
                )));
            }
        }
        Ok(())
    }

    async fn send_progress(&self, done: bool) -> Result<()> {
        let totals = Some(self.job.get_totals());
        send_response(self.responses, EncryptTenantResponse { totals, done }).await
    }

    /// Deletes the records of an epoch in which the tenant had another `colocate`. They are dead, but may be plaintext.
    async fn delete_other_layout(&self, node: &str, keys: &[Bytes]) -> Result<()> {
        let Space {
            placement, tenant, ..
        } = &*self.job.initial_space;
        let is_obsolete = |key: &&Bytes| {
            !self.request.dry_run
                && *key != tenant.keys.generation()
                && tenant.keys.detect_layout(key) != placement.layout
        };
        let keys = Vec::from_iter(keys.iter().filter(is_obsolete).cloned());
        if keys.is_empty() {
            return Ok(());
        }
        let descriptions = placement.backend.store.describe_keys(node, &keys).await?;
        let deletions = keys
            .iter()
            .zip(descriptions)
            .filter_map(|(key, description)| {
                // A key without a stamp is a worker's, which the job reports as foreign.
                let head = record::head(record::peek_stamp(&description?.start)?);
                Some(placement.backend.run(
                    key,
                    Command::Evict {
                        head,
                        pins: Vec::new(),
                    },
                ))
            });
        try_join_all(Vec::from_iter(deletions)).await?;
        placement.check_not_ended()
    }

    /// Fails if only `encryption_complete` made a read reject the plaintext record with `header`. The record may be
    /// the tenant's data or forged, so it can be neither deleted nor encrypted.
    async fn require_plaintext_deletable(&self, space: &Space, header: &Header) -> Result<()> {
        if self.keyring.is_complete(space.placement.epoch)
            || !is_record_live(space, &space.placement.backend, header).await?
        {
            return Ok(());
        }
        Err(incomplete_error(format_args!(
            "tenants.{}.encryption_complete is true, but the tenant has live plaintext entries: if this job has \
             never finished, unset it and repeat the job; otherwise they are forged, so purge the tenant",
            space.tenant.id
        )))
    }

    /// Returns the size of the value that it encrypted, or why it did not, or `None` if the key needs no change.
    ///
    /// No cache needs to be told: a valid entry keeps its value and version, and any other is a miss already.
    async fn encrypt_key(
        &self,
        space: &Space,
        key: &Bytes,
    ) -> Result<Option<Result<usize, SkipReason>>> {
        for attempt in limit_attempts() {
            attempt?;
            let Some(stored) = space.placement.backend.get(key).await? else {
                return Ok(None);
            };
            let Some(Record { header, value }) = Record::decode_any(&stored) else {
                return Ok(Some(Err(SkipReason::Foreign)));
            };
            let is_encrypted = record::is_encrypted(&stored);
            match peek_key_id(&value).filter(|_| is_encrypted) {
                Some(id) if id == self.key_id => return Ok(None),
                Some(id) if !self.keyring.has_key(id) => {
                    if self.keyring.is_listed_by_peer(id) {
                        return Err(incomplete_error(format_args!(
                            "an entry's key is in tenants.{}.encryption_key_files only on another replica: \
                             list it on every replica, and repeat the job",
                            space.tenant.id
                        )));
                    }
                    // It is kept, in case its key was left out of the list by mistake.
                    return Ok(Some(Err(SkipReason::Undecryptable)));
                }
                _ if header.kind == Kind::Counter
                    || (header.kind == Kind::Vacant && header.lease.is_some()) =>
                {
                    return Ok(None);
                }
                _ => {}
            }
            let head = Bytes::copy_from_slice(&stored[..stored.len() - value.len()]);
            drop((stored, value));

            let parents = CachedParents::from_l1(space, MaxAge::OneSecond);
            let found = read::read_or_pull(space, key, &parents).await?;
            if found.head.as_ref() != Some(&head) {
                continue;
            }
            if found.entry.is_none() && !is_encrypted {
                self.require_plaintext_deletable(space, &header).await?;
            }
            let outcome = match &found.entry {
                None => Err(SkipReason::Dead),
                Some(_) if header.kind == Kind::Set => Err(SkipReason::Set),
                Some(entry) => Ok(entry.value.len()),
            };
            if self.request.dry_run
                || (outcome == Err(SkipReason::Set) && !self.request.delete_sets)
            {
                return Ok(Some(outcome));
            }
            let command = match found.entry.filter(|_| outcome.is_ok()) {
                Some(entry) => {
                    let value = entry.value.clone();
                    build_rewrite_command(space, key, head, Record { header, value }).await?
                }
                None => Some(Command::Swap {
                    head,
                    with: Replacement::Delete,
                }),
            };
            if let Some(command) = command
                && store::run(space, key, command).await? != Reply::Mismatch
            {
                // Dead records keep appearing in a live tenant, and deleting one needs no further scan.
                self.has_changed.fetch_or(outcome.is_ok(), Relaxed);
                return Ok(Some(outcome));
            }
        }
        Ok(None)
    }
}

impl KeyVisitor for Encryptor<'_> {
    async fn visit_page(&self, node: &str, keys: Vec<Bytes>) -> Result<()> {
        let Self { job, request, .. } = *self;
        let request_keys = keys
            .iter()
            .filter(|key| !request.dry_run && is_request_record(key));
        let rewrites = request_keys.map(|key| rewrite_request_record(&job.initial_space, key));
        join_all(Vec::from_iter(rewrites))
            .await
            .into_iter()
            .collect::<Result<()>>()?;

        let backend = &job.initial_space.placement.backend;
        self.delete_other_layout(node, &keys).await?;
        let keys = job.convert_keys(backend, node, keys, &self.skipped).await?;
        for (space, keys) in job
            .split_into_batches(backend, node, keys, &self.skipped)
            .await?
        {
            let mut remaining = &keys[..];
            while !remaining.is_empty() {
                let chunk;
                (chunk, remaining) =
                    remaining.split_at(job.acquire_permits(remaining.len(), request.rate).await?);
                let results = join_all(chunk.iter().map(|key| self.encrypt_key(&space, key))).await;
                for (key, result) in chunk.iter().zip(&results) {
                    if let Ok(Some(outcome)) = result {
                        job.record_outcomes(self.counted.insert(key).then_some(*outcome));
                    }
                }
                results
                    .into_iter()
                    .try_for_each(|result| result.map(drop))?;
                self.send_progress(false).await?;
            }
        }
        Ok(())
    }
}
