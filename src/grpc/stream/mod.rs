//! The `Stream` RPC, which the SDKs use. One [`StreamTask`] serves each stream. See `docs/stream.md`.
//!
//! The task answers L1 hits as it reads a frame (`packed_gets`), and polls all other calls as futures
//! (`calls`), within the limits of `in_flight`. Replies collect in the `outbox`, whose frames go to the
//! transport through a channel of one frame. A call waits in `pending_binds` only while its handle's bind is
//! being authenticated, and the chunks of a large value wait in `uploads`. Frames come from `inbound`, and
//! `memory` says whose share they count against, once `authentication` has succeeded.

mod authentication;
mod calls;
mod handles;
mod in_flight;
mod inbound;
mod memory;
mod outbox;
mod packed_gets;
mod pending_binds;
mod poll_limit;
mod uploads;

use std::{mem::take, pin::pin, sync::Arc, time::Duration};

use bytes::BytesMut;
use futures_util::{FutureExt, StreamExt, future::poll_immediate};
use http::{Request, Response};
use prost::Message;
use tokio::{
    sync::mpsc,
    task::coop,
    time::{Instant, sleep},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, body::Body};

use self::{
    calls::RunningCalls,
    handles::HandleTable,
    inbound::{Inbound, InboundEvent},
    memory::StreamMemory,
    outbox::{OutboundFrame, Outbox},
    pending_binds::{AuthenticatedBind, HandleOperation, PendingBinds},
    uploads::Uploads,
};
use super::{
    connections::AUTHENTICATION_TIMEOUT, context::ConnectionContext, credentials,
    framing::build_streaming_response, operations::Operation, pauses::PauseSignal,
    rpc::estimate_header_bytes, status::to_status_code,
};
use crate::{
    cache::Cache,
    l1::LOOKUP_BATCH_SIZE,
    model::{BootInstant, Error, Reason, Result},
    proto::StreamRequest,
    runtime::{
        MemoryPermit, Priority,
        coop::{YieldBudget, yield_to_runtime},
    },
    tracking::NearCaches,
};

const PROTOCOL_VERSION: u32 = 1;
/// A stream that owes a reply sends a frame within two of these, so that its client can tell a slow call from a
/// frozen replica.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(200);
/// The work that a stream does before it yields, in units of one L1 hit: about 100 µs.
const WORK_PER_YIELD: usize = 512;
/// The work of starting one call, in the same unit.
const CALL_COST: usize = 8;
/// The work of polling one call, in the same unit.
const POLL_COST: usize = 4;
/// The most inbound frames that are processed while a small outbound frame is delayed.
const MAX_COALESCED_FRAMES: usize = 4;
/// An inbound frame with more calls than this does not delay an outbound frame.
const MAX_COALESCED_CALLS: usize = 64;
/// The initial capacity of the buffer that holds the keys of L1 misses.
const MISSED_KEY_BUFFER_BYTES: usize = 1 << 10;
/// The most of its capacity that the buffer for stored keys keeps between frames.
const MAX_IDLE_KEY_BUFFER_BYTES: usize = 4 << 10;
/// The estimated memory of an idle stream: its two tasks, their buffers and its HTTP/2 state.
const STREAM_BYTES: usize = 16 << 10;
/// How often a stream checks that it has authenticated, and frees the tracked keys that have expired.
const MAINTENANCE_INTERVAL: Duration = AUTHENTICATION_TIMEOUT;

type FrameSender = mpsc::Sender<Result<OutboundFrame, Status>>;

