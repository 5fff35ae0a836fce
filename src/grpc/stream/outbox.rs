//! Builds a stream's outbound frames from replies, near-cache invalidations and leases.

use std::{collections::VecDeque, mem::take, sync::Arc};

use bytes::Bytes;
use prost::Message;
use smallvec::SmallVec;
use tonic::Code;

use super::{in_flight::CallSize, memory::StreamMemory};
use crate::{
    cache::{Answer, Session},
    grpc::{
        framing::{EncodedMessage, MessageEncoder},
        operations::Operation,
        status::to_status_code,
    },
    l1::{Entry, LOOKUP_BATCH_SIZE},
    model::{BootInstant, Error, Result},
    proto::{reply::Response, *},
    runtime::{MemoryPermit, Priority},
    tracking::{Delivery, MAX_NEAR_VALUE_BYTES, NearCaches, QueuedDrop},
};

/// A larger value is sent in chunks of this size. Equal to the near cache's limit, so a chunked value is never
/// near-cached.
const CHUNK_BYTES: usize = MAX_NEAR_VALUE_BYTES;
/// A frame is closed at this size, so that the client can process it while the next is built.
const TARGET_FRAME_BYTES: usize = 256 << 10;
/// Above this many unsent bytes the client is not reading. Its calls are then not processed either.
const MAX_BACKLOG_BYTES: usize = 4 << 20;
/// The same limit while over a quarter of the pool for calls is in use.
const MIN_BACKLOG_BYTES: usize = 2 * CHUNK_BYTES;
/// The open frame's memory is reserved in steps of at least this, so that most replies need no atomic operation.
const RESERVATION_STEP_BYTES: usize = 8 << 10;
/// The numbers of `StreamResponse.chunks` and `Chunk.data`.
const CHUNKS_FIELD: u32 = 5;
const CHUNK_DATA_FIELD: u32 = 2;
/// The numbers of `StreamResponse.values` and `PackedValues.values`.
const VALUES_FIELD: u32 = 6;
const PACKED_DATA_FIELD: u32 = 4;
/// From this size, a frame's packed values are sent from their own buffer. That costs an HTTP/2 frame, and saves a copy.
const MIN_SHARED_PACKED_BYTES: usize = 16 << 10;
/// Below this many unsent bytes, a frame is worth delaying for more replies.
const SMALL_BACKLOG_BYTES: usize = 32 << 10;
/// Packing copies the value, so a larger one is sent as a `Reply`, which shares its buffer.
const MAX_PACKED_VALUE_BYTES: usize = 32 << 10;
/// The memory of a packed value, excluding its contents.
const PACKED_OVERHEAD_BYTES: usize = 16;

/// A call's result, before it is added to a frame.
pub struct CallResult {
    id: u64,
    pub handle: u32,
    response: Response,
    candidate: Option<NearCacheCandidate>,
    may_pack: bool,
    pub size: CallSize,
    tenant_hash: u64,
    pub start: CallStart,
}

/// What the call metrics need from the start of a call.
#[derive(Clone, Copy)]
pub struct CallStart {
    pub operation: Operation,
    pub received_at: BootInstant,
}

/// A value that the client's near cache may store. That is decided when its frame is closed.
struct NearCacheCandidate {
    handle: u32,
    session: Arc<Session>,
    entry: Arc<Entry>,
    delivery: Delivery,
}

/// The index of a reply in the open frame.
enum ReplyIndex {
    Packed(usize),
    Reply(usize),
}

impl CallResult {
    pub fn new<T>(
        id: u64,
        handle: u32,
        start: CallStart,
        session: &Arc<Session>,
        size: CallSize,
        answer: Result<Answer<T>>,
        variant: fn(T) -> Response,
    ) -> Self {
        let (response, entry) = match answer {
            Ok(answer) => (variant(answer.response), answer.entry),
            Err(error) => (Response::Failure(error.into()), None),
        };
        let entry =
            entry.filter(|it| session.has_near_cache() && it.value.len() <= MAX_NEAR_VALUE_BYTES);
        Self {
            id,
            handle,
            response,
            candidate: entry.map(|entry| NearCacheCandidate {
                handle,
                session: session.clone(),
                entry,
                delivery: match size.is_write {
                    true => Delivery::WriteReply,
                    false => Delivery::ReadReply,
                },
            }),
            may_pack: false,
            size,
            tenant_hash: session.access.tenant().compute_hash(),
            start,
        }
    }

    pub fn allow_packing(mut self) -> Self {
        self.may_pack = true;
        self
    }
}

