//! Follows the tenant registry, and applies each change to the tenants that it concerns.

use std::{
    collections::HashSet,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::TryStreamExt;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::service::Cache;
use crate::{
    coherence::COHERENCE_LEASE,
    model::{BootInstant, Error, Result, TenantId},
    registry::{ChangeBatch, LoadedRecord, RecordStore, RecordTable, VersionedRecord},
    routing::MAX_LAG,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long a start waits for the records, so that a call right after it finds a small registry loaded.
const FIRST_LOAD_TIMEOUT: Duration = Duration::from_secs(2);

impl Cache {
    /// Starts the task that follows `store`, and waits briefly for its first attempt.
    pub async fn watch_registry(self: &Arc<Self>, store: Arc<dyn RecordStore>) {
        let first_attempt = CancellationToken::new();
        let watcher = RegistryWatcher {
            cache: Arc::downgrade(self),
            store,
            first_attempt: first_attempt.clone(),
            last_error: None,
        };
        tokio::spawn(watcher.run());
        let _ = timeout(FIRST_LOAD_TIMEOUT, first_attempt.cancelled()).await;
    }

    /// Its cost does not depend on the number of records.
    fn apply_changes(&self, batch: ChangeBatch) {
        let mut active_tenants = self.active_tenants.lock();
        let (snapshot, now) = (self.snapshot.load(), BootInstant::now());
        let (router, sync) = (&snapshot.router, self.get_registry_sync());
        let (records, routes_version) = (&router.settings().records, sync.peek_routes_version());

        let mut affected_ids = HashSet::new();
        for (id, stored) in batch.records {
            let old = records.get_record(&id);
            let new = keep_tombstone(&id, old.as_deref(), stored);
            let was_placed = old.is_some_and(|it| it.record.is_placed() && !it.record.deleted);
            let is_placed =
                (new.as_ref()).is_some_and(|it| it.record.is_placed() && !it.record.deleted);
            let old_plan = snapshot.fairness.get_plan(&id);
            let loaded = new.map(|VersionedRecord { version, record }| LoadedRecord {
                version,
                revision: version.min(batch.position.revision),
                routes_version,
                record,
            });
            router.set_record(&id, loaded);
            snapshot.fairness.on_plan_changed(&id, old_plan);
            // A placed tenant makes the replica refuse the ids that differ from its own only by case.
            if was_placed != is_placed {
                affected_ids.extend(active_tenants.list_case_variants(&id));
            }
            affected_ids.extend(active_tenants.contains(&id).then_some(id));
        }
        router.update_dedicated_backends();
        snapshot.fairness.update_sharing(router);

        let cutoff = (now + COHERENCE_LEASE).min(sync.get_lease_end());
        let mut has_ended_lease = false;
        for id in &affected_ids {
            has_ended_lease |= active_tenants.update_placement(id, router, cutoff);
        }
        if !affected_ids.is_empty() {
            (snapshot.spaces.write()).retain(|(id, _), _| !affected_ids.contains(id));
        }
        // Only now may a replica that was behind serve again.
        let settled_at = if has_ended_lease { cutoff } else { now };
        sync.set_position(batch.position, settled_at, now);
        if router.publish_routes() {
            self.update_placements(&mut active_tenants, cutoff);
        }
        self.notify_changes();
    }
}

/// The API leaves a tombstone where one is needed, but `kubectl delete` and `rm` do not.
fn keep_tombstone(
    id: &TenantId,
    old: Option<&LoadedRecord>,
    stored: Option<VersionedRecord>,
) -> Option<VersionedRecord> {
    stored.or_else(|| {
        let record = old.filter(|it| it.record.needs_tombstone)?.record.clone();
        tracing::error!(
            tenant = %id,
            "the record of a tenant that was placed or refused has been removed from the store: this replica \
             refuses the tenant, but one that starts later will not, until `tenantcache tenant delete {id}` is run"
        );
        let record = record.into_tombstone();
        Some(VersionedRecord { version: 0, record })
    })
}

/// Turns a batch of all records into the changes from `records`.
fn compute_difference(mut batch: ChangeBatch, records: &RecordTable) -> ChangeBatch {
    let stored_ids = HashSet::<&TenantId>::from_iter(batch.records.iter().map(|(id, _)| id));
    let removed = records.list_records(usize::MAX, |id, _| !stored_ids.contains(id));
    batch.records.retain(|(id, stored)| {
        let loaded = records.get_record(id);
        loaded.as_ref().map(|it| (it.version, &it.record))
            != stored.as_ref().map(|it| (it.version, &it.record))
    });
    (batch.records).extend(removed.into_iter().map(|(id, _)| (id, None)));
    batch
}

struct RegistryWatcher {
    cache: Weak<Cache>,
    store: Arc<dyn RecordStore>,
    /// Cancelled once the first attempt has loaded the records or failed.
    first_attempt: CancellationToken,
    /// An outage is logged once, not on every retry.
    last_error: Option<Error>,
}

impl RegistryWatcher {
    async fn run(mut self) {
        while self.cache.strong_count() > 0 {
            if let Err(error) = self.follow_store().await {
                if self.last_error.as_ref() != Some(&error) {
                    tracing::warn!(%error, "cannot follow the tenant registry; the records last read stay in force");
                }
                self.last_error = Some(error);
                if let Some(cache) = self.cache.upgrade() {
                    (cache.get_registry_sync().has_store_error).store(true, Relaxed);
                }
            }
            self.first_attempt.cancel();
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn follow_store(&mut self) -> Result<()> {
        let announced_revision =
            (self.cache.upgrade()).map_or(0, |it| it.get_registry_sync().get_highest_revision());
        let mut batches = self.store.watch_records();
        let (Some(all_records), Some(cache)) = (batches.try_next().await?, self.cache.upgrade())
        else {
            return Ok(());
        };
        let (position, record_count) = (all_records.position, all_records.records.len());
        let sync = cache.get_registry_sync();
        let previous = sync.get_position().unwrap_or_default();
        position.require_continues(previous).inspect_err(|_| {
            if position.registry_id == previous.registry_id {
                sync.on_rollback();
            }
        })?;
        let router = cache.get_router();
        cache.apply_changes(compute_difference(all_records, &router.settings().records));
        sync.on_full_read(announced_revision);
        sync.has_store_error.store(false, Relaxed);
        drop((cache, router));
        if self.last_error.take().is_some() || record_count > 0 {
            let revision = position.revision;
            tracing::info!(record_count, revision, "read the tenant registry");
        }
        self.first_attempt.cancel();

        let mut was_lagging = false;
        loop {
            let batch = timeout(MAX_LAG, batches.try_next()).await;
            let Some(cache) = self.cache.upgrade() else {
                return Ok(());
            };
            match batch {
                Ok(batch) => match batch? {
                    Some(batch) => cache.apply_changes(batch),
                    None => return Ok(()),
                },
                // A watch whose connection is silently broken reports no error.
                Err(_) if was_lagging => {
                    return Err(Error::unavailable(format_args!(
                        "the watch has not delivered a peer's revision within {MAX_LAG:?}"
                    )));
                }
                Err(_) => {}
            }
            was_lagging = cache.get_registry_sync().is_lagging();
        }
    }
}
