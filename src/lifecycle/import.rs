//! Writes a stream of entries into a tenant. Each entry is written atomically, so an interrupted import can
//! be repeated.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use futures_util::{Stream, StreamExt, future::join_all, stream::BoxStream};

use super::{
    adoption_log::{AdoptionLog, KeyDigest, KeyState},
    job::{TransferJob, send_response},
    scan::{incomplete_error, incomplete_job_error},
};
use crate::{
    auth::Access,
    cache::{Cache, Space},
    lifecycle::transfer::{
        PartialSet, RestoreOptions, SkipReason, compute_payload_bytes, decrypt_entry, restore_entry,
    },
    model::{Error, Reason, Result, SpaceId},
    proto::*,
};

/// The most spaces in one call, each of which has an entry in [`Importer::logs`].
const MAX_SPACES: usize = 65_536;

pub fn import(
    cache: &Arc<Cache>,
    access: Access,
    mut requests: BoxStream<'static, Result<ImportTenantRequest>>,
) -> Result<impl Stream<Item = Result<ImportTenantResponse>> + use<>> {
    let progress = TransferJob::new("import", cache, access)?.spawn(|job, responses| async move {
        let mut importer = Importer {
            job,
            logs: BTreeMap::new(),
            partial_set: None,
            partial_set_bytes: 0,
        };
        while let Some(request) = requests.next().await {
            let request = request?;
            // Detached, because a write must publish its invalidation even if the replica is shutting down.
            let job = importer.job.clone();
            let write_task = job
                .cache()
                .spawn_detached(async move { (importer.import_batch(request).await, importer) });
            let write_result;
            (write_result, importer) = write_task.await.map_err(incomplete_error)?;
            write_result.map_err(|cause| {
                let can_retry = cause.reason != Reason::InvalidArgument;
                incomplete_job_error("the import", &cause.message, can_retry)
            })?;
            send_response(
                &responses,
                ImportTenantResponse {
                    totals: Some(job.get_totals()),
                },
            )
            .await?;
        }
        Ok(())
    });
    Ok(progress)
}

struct Importer {
    job: Arc<TransferJob>,
    logs: BTreeMap<SpaceId, AdoptionLog>,
    partial_set: Option<PartialSet>,
    partial_set_bytes: usize,
}

impl Importer {
    async fn import_batch(&mut self, request: ImportTenantRequest) -> Result<()> {
        let mode = request.adoption_mode();
        let EntryBatch { entries, read_time } = request.batch.unwrap_or_default();
        let read_time = read_time.and_then(|time| SystemTime::try_from(time).ok());
        let mut entries = entries.into_iter();
        while entries.len() > 0 {
            let entry_count = self
                .job
                .acquire_permits(entries.len(), request.rate)
                .await?;
            let age = read_time.and_then(|time| time.elapsed().ok());
            let options = RestoreOptions {
                overwrite: request.overwrite,
                only_if_live: false,
                dry_run: request.dry_run,
                age_ms: age.unwrap_or_default().as_millis() as u64,
            };
            let (mut whole_entry_writes, mut last_space) =
                (Vec::with_capacity(entry_count), None::<Arc<Space>>);
            for entry in entries.by_ref().take(entry_count) {
                let cached_space = last_space
                    .take()
                    .filter(|space| space.id.as_str() == entry.space);
                let space = match cached_space {
                    Some(space) => space,
                    None => match entry.space.parse() {
                        Ok(id) => self.job.get_space(&id)?,
                        Err(_) => {
                            self.job.record_outcomes([Err(SkipReason::Invalid)]);
                            continue;
                        }
                    },
                };
                last_space = Some(space.clone());
                let log = self.open_log(&space, mode, options.dry_run).await?;
                match entry.part > 0 || entry.has_more_parts {
                    true => self.import_set_part(&space, log, entry, options).await?,
                    false => {
                        whole_entry_writes.push(import_whole_entry(space, log, entry, options))
                    }
                }
            }
            // Not `try_join_all`, which would cancel the other writes before they publish their
            // invalidations.
            let outcomes = join_all(whole_entry_writes).await;
            self.job.record_outcomes(outcomes.iter().flatten().copied());
            outcomes
                .into_iter()
                .try_for_each(|outcome| outcome.map(drop))?;
        }
        Ok(())
    }

    /// Opens each space's log once in a call.
    async fn open_log(
        &mut self,
        space: &Space,
        mode: AdoptionMode,
        dry_run: bool,
    ) -> Result<AdoptionLog> {
        if let Some(&log) = self.logs.get(&space.id) {
            return Ok(log);
        }
        if self.logs.len() >= MAX_SPACES {
            return Err(Error::invalid(format_args!(
                "an import can have at most {MAX_SPACES} spaces"
            )));
        }
        let log = AdoptionLog::open(space, mode, dry_run).await?;
        self.logs.insert(space.id.clone(), log);
        Ok(log)
    }

    async fn import_set_part(
        &mut self,
        space: &Space,
        log: AdoptionLog,
        entry: PortableEntry,
        options: RestoreOptions,
    ) -> Result<()> {
        self.partial_set_bytes = compute_payload_bytes(&entry)
            + if entry.part > 0 {
                self.partial_set_bytes
            } else {
                0
            };
        let is_last = !entry.has_more_parts;
        let outcome = import_entry(space, log, entry, options, &mut self.partial_set).await?;
        self.job
            .record_outcomes(is_last.then_some(outcome.map(|()| self.partial_set_bytes)));
        Ok(())
    }
}

async fn import_whole_entry(
    space: Arc<Space>,
    log: AdoptionLog,
    entry: PortableEntry,
    options: RestoreOptions,
) -> Result<Result<usize, SkipReason>> {
    let bytes = compute_payload_bytes(&entry);
    Ok(import_entry(&space, log, entry, options, &mut None)
        .await?
        .map(|()| bytes))
}

async fn import_entry(
    space: &Space,
    log: AdoptionLog,
    mut entry: PortableEntry,
    mut options: RestoreOptions,
    partial_set: &mut Option<PartialSet>,
) -> Result<Result<(), SkipReason>> {
    if let Err(reason) = decrypt_entry(space, &mut entry).await? {
        return Ok(Err(reason));
    }
    // A set becomes visible with its last part, so only that part adds the key to the adoption log.
    let (key, insert) = (
        KeyDigest::new(&entry.key),
        !options.dry_run && !entry.has_more_parts,
    );
    let state = match log.check_key(space, key, insert).await? {
        Ok(state) => state,
        Err(reason) => return Ok(Err(reason)),
    };
    options.only_if_live = state == KeyState::Adopted;
    let outcome = restore_entry(space, entry, options, partial_set).await;
    let is_retryable = match &outcome {
        Ok(outcome) => *outcome == Err(SkipReason::Invalid),
        Err(error) => !error.is_unknown(),
    };
    if insert && state == KeyState::New && is_retryable {
        let removal = log.remove_key(space, key).await;
        return outcome.and_then(|outcome| removal.map(|()| outcome));
    }
    outcome
}