/// A closed frame, with the permits that count it until it has been sent.
#[derive(Default)]
pub struct OutboundFrame {
    frame: StreamResponse,
    /// Not in `frame`, so that its data is not copied.
    chunk: Option<Chunk>,
    permits: Permits,
    /// The values in `frame` that `permits` do not count yet, and that encoding copies.
    shared_bytes: usize,
}

type Permits = SmallVec<MemoryPermit, 1>;

impl OutboundFrame {
    pub fn encode(mut self) -> EncodedMessage {
        let packed = (self.frame.values).take_if(|it| it.values.len() >= MIN_SHARED_PACKED_BYTES);
        let column_bytes = (packed.as_ref()).map_or(0, |it| it.encoded_len() - it.values.len());
        let mut encoder = MessageEncoder::with_capacity(self.frame.encoded_len() + column_bytes);
        encoder.push_fields(&self.frame);
        if let Some(mut packed) = packed {
            let data = take(&mut packed.values);
            encoder.push_nested_message(VALUES_FIELD, &packed, (PACKED_DATA_FIELD, data));
        }
        if let Some(mut chunk) = self.chunk {
            let data = take(&mut chunk.data);
            encoder.push_nested_message(CHUNKS_FIELD, &chunk, (CHUNK_DATA_FIELD, data));
        }
        encoder.finish_message(self.permits)
    }
}

/// The open frame collects replies until the transport can take it, which batches them without a timer.
///
/// A read whose value has no memory is answered with a failure. Every other item must be sent, so if it has no
/// memory the stream ends: see [`Self::check_memory`].
pub struct Outbox {
    memory: Arc<StreamMemory>,
    memory_error: Option<Error>,

    open_frame: StreamResponse,
    open_bytes: usize,
    open_permits: Permits,
    /// The values in the open frame that have permits of their own.
    shared_bytes: usize,
    /// The sum of `open_permits` and `shared_bytes`.
    reserved_bytes: usize,
    packed: PackedValues,
    packed_values: Vec<u8>,
    /// The count and the bytes of the last frame's packed values. The next batch is likely to be of that size.
    last_packed_size: (usize, usize),
    /// The same for the replies of the last frame that had any.
    last_reply_count: usize,
    candidates: Vec<(ReplyIndex, NearCacheCandidate)>,
    lease_request: u64,

    closed_frames: VecDeque<(OutboundFrame, usize)>,
    /// Replies with a value above [`CHUNK_BYTES`], each with the part of the value that is still unsent.
    chunked_replies: VecDeque<(Reply, Bytes)>,
    backlog_bytes: usize,
    is_chunk_next: bool,
}

impl Outbox {
    pub fn new(protocol_version: u32, memory: Arc<StreamMemory>) -> Self {
        let mut outbox = Self {
            memory,
            memory_error: None,
            open_frame: StreamResponse::default(),
            open_bytes: 0,
            open_permits: Permits::new(),
            shared_bytes: 0,
            reserved_bytes: 0,
            packed: PackedValues::default(),
            packed_values: Vec::new(),
            last_packed_size: (0, 0),
            last_reply_count: 0,
            candidates: Vec::new(),
            lease_request: 0,
            closed_frames: VecDeque::new(),
            chunked_replies: VecDeque::new(),
            backlog_bytes: 0,
            is_chunk_next: false,
        };
        outbox.open_frame.protocol_version = protocol_version;
        outbox.request_flush();
        outbox
    }

    pub fn is_empty(&self) -> bool {
        self.open_bytes == 0 && self.closed_frames.is_empty() && self.chunked_replies.is_empty()
    }

    pub fn has_capacity(&self) -> bool {
        // A large value counts as one chunk, so that a single one does not stop the stream from being read.
        let pool = self.memory.get_call_pool();
        self.backlog_bytes < MIN_BACKLOG_BYTES
            || (self.backlog_bytes < MAX_BACKLOG_BYTES
                && pool.get_used_bytes() < pool.get_limit() / 4)
    }

    /// Fails if an item that must be sent had no memory.
    pub fn check_memory(&self) -> Result<()> {
        self.memory_error.clone().map_or(Ok(()), Err)
    }

    pub fn is_small(&self) -> bool {
        self.backlog_bytes + self.open_bytes < SMALL_BACKLOG_BYTES
    }

    /// Makes the open frame count as non-empty, so that it is sent even without a reply.
    pub fn request_flush(&mut self) {
        self.open_bytes += 1;
    }

    pub fn push_go_away(&mut self) {
        self.open_frame.go_away = true;
        self.request_flush();
    }