/// Spawns the stream's task, and responds with its outbound frames.
pub fn start(connection: Arc<ConnectionContext>, request: Request<Body>) -> Result<Response<Body>> {
    let (context, (parts, body)) = (connection.service, request.into_parts());
    let credentials = credentials::extract_credentials(&parts.headers, &connection.peer)?;
    let memory = Arc::new(StreamMemory::new(connection.clone()));
    let idle_bytes = STREAM_BYTES + estimate_header_bytes(&parts.headers);
    let (sender, outbound) = mpsc::channel(1);

    let task = StreamTask {
        permit: memory.reserve(idle_bytes, Priority::Normal)?,
        idle_bytes,
        is_permit_authenticated: false,
        inbound: Inbound::new(body, memory.clone()),
        sender,
        handles: HandleTable::new(context, memory.clone(), credentials),
        pending_binds: PendingBinds::default(),
        near_caches: context.cache.create_near_caches(),
        calls: RunningCalls::new(context),
        uploads: Uploads::default(),
        outbox: Outbox::new(PROTOCOL_VERSION, memory.clone()),
        memory,
        cache: context.cache.clone(),
        key_buffer: Vec::new(),
        missed_keys: BytesMut::with_capacity(MISSED_KEY_BUFFER_BYTES),
        yield_budget: YieldBudget::new(WORK_PER_YIELD),
        pause_signal: context.pause_detector.subscribe(),
        is_receiving: true,
        is_authentication_overdue: false,
    };
    context.cache.spawn_detached(task.run(connection));
    let frames = ReceiverStream::new(outbound).map(|frame| frame.map(OutboundFrame::encode));
    Ok(build_streaming_response(frames))
}

fn is_large_frame(frame: &StreamRequest) -> bool {
    let gets = frame.gets.as_ref().map_or(0, |gets| gets.ids.len());
    gets + frame.calls.len() + frame.binds.len() > MAX_COALESCED_CALLS || !frame.chunks.is_empty()
}

struct StreamTask {
    inbound: Inbound,
    sender: FrameSender,
    memory: Arc<StreamMemory>,
    /// Counts `idle_bytes`, `pending_binds` and the table of `uploads`.
    permit: MemoryPermit,
    idle_bytes: usize,
    is_permit_authenticated: bool,
    handles: HandleTable,
    pending_binds: PendingBinds,
    near_caches: NearCaches,
    calls: RunningCalls,
    uploads: Uploads,
    outbox: Outbox,
    cache: Arc<Cache>,
    /// A reusable buffer for the stored keys of one batch of L1 lookups.
    key_buffer: Vec<u8>,
    missed_keys: BytesMut,
    yield_budget: YieldBudget,
    pause_signal: PauseSignal,
    /// False once the client has closed its side of the stream.
    is_receiving: bool,
    is_authentication_overdue: bool,
}

impl StreamTask {
    async fn run(mut self, connection: Arc<ConnectionContext>) {
        let sender = self.sender.clone();
        if let Err(status) = self.run_event_loop(&sender, &connection).await {
            // Send from another task, so that a client that does not read cannot delay its unfinished writes.
            tokio::spawn(async move { sender.send(Err(status)).await });
        }
        drop((self.near_caches, self.inbound, self.outbox, self.uploads));
        self.calls.finish_writes().await;
    }

