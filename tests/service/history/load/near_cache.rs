//! A near-cache client that follows the four rules in `docs/stream.md`, and sometimes stops reading
//! its stream.

use std::{collections::HashMap, time::Duration};

use rand::{random_range, random_ratio};
use tenantcache::proto::{call::Request, reply::Response, *};
use tokio::{sync::mpsc, time::interval};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{
    Run,
    caller::{CALL_TIMEOUT, Caller, classify_failure},
    values::{format_key, parse_read_result, random_key},
};
use crate::history::{record::*, test_cluster::TENANTS};

const MAX_PENDING_CALLS: usize = 8;
const LEASE_RENEWAL_INTERVAL: Micros = 100_000;
/// How long the client stops reading. Longer than a lease, so writers must wait for the lease to
/// expire.
const READ_STALL_DURATION: Micros = 700_000;

struct PendingCall {
    key_id: KeyId,
    sent_at: Micros,
    write: Option<WriteId>,
}

/// Each stream handle is a tenant index, bound to the default space.
struct NearCache<'a> {
    run: &'a Run,
    replica: u8,
    /// The cached result and its expiry time, by handle and key.
    entries: HashMap<(u32, String), (ReadResult, Micros)>,
    pending_calls: HashMap<u64, PendingCall>,
    last_id: u64,
    lease_until: Micros,
    /// When the last lease request was sent. Also used as that request's id.
    lease_requested_at: Micros,
    last_answered_lease_request: Micros,
    is_lease_pending: bool,
}

fn build_bind(run: &Run, handle: u32) -> Bind {
    Bind {
        handle,
        token: run.tokens[handle as usize].clone(),
        near_cache: true,
        pushed_values: true,
        ..Bind::default()
    }
}

/// Runs one stream until it fails (`None`) or the run ends.
pub async fn run_client(run: &Run, replica: u8) -> Option<()> {
    let (outgoing, frames) = mpsc::unbounded_channel();
    let first_frame = StreamRequest {
        protocol_version: 1,
        binds: Vec::from_iter((0..TENANTS.len() as u32).map(|handle| build_bind(run, handle))),
        ..StreamRequest::default()
    };
    outgoing.send(first_frame).ok()?;
    let mut client = Caller::random(run, replica, 0).create_client(vec![]);
    let opened = tokio::time::timeout(
        CALL_TIMEOUT,
        client.stream(UnboundedReceiverStream::new(frames)),
    );
    let mut incoming = opened.await.ok()?.ok()?.into_inner();
    let mut cache = NearCache {
        run,
        replica,
        entries: HashMap::new(),
        pending_calls: HashMap::new(),
        last_id: 0,
        lease_until: 0,
        lease_requested_at: 0,
        last_answered_lease_request: 0,
        is_lease_pending: false,
    };
    let mut ticks = interval(Duration::from_millis(2));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    let mut stalled_until = 0;
    while !run.is_finished.get() {
        let frame = tokio::select! {
            frame = incoming.message(), if run.now() > stalled_until => cache.handle_frame(frame.ok()??),
            _ = ticks.tick() => {
                if random_ratio(1, 10_000) {
                    stalled_until = run.now() + READ_STALL_DURATION;
                }
                cache.build_next_frame()
            }
        };
        if frame != StreamRequest::default() {
            outgoing.send(frame).ok()?;
        }
    }
    Some(())
}