    pub fn request_lease(&mut self, id: u64) {
        self.lease_request = id;
        self.request_flush();
    }

    pub fn push_bound(&mut self, bound: Bound, near_caches: &NearCaches) {
        let bytes = size_of::<Bound>() + bound.encoded_len();
        self.open_frame.bound.push(bound);
        self.add_open_bytes(bytes, near_caches);
    }

    /// Returns the status of the reply.
    pub fn push_failure(&mut self, id: u64, error: Error, near_caches: &NearCaches) -> Code {
        let code = to_status_code(error.reason);
        self.push_reply(id, Response::Failure(error.into()), None, near_caches);
        code
    }

    pub fn push_hit(
        &mut self,
        id: u64,
        handle: u32,
        session: &Arc<Session>,
        entry: Arc<Entry>,
        near_caches: &NearCaches,
    ) -> Code {
        let candidate = session.has_near_cache().then(|| NearCacheCandidate {
            handle,
            session: session.clone(),
            entry: entry.clone(),
            delivery: Delivery::ReadReply,
        });
        let value_bytes = entry.value.len();
        // The usual case needs no response, and seldom the tenant's hash.
        if value_bytes <= MAX_PACKED_VALUE_BYTES {
            let get_tenant_hash = || session.access.tenant().compute_hash();
            if let Err(error) = self.reserve_value(value_bytes, get_tenant_hash, Priority::Normal) {
                return self.push_failure(id, error, near_caches);
            }
            self.push_packed(id, Some(&entry.value), candidate, near_caches);
            return Code::Ok;
        }
        let (operation, received_at) = (Operation::Get, BootInstant::now());
        let result = CallResult {
            id,
            handle,
            response: Response::Get(entry.to_response(received_at, false)),
            candidate,
            may_pack: true,
            size: CallSize::default(),
            start: CallStart {
                operation,
                received_at,
            },
            tenant_hash: session.access.tenant().compute_hash(),
        };
        self.push_result(result, near_caches)
    }

    /// Returns the status of the reply, which is a refusal if there is no memory for the result.
    pub fn push_result(&mut self, mut result: CallResult, near_caches: &NearCaches) -> Code {
        if let Err(error) = self.reserve_result(&mut result) {
            let error = match result.size.is_write {
                true => error.into_unknown(),
                false => error,
            };
            return self.push_failure(result.id, error, near_caches);
        }
        let code = match &result.response {
            Response::Failure(failure) => Code::from_i32(failure.code),
            _ => Code::Ok,
        };
        let CallResult { id, candidate, .. } = result;
        match result.response {
            Response::Get(get)
                if result.may_pack && !get.stale && get.value.len() <= MAX_PACKED_VALUE_BYTES =>
            {
                self.push_packed(id, get.found.then_some(&get.value), candidate, near_caches);
            }
            response => self.push_reply(id, response, candidate, near_caches),
        }
        code
    }

    /// Counts what the result has read against its tenant. A write has been applied, so its result has priority.
    fn reserve_result(&mut self, result: &mut CallResult) -> Result<()> {
        let priority = match result.size.is_write {
            true => Priority::High,
            false => Priority::Normal,
        };
        let (pool, tenant_hash) = (self.memory.get_call_pool(), result.tenant_hash);
        let bytes = match result.response.value_mut() {
            Some(value) if value.len() > MAX_PACKED_VALUE_BYTES => {
                *value = pool.share_value(tenant_hash, take(value), priority)?;
                if value.len() <= CHUNK_BYTES {
                    self.reserved_bytes += value.len();
                    self.shared_bytes += value.len();
                }
                return Ok(());
            }
            Some(value) => value.len(),
            None if result.size.is_write => return Ok(()),
            None => result.response.encoded_len(),
        };
        self.reserve_value(bytes, || tenant_hash, priority)
    }

    /// Makes the open frame's permits cover a value of `value_bytes` that is copied into it.
    fn reserve_value(
        &mut self,
        value_bytes: usize,
        get_tenant_hash: impl FnOnce() -> u64,
        priority: Priority,
    ) -> Result<()> {
        let bytes = PACKED_OVERHEAD_BYTES + value_bytes;
        if self.open_bytes + bytes > self.reserved_bytes {
            let (pool, bytes) = (
                self.memory.get_call_pool(),
                bytes.max(RESERVATION_STEP_BYTES),
            );
            self.add_permit(pool.reserve(get_tenant_hash(), bytes, priority)?);
        }
        Ok(())
    }