    async fn run_event_loop(
        &mut self,
        sender: &FrameSender,
        connection: &ConnectionContext,
    ) -> Result<(), Status> {
        let mut go_away_signals = pin!(
            (connection.service.drain)
                .run_until_cancelled(connection.go_away.cancelled())
                .fuse()
        );
        let mut maintenance_timer = pin!(sleep(MAINTENANCE_INTERVAL));
        let mut reloads = pin!(self.handles.subscribe_to_reloads());
        let mut client_disconnected = pin!(sender.closed());
        let mut pause = pin!(self.pause_signal.clone().wait_for_pause());
        let mut keepalive_timer = pin!(sleep(KEEPALIVE_INTERVAL));
        let mut has_sent_frame = false;

        while self.is_receiving || self.has_unfinished_calls() || !self.outbox.is_empty() {
            let owes_reply = self.has_unfinished_calls() || !self.uploads.is_empty();
            let may_receive = self.may_receive();
            if !may_receive {
                self.inbound.reserve_window()?;
            }
            tokio::select! {
                // Poll calls before sending, so that all the results that are ready share a frame.
                biased;
                poll_count = self.calls.make_progress(&mut self.outbox, &self.near_caches) => {
                    self.yield_budget.spend(poll_count * POLL_COST);
                }
                () = self.near_caches.wait_for_drops() => self.outbox.request_flush(),
                permit = sender.reserve(), if !self.outbox.is_empty() => match permit {
                    Ok(permit) => {
                        let deferred_event = self.coalesce_replies().await;
                        permit.send(Ok(self.take_next_frame()));
                        has_sent_frame = true;
                        if let Some(event) = deferred_event? {
                            self.process_event(event).await?;
                        }
                    }
                    Err(_) => break,
                },
                _ = reloads.next() => self.rebind_outdated_handles(),
                Some((authenticated, operations)) = self.pending_binds.wait_for_next(),
                    if !self.pending_binds.is_empty() => {
                    self.pause_signal.check_not_paused()?;
                    // The latency of the calls that were queued behind the bind counts from here.
                    self.calls.frame_received_at = BootInstant::now();
                    self.complete_bind(authenticated, operations);
                }
                _ = &mut go_away_signals => self.outbox.push_go_away(),
                () = &mut keepalive_timer, if owes_reply => {
                    if !take(&mut has_sent_frame) {
                        self.outbox.request_flush();
                    }
                    keepalive_timer.as_mut().reset(Instant::now() + KEEPALIVE_INTERVAL);
                }
                () = &mut maintenance_timer => {
                    self.run_maintenance()?;
                    maintenance_timer.as_mut().reset(Instant::now() + MAINTENANCE_INTERVAL);
                }
                event = self.inbound.receive(), if may_receive => self.process_event(event?).await?,
                status = &mut pause => return Err(status),
                () = &mut client_disconnected => break,
            }
            self.update_memory()?;
            if self.yield_budget.is_exhausted() {
                self.yield_to_runtime().await;
            } else {
                coop::consume_budget().await;
            }
        }
        Ok(())
    }

    /// Counts what the stream's queues hold now. Fails, which ends the stream, if there is no memory for that.
    fn update_memory(&mut self) -> Result<()> {
        let bytes = self.idle_bytes
            + self.pending_binds.estimate_bytes()
            + self.uploads.estimate_table_bytes();
        if !self.is_permit_authenticated && self.memory.is_authenticated() {
            self.permit = self.memory.reserve(bytes, Priority::High)?;
            self.is_permit_authenticated = true;
        }
        self.permit.resize(bytes, Priority::High)?;
        self.outbox.check_memory()
    }

    /// A stream that has not authenticated is sent `go_away` at the first call, and ends at the second.
    fn run_maintenance(&mut self) -> Result<()> {
        self.near_caches.flush_expired_handles(BootInstant::now());
        if self.memory.is_authenticated() {
            return Ok(());
        }
        if std::mem::replace(&mut self.is_authentication_overdue, true) {
            let message = format_args!("no bind succeeded within {:?}", 2 * MAINTENANCE_INTERVAL);
            return Err(Error::new(Reason::CredentialMissing, message));
        }
        self.outbox.push_go_away();
        Ok(())
    }

    fn has_unfinished_calls(&self) -> bool {
        !self.pending_binds.is_empty() || !self.calls.is_empty()
    }

    /// Backpressure: the next frame is not read while any of the stream's queues is full.
    fn may_receive(&self) -> bool {
        self.is_receiving
            && self.outbox.has_capacity()
            && self.calls.has_capacity()
            && self.pending_binds.has_capacity()
    }

