//! Physical deletion of a tenant, a space, a key prefix or a tag, with a receipt.

mod deleter;
mod filter;
mod job;
mod receipt;
mod single_shard;
mod state;
mod target;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use state::PurgeState;
pub use target::EVERY_SPACE;
use target::{PurgeTarget, require_purge_scope};
use tokio_util::sync::CancellationToken;

use super::scan::incomplete_job_error;
use crate::{
    auth::Access,
    cache::{Cache, Session},
    model::{Error, Reason, Result, SpaceId, TenantId},
    proto::{OffboardTenantRequest, PurgeReceipt, PurgeRequest, PurgeResponse},
    routing::Backend,
    runtime::Priority,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// A purge outlives its call, so the limits on concurrent calls do not bound the number of purges.
const MAX_RUNNING_PER_TENANT: usize = 64;
/// The estimated memory of a purge: a page of keys, and their commands.
const PURGE_BYTES: usize = 512 << 10;

pub struct PurgeRunner {
    cache: Arc<Cache>,
    /// Each tenant's strong count is its number of running purges.
    running: Mutex<HashMap<TenantId, Weak<()>>>,
}

impl PurgeRunner {
    pub fn new(cache: Arc<Cache>) -> Self {
        let running = Mutex::default();
        Self { cache, running }
    }

    /// Starts a purge and returns its progress. Dropping the stream cancels a dry run, but not a real
    /// purge.
    pub fn start_purge(
        &self,
        session: &Session,
        request: PurgeRequest,
        call_names_space: bool,
    ) -> Result<impl Stream<Item = Result<PurgeResponse>> + use<>> {
        session.begin_call(&[], 1)?;
        let dry_run = request.dry_run;
        let target = PurgeTarget::new(&self.cache, session, request, call_names_space)?;
        self.spawn_purge(&session.access, target, dry_run)
    }

    /// Purges the source of a finished move. The caller has checked the permission.
    pub(super) fn start_on_source(
        &self,
        access: &Access,
        source: Arc<Backend>,
        destination: Arc<Backend>,
    ) -> Result<impl Stream<Item = Result<PurgeResponse>> + use<>> {
        // The id comes from the configuration, so it is meant as written.
        let (exact_ids, dry_run) = (true, false);
        let target = PurgeTarget::for_orphaned_keys(
            &self.cache,
            access,
            vec![source],
            destination,
            exact_ids,
        );
        self.spawn_purge(access, target, dry_run)
    }

    /// Purges a refused tenant. The caller has checked both the refusal and the permission.
    pub(super) fn start_offboarding(
        &self,
        access: &Access,
        backends: Vec<Arc<Backend>>,
        receipt_backend: Arc<Backend>,
        request: OffboardTenantRequest,
    ) -> Result<impl Stream<Item = Result<PurgeResponse>> + use<>> {
        let target = PurgeTarget::for_orphaned_keys(
            &self.cache,
            access,
            backends,
            receipt_backend,
            request.exact_ids,
        );
        self.spawn_purge(access, target, request.dry_run)
    }

    fn spawn_purge(
        &self,
        access: &Access,
        target: PurgeTarget,
        dry_run: bool,
    ) -> Result<impl Stream<Item = Result<PurgeResponse>> + use<>> {
        let (id, permit) = (rand::random(), self.acquire_permit(access.tenant())?);
        let memory_pool = &self.cache.get_memory_pools().calls;
        let memory_permit = memory_pool.reserve(
            access.tenant().compute_hash(),
            PURGE_BYTES,
            Priority::Normal,
        )?;
        let state = Arc::new(PurgeState {
            memory_pool,
            salt: Default::default(),
            receipt: receipt::create_receipt(id, &target, dry_run).into(),
            receipt_key: self.cache.namespace().receipt(id),
            principal: access.principal().into(),
            target,
            dry_run,
        });

        let (ended, disconnected) = (CancellationToken::new(), CancellationToken::new());
        let disconnect_guard = dry_run.then(|| disconnected.clone().drop_guard());
        let (task_state, on_exit) = (
            state.clone(),
            (permit, memory_permit, ended.clone().drop_guard()),
        );
        self.cache.spawn_detached(async move {
            disconnected.run_until_cancelled(task_state.run()).await;
            drop(on_exit);
        });
        Ok(stream_progress(state, ended).inspect(move |_| _ = &disconnect_guard))
    }

    pub async fn get_receipt(&self, session: &Session, id: &str) -> Result<PurgeReceipt> {
        session.begin_call(&[], 1)?;
        let id = u128::from_str_radix(id, 16).map_err(|_| {
            Error::invalid("id is not a purge's id: expected up to 32 hexadecimal digits")
        })?;
        let store = &session.space.placement.backend.store;
        let stored = receipt::load_from_store(&**store, self.cache.namespace().receipt(id)).await?;
        let receipt = stored
            .filter(|receipt| receipt.tenant == session.access.tenant().as_str())
            .ok_or_else(|| {
                Error::new(
                    Reason::NotFound,
                    format_args!("the backend has no such receipt: id {id:032x}"),
                )
            })?;
        let space = receipt.space.parse::<SpaceId>().ok();
        // Replaces the standard message, which would disclose the name of a space that the credential does
        // not grant.
        let message = "the credential does not grant purge on all that this purge covered";
        let permitted = require_purge_scope(&session.access, space.as_ref());
        session.count_refusal(permitted.map_err(|error| Error::new(error.reason, message)))?;
        Ok(receipt)
    }

    /// Returns a permit, which counts towards [`MAX_RUNNING_PER_TENANT`] until it is dropped.
    fn acquire_permit(&self, tenant: &TenantId) -> Result<Arc<()>> {
        let mut running = self.running.lock();
        running.retain(|_, permits| permits.strong_count() > 0);
        let permits = running.entry(tenant.clone()).or_default();
        if permits.strong_count() >= MAX_RUNNING_PER_TENANT {
            let message = format_args!(
                "the tenant has {MAX_RUNNING_PER_TENANT} purges running, which is the limit"
            );
            return Err(Error::overloaded(message).retry_after(Duration::from_secs(1)));
        }
        let permit = permits.upgrade().unwrap_or_default();
        *permits = Arc::downgrade(&permit);
        Ok(permit)
    }
}

/// Yields the totals immediately and every [`PROGRESS_INTERVAL`], then the receipt, then an error if the
/// purge is incomplete.
fn stream_progress(
    state: Arc<PurgeState>,
    ended: CancellationToken,
) -> impl Stream<Item = Result<PurgeResponse>> {
    let polled_state = state.clone();
    let ticks = tokio_stream::wrappers::IntervalStream::new({
        let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        ticks
    });
    let running = ticks
        .take_until(ended.cancelled_owned())
        .map(move |_| Ok(build_progress_response(&polled_state.receipt.lock())));
    let final_responses = stream::once(async move {
        let receipt = state.receipt.lock().clone();
        let failure = (!receipt.complete).then(|| {
            let can_retry = state.target.omissions.require_none().is_ok();
            let job = format!("purge {}", receipt.id);
            incomplete_job_error(&job, &receipt.incomplete_reason, can_retry)
        });
        let last = PurgeResponse {
            done: receipt.complete,
            receipt: Some(receipt.clone()),
            ..build_progress_response(&receipt)
        };
        stream::iter([Ok(last)].into_iter().chain(failure.map(Err)))
    });
    running.chain(final_responses.flatten())
}

fn build_progress_response(receipt: &PurgeReceipt) -> PurgeResponse {
    PurgeResponse {
        id: receipt.id.clone(),
        scanned: receipt.scanned,
        deleted: receipt.deleted,
        nodes: receipt.nodes.clone(),
        ..PurgeResponse::default()
    }
}