    fn add_permit(&mut self, permit: MemoryPermit) {
        self.reserved_bytes += permit.get_bytes();
        self.open_permits.push(permit);
    }

    /// Reserves what the open frame lacks for its items, and for `extra_bytes`.
    fn reserve_open_frame(&mut self, extra_bytes: usize) {
        let missing_bytes = (self.open_bytes + extra_bytes).saturating_sub(self.reserved_bytes);
        if missing_bytes > 0
            && let Some(permit) =
                self.reserve_or_record_error(missing_bytes.max(RESERVATION_STEP_BYTES))
        {
            self.add_permit(permit);
        }
    }

    fn reserve_or_record_error(&mut self, bytes: usize) -> Option<MemoryPermit> {
        let reserved = self.memory.reserve(bytes, Priority::High);
        reserved
            .map_err(|error| self.memory_error = Some(error))
            .ok()
    }

    /// Returns the next frame to send. Chunks alternate with other frames, so that a large value does not delay
    /// small replies.
    pub fn take_next_frame(&mut self, near_caches: &NearCaches) -> OutboundFrame {
        self.is_chunk_next = !self.is_chunk_next;
        let has_only_chunks = self.open_bytes == 0 && self.closed_frames.is_empty();
        if (self.is_chunk_next || has_only_chunks)
            && let Some(frame) = self.take_next_chunk()
        {
            return frame;
        }
        if self.closed_frames.is_empty() {
            self.close_frame(near_caches);
        }
        let (mut frame, bytes) = self.closed_frames.pop_front().unwrap_or_default();
        self.backlog_bytes -= bytes;
        if frame.shared_bytes > 0 {
            let permit = self.reserve_or_record_error(frame.shared_bytes);
            frame.permits.extend(permit);
        }
        frame
    }

    fn push_packed(
        &mut self,
        id: u64,
        value: Option<&[u8]>,
        candidate: Option<NearCacheCandidate>,
        near_caches: &NearCaches,
    ) {
        if self.packed.ids.is_empty() {
            let (count, bytes) = self.last_packed_size;
            self.packed.ids.reserve(count);
            self.packed.lengths.reserve(count);
            self.packed_values.reserve(bytes);
        }
        let reply_index = ReplyIndex::Packed(self.packed.ids.len());
        self.candidates
            .extend(candidate.map(|candidate| (reply_index, candidate)));
        self.packed.ids.push(id);
        self.packed
            .lengths
            .push(value.map_or(0, |value| value.len() as u32 + 1));
        let value = value.unwrap_or_default();
        self.packed_values.extend_from_slice(value);
        self.add_open_bytes(PACKED_OVERHEAD_BYTES + value.len(), near_caches);
    }

    fn push_reply(
        &mut self,
        id: u64,
        mut response: Response,
        candidate: Option<NearCacheCandidate>,
        near_caches: &NearCaches,
    ) {
        let large_value = response
            .value_mut()
            .filter(|value| value.len() > CHUNK_BYTES)
            .map(take);
        let reply = Reply {
            id,
            near_ms: 0,
            response: Some(response),
        };
        if let Some(value) = large_value {
            self.backlog_bytes += CHUNK_BYTES;
            return self.chunked_replies.push_back((reply, value));
        }
        let reply_index = ReplyIndex::Reply(self.open_frame.replies.len());
        // A candidate keeps its value allocated, and the reply to a write does not contain that.
        let candidate_bytes = candidate.as_ref().map_or(0, |it| it.entry.value.len());
        self.candidates
            .extend(candidate.map(|candidate| (reply_index, candidate)));
        let bytes = size_of::<Reply>() + reply.encoded_len().max(candidate_bytes);
        if self.open_frame.replies.is_empty() {
            self.open_frame.replies.reserve(self.last_reply_count);
        }
        self.open_frame.replies.push(reply);
        self.add_open_bytes(bytes, near_caches);
    }

    fn add_open_bytes(&mut self, bytes: usize, near_caches: &NearCaches) {
        self.open_bytes += bytes;
        self.reserve_open_frame(0);
        if self.open_bytes >= TARGET_FRAME_BYTES {
            self.close_frame(near_caches);
        }
    }