    /// Adds more replies to a small outbound frame, because a frame costs both sides as much as dozens of
    /// calls. Processes the inbound frames that have already arrived, and yields once so that new calls can
    /// finish.
    ///
    /// Returns an inbound event that would delay the outbound frame for too long. The caller must process it.
    async fn coalesce_replies(&mut self) -> Result<Option<InboundEvent>, Status> {
        for _ in 0..MAX_COALESCED_FRAMES {
            if !self.outbox.is_small() || !self.may_receive() {
                break;
            }
            let Some(event) = poll_immediate(self.inbound.receive()).await else {
                break;
            };
            match event? {
                // Not `process_event`: it can wait to send, and the caller holds the channel's only slot.
                InboundEvent::Frame(frame, _permit) if !is_large_frame(&frame) => {
                    self.process_frame(frame, false).await?;
                }
                event => return Ok(Some(event)),
            }
        }
        if self.calls.take_started() && self.outbox.is_small() {
            self.poll_calls_and_yield().await;
            self.poll_calls_once().await;
        }
        Ok(None)
    }

    async fn process_event(&mut self, event: InboundEvent) -> Result<(), Status> {
        match event {
            InboundEvent::Frame(frame, _permit) => self.process_frame(frame, true).await?,
            InboundEvent::AuthenticationRequired(binds) => self.authenticate_stream(binds).await?,
            InboundEvent::End => self.is_receiving = false,
        }
        Ok(())
    }

    /// Processes one inbound frame in the order of its fields. With `may_send`, it pauses while the client is not
    /// reading.
    async fn process_frame(&mut self, frame: StreamRequest, may_send: bool) -> Result<(), Status> {
        self.pause_signal.check_not_paused()?;
        self.calls.frame_received_at = BootInstant::now();
        self.rebind_outdated_handles();
        for handle in frame.unbinds {
            self.apply_operation(handle, HandleOperation::Unbind);
        }
        for bind in frame.binds {
            self.prepare_for_batch(may_send).await?;
            self.yield_budget.spend(CALL_COST);
            let reply_slot = Some(self.pending_binds.reserve_reply_slot());
            self.apply_operation(bind.handle, HandleOperation::Bind { bind, reply_slot });
        }
        if !frame.chunks.is_empty() {
            // Chunks are stored only on an authenticated stream.
            self.wait_for_pending_binds().await?;
        }
        for chunk in frame.chunks {
            self.uploads.add_chunk(chunk, &self.memory)?;
            self.update_memory()?;
        }
        if let Some(gets) = frame.gets {
            self.process_packed_gets(&gets, may_send).await?;
        }
        let mut calls = frame.calls.into_iter();
        while calls.len() > 0 {
            self.prepare_for_batch(may_send).await?;
            self.prefetch_entries(&calls.as_slice()[..calls.len().min(LOOKUP_BATCH_SIZE)]);
            for call in calls.by_ref().take(LOOKUP_BATCH_SIZE) {
                self.yield_budget.spend(CALL_COST);
                self.apply_operation(call.handle, HandleOperation::Call(call));
            }
        }
        if self.key_buffer.capacity() > MAX_IDLE_KEY_BUFFER_BYTES {
            self.key_buffer = Vec::new();
        }
        if frame.drops_applied != 0 {
            self.near_caches.confirm_drops(frame.drops_applied);
        }
        if frame.lease_request != 0 {
            self.outbox.request_lease(frame.lease_request);
        }
        if frame.release_lease {
            self.near_caches.release_lease();
        }
        Ok(())
    }

    /// Runs before each batch of a frame's items. One frame can have a million, so the limits that apply between
    /// frames apply here too.
    async fn prepare_for_batch(&mut self, may_send: bool) -> Result<(), Status> {
        // Without this, a client that sends continuously would occupy the thread.
        if self.yield_budget.is_exhausted() {
            self.poll_calls_and_yield().await;
        }
        if may_send && !self.outbox.has_capacity() {
            Box::pin(self.send_backlog()).await?;
        }
        Ok(self.update_memory()?)
    }