impl<'a> NearCache<'a> {
    fn create_caller(&self, tenant: u8) -> Caller<'a> {
        Caller {
            run: self.run,
            replica: self.replica,
            tenant,
            space: 0,
            is_unary: false,
        }
    }

    fn build_next_frame(&mut self) -> StreamRequest {
        let (mut frame, now) = (StreamRequest::default(), self.run.now());
        if !self.is_lease_pending && now > self.lease_requested_at + LEASE_RENEWAL_INTERVAL {
            (
                self.is_lease_pending,
                self.lease_requested_at,
                frame.lease_request,
            ) = (true, now, now);
        }
        let caller = self.create_caller(random_range(0..TENANTS.len() as u8));
        let (key_id, handle) = (caller.key_id(random_key()), caller.tenant.into());
        let key = format_key(key_id.key);
        if self.run.route_call(self.replica, caller.tenant) != self.replica {
            // As an SDK does, it gives up a tenant that has changed replica. Binding anew ends the tracking.
            if self.entries.extract_if(|key, _| key.0 == handle).count() > 0 {
                frame.unbinds.push(handle);
                frame.binds.push(build_bind(self.run, handle));
            }
            return frame;
        }
        let (write, request) = match self.entries.get(&(handle, key.clone())) {
            Some(&(result, expires)) if now < expires.min(self.lease_until) => {
                let (span, source) = (
                    Span {
                        start: now,
                        end: self.run.now(),
                    },
                    Source::NearCache(self.replica),
                );
                self.run.history.borrow_mut().reads.push(Read {
                    key_id,
                    span,
                    result,
                    source,
                });
                self.run.count_operation();
                return frame;
            }
            _ if self.pending_calls.len() >= MAX_PENDING_CALLS => return frame,
            _ if random_ratio(1, 8) => {
                let (id, request) = caller.prepare_set(key_id.key, WriteKind::Set);
                (Some(id), Request::Set(request))
            }
            _ => (
                None,
                Request::Get(GetRequest {
                    key,
                    allow_stale: false,
                }),
            ),
        };
        self.last_id += 1;
        self.pending_calls.insert(
            self.last_id,
            PendingCall {
                key_id,
                sent_at: now,
                write,
            },
        );
        match request {
            Request::Get(get) if rand::random() => {
                frame.gets = Some(PackedGets {
                    ids: vec![self.last_id],
                    handles: vec![handle],
                    key_lengths: vec![get.key.len() as u32],
                    keys: get.key.into(),
                });
            }
            request => frame.calls.push(Call {
                id: self.last_id,
                handle,
                traceparent: String::new(),
                request: Some(request),
            }),
        }
        frame
    }

    fn handle_frame(&mut self, frame: StreamResponse) -> StreamRequest {
        for drop in frame.drops {
            let (handle, key) = (drop.handle, drop.key);
            if key.is_empty() {
                self.entries.retain(|entry, _| entry.0 != handle);
            } else if drop.near_ms > 0 {
                let expires = self.last_answered_lease_request + Micros::from(drop.near_ms) * 1_000;
                let result = parse_read_result(true, &drop.value, false);
                self.entries.insert((handle, key), (result, expires));
            } else {
                self.entries.remove(&(handle, key));
            }
        }
        let mut packed = frame.values.unwrap_or_default();
        for (index, (id, length)) in packed.ids.into_iter().zip(packed.lengths).enumerate() {
            let get = GetResponse {
                found: length > 0,
                value: packed.values.split_to(length.saturating_sub(1) as usize),
                ..GetResponse::default()
            };
            self.complete_call(
                id,
                *packed.near_ms.get(index).unwrap_or(&0),
                Response::Get(get),
            );
        }
        for reply in frame.replies {
            self.complete_call(reply.id, reply.near_ms, reply.response.unwrap());
        }
        if let Some(lease) = frame.lease {
            self.last_answered_lease_request = lease.id;
            (self.is_lease_pending, self.lease_until) =
                (false, lease.id + Micros::from(lease.micros));
        }
        StreamRequest {
            drops_applied: frame.drop_sequence,
            ..StreamRequest::default()
        }
    }

    fn complete_call(&mut self, id: u64, near_ms: u32, response: Response) {
        let PendingCall {
            key_id,
            sent_at,
            write,
        } = self
            .pending_calls
            .remove(&id)
            .expect("the reply id matches no pending call");
        let caller = self.create_caller(key_id.tenant);
        let result = match (write, response) {
            (Some(write), Response::Set(set)) => {
                caller.finish_write("Set", write, Ok(set.stored));
                ReadResult::Write(write)
            }
            (Some(write), Response::Failure(failure)) => {
                caller.finish_write("Set", write, Err(classify_failure(&failure)));
                return;
            }
            (None, Response::Get(get)) => {
                let result = parse_read_result(get.found, &get.value, false);
                caller.record_read(
                    key_id,
                    Span {
                        start: sent_at,
                        end: self.run.now(),
                    },
                    result,
                );
                result
            }
            _ => return,
        };
        self.run.count_operation();
        if near_ms > 0 {
            let entry = (result, sent_at + Micros::from(near_ms) * 1_000);
            self.entries
                .insert((key_id.tenant.into(), format_key(key_id.key)), entry);
        }
    }
}