    /// Completes the open frame and queues it. The order of the steps means that the client's near cache needs
    /// no guard against races:
    /// 1. The lease is computed first, so every invalidation from before it is in this frame or an earlier one.
    /// 2. The pending invalidations are taken. The client applies them before the frame's values.
    /// 3. Values are admitted after that, pushed ones too, so any later invalidation of them is in a later frame.
    fn close_frame(&mut self, near_caches: &NearCaches) {
        let mut frame = take(&mut self.open_frame);
        let now = BootInstant::now();
        if let id @ 1.. = take(&mut self.lease_request) {
            frame.lease = Some(near_caches.grant_lease(id, now));
        }

        let (drops, sequence) = near_caches.take_drops();
        frame.drop_sequence = sequence;
        let drops = Vec::from_iter(
            drops
                .into_iter()
                .map(|queued| self.build_drop(queued, near_caches, now)),
        );
        let count_bytes = |drop: &Drop| size_of::<Drop>() + drop.key.len();
        // The permits go with the last frame, and so outlast the frames of drops before it.
        let extra_bytes = size_of::<OutboundFrame>() + drops.iter().map(count_bytes).sum::<usize>();
        self.reserve_open_frame(extra_bytes);
        let unused_bytes =
            take(&mut self.reserved_bytes).saturating_sub(self.open_bytes + extra_bytes);
        if let Some(permit) = self.open_permits.last_mut() {
            permit.shrink(unused_bytes.min(permit.get_bytes()));
        }
        let mut drop_bytes = 0;
        for drop in drops {
            drop_bytes += count_bytes(&drop);
            frame.drops.push(drop);
            if drop_bytes >= TARGET_FRAME_BYTES {
                let drops = take(&mut frame.drops);
                let mut drops_frame = OutboundFrame::default();
                drops_frame.frame.drops = drops;
                self.enqueue_frame(drops_frame, take(&mut drop_bytes));
            }
        }

        let mut packed = take(&mut self.packed);
        for (
            reply_index,
            NearCacheCandidate {
                handle,
                session,
                entry,
                delivery,
            },
        ) in self.candidates.drain(..)
        {
            let near_ms = session.admit_to_near_cache(near_caches, handle, &entry, delivery, now);
            match reply_index {
                ReplyIndex::Reply(index) => frame.replies[index].near_ms = near_ms,
                ReplyIndex::Packed(index) => {
                    packed.near_ms.resize(packed.ids.len(), 0);
                    packed.near_ms[index] = near_ms;
                }
            }
        }
        if !packed.ids.is_empty() {
            self.last_packed_size = (packed.ids.len(), self.packed_values.len());
            packed.values = take(&mut self.packed_values).into();
            frame.values = Some(packed);
        }
        if !frame.replies.is_empty() {
            self.last_reply_count = frame.replies.len();
        }
        self.candidates.shrink_to(LOOKUP_BATCH_SIZE);
        let frame = OutboundFrame {
            frame,
            chunk: None,
            permits: take(&mut self.open_permits),
            shared_bytes: take(&mut self.shared_bytes),
        };
        let bytes = take(&mut self.open_bytes);
        self.enqueue_frame(frame, bytes + drop_bytes);
    }

    /// The drop gets its key's new value, unless the frame is full or the tenant has no memory for that.
    fn build_drop(
        &mut self,
        queued: QueuedDrop,
        near_caches: &NearCaches,
        now: BootInstant,
    ) -> Drop {
        let mut drop = Drop {
            handle: queued.handle_id,
            key: queued.key,
            ..Drop::default()
        };
        if let Some(entry) = queued.new_entry.upgrade()
            && self.open_bytes < TARGET_FRAME_BYTES
            && let Some(tenant) = entry.get_tenant()
            && (self.reserve_value(
                entry.value.len(),
                || tenant.id.compute_hash(),
                Priority::Normal,
            ))
            .is_ok()
        {
            near_caches.push_entry(&mut drop, &entry, now);
            self.open_bytes += drop.value.len();
        }
        drop
    }

    fn enqueue_frame(&mut self, frame: OutboundFrame, bytes: usize) {
        self.backlog_bytes += bytes;
        self.closed_frames.push_back((frame, bytes));
    }

    fn take_next_chunk(&mut self) -> Option<OutboundFrame> {
        let (reply, value) = self.chunked_replies.front_mut()?;
        let chunk = Chunk {
            id: reply.id,
            data: value.split_to(CHUNK_BYTES.min(value.len())),
        };
        let completed = self
            .chunked_replies
            .pop_front_if(|(_, value)| value.is_empty());
        self.backlog_bytes -= completed.as_ref().map_or(0, |_| CHUNK_BYTES);
        let frame = StreamResponse {
            replies: Vec::from_iter(completed.map(|(reply, _)| reply)),
            ..StreamResponse::default()
        };
        Some(OutboundFrame {
            frame,
            chunk: Some(chunk),
            ..OutboundFrame::default()
        })
    }
}