    /// Sends frames until the outbox has capacity. The calls that have started keep running.
    async fn send_backlog(&mut self) -> Result<(), Status> {
        self.inbound.reserve_window()?;
        let sender = self.sender.clone();
        while !self.outbox.has_capacity() {
            tokio::select! {
                biased;
                slot = sender.reserve() => {
                    let slot = slot.map_err(|_| Status::cancelled("the client disconnected"))?;
                    slot.send(Ok(self.take_next_frame()));
                }
                _ = self.calls.make_progress(&mut self.outbox, &self.near_caches) => {
                    self.yield_to_runtime().await;
                }
            }
            self.outbox.check_memory()?;
        }
        // The wait may have been long.
        self.pause_signal.check_not_paused()?;
        self.rebind_outdated_handles();
        Ok(())
    }

    fn take_next_frame(&mut self) -> OutboundFrame {
        // The frame can push a value, which a credential that was just revoked must not get.
        self.rebind_outdated_handles();
        self.outbox.take_next_frame(&self.near_caches)
    }

    async fn poll_calls_and_yield(&mut self) {
        // Poll first: a new call sends its command on its first poll, and should not wait for the yield.
        self.poll_calls_once().await;
        self.yield_to_runtime().await;
    }

    async fn poll_calls_once(&mut self) {
        let progress = self
            .calls
            .make_progress(&mut self.outbox, &self.near_caches);
        poll_immediate(progress).await;
    }

    async fn yield_to_runtime(&mut self) {
        self.yield_budget.reset();
        yield_to_runtime().await;
    }

    /// Binds every handle again after a revocation or a configuration reload.
    fn rebind_outdated_handles(&mut self) {
        for bind in self.handles.take_outdated() {
            self.apply_operation(
                bind.handle,
                HandleOperation::Bind {
                    bind,
                    reply_slot: None,
                },
            );
        }
    }

    /// Applies `operation` to `handle`, or queues it if the handle's bind is pending.
    fn apply_operation(&mut self, handle: u32, operation: HandleOperation) {
        match self.pending_binds.enqueue_if_pending(handle, operation) {
            None => {}
            Some(HandleOperation::Unbind) => self.handles.unbind(handle, &mut self.near_caches),
            Some(HandleOperation::Bind { bind, reply_slot }) => {
                let bytes = bind.encoded_len();
                match self.pending_binds.start_authentication(
                    handle,
                    bytes,
                    self.handles.authenticate(bind, reply_slot),
                ) {
                    Some(authenticated) => self.complete_bind(authenticated, Vec::new()),
                    None => self.handles.unbind(handle, &mut self.near_caches),
                }
            }
            Some(HandleOperation::Call(mut call)) => {
                let operation = Operation::from_request(call.request.as_ref());
                let upload_result = self.uploads.prepend_chunks(&mut call);
                let start_result = self.handles.get_session(handle).and_then(|session| {
                    upload_result?;
                    self.calls
                        .start(call.id, handle, session, call.request, &call.traceparent)
                });
                if let Err(error) = start_result {
                    self.reject_call(call.id, operation, error);
                }
            }
        }
    }

    fn reject_call(&mut self, id: u64, operation: Operation, error: Error) {
        self.calls
            .record_answered(operation, to_status_code(error.reason), 1);
        self.outbox.push_failure(id, error, &self.near_caches);
    }

    /// Completes a bind, and then applies the `operations` that were queued behind it.
    fn complete_bind(
        &mut self,
        authenticated: AuthenticatedBind,
        operations: Vec<HandleOperation>,
    ) {
        let (handle, reply_slot) = (authenticated.bind.handle, authenticated.reply_slot);
        let bound = self.handles.bind(authenticated, &mut self.near_caches);
        if let Ok(session) = self.handles.get_session(handle) {
            self.calls.limits.record_tenant(session.access.tenant());
        }
        if let Some(index) = reply_slot {
            for bound in self.pending_binds.fill_reply_slot(index, bound) {
                self.outbox.push_bound(bound, &self.near_caches);
            }
        }
        for operation in operations {
            self.apply_operation(handle, operation);
        }
    }
}
