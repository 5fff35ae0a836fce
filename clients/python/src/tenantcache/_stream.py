"""The client's side of one Stream, as docs/stream.md describes it."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from tenantcache._call import CHUNK_BYTES, REMOVALS, Call, Scope, now
from tenantcache._credential import Credential
from tenantcache._endpoint import ReplicaAddress
from tenantcache._handles import Handles
from tenantcache._near import NearCache, StreamNearCache
from tenantcache._reactor import Reactor
from tenantcache._rpc_factory import open_rpc
from tenantcache._settings import Settings
from tenantcache._single_read import SINGLE_READ_ID, decode_value, encode_read_header
from tenantcache._watchdog import Watchdog
from tenantcache.errors import REFUSALS, CacheError, NearCacheSuspendedError, UnavailableError, from_failure
from tenantcache.v1.entries_pb2 import GetRequest
from tenantcache.v1.stream_pb2 import Bound, Drop, NearLease, PackedValues, Reply, StreamRequest, StreamResponse

_FRAME_BYTES = 1 << 20
_CALL_OVERHEAD = 96
_BINDS_PER_FRAME = 100
_LEASE_INTERVAL = 0.1
_NEAR_IDLE_SECONDS = 2.0

# Looked up once, since an attribute of a message class takes 0.4 µs.
_parse_frame = StreamResponse.FromString


class Upload(NamedTuple):
    call: Call
    call_id: int
    handle: int
    offsets: Iterator[int]


class CallOwner(Protocol):
    """The session: what all streams share, and what decides a call's next step."""

    settings: Settings
    reactor: Reactor
    credential: Credential
    near: NearCache | None

    def submit(self, call: Call) -> None: ...

    def retry(self, call: Call, error: CacheError) -> None: ...

    def on_bound(self, tenant: str, bound: Bound, replica_name: str) -> None: ...

    def on_refused(self, call: Call, error: CacheError, replica_name: str) -> None: ...

    def on_reply_lost(self, call: Call, error: CacheError) -> None: ...

    def release_lease(self, call: Call) -> None: ...


class StreamOwner(Protocol):
    """The replica: the calls to send, and the connection's state."""

    address: ReplicaAddress
    queue: deque[Call]

    def on_stream_ready(self) -> None: ...

    def on_stream_unresponsive(self, stream: Stream) -> None: ...

    def on_stream_retired(self, stream: Stream) -> None: ...

    def on_stream_ended(self, stream: Stream, error: CacheError) -> None: ...


class Stream:
    """Takes calls once the server has answered, so that a failure to connect leaves no write in doubt."""

    def __init__(self, session: CallOwner, replica: StreamOwner) -> None:
        self.ready = False
        self._sent: dict[int, Call] = {}
        self._uploads: deque[Upload] = deque()
        self._session = session
        self._replica = replica
        self._near = StreamNearCache(session.near) if session.near else None
        self._is_retired = False
        self._is_half_closed = False
        self._ids = itertools.count(SINGLE_READ_ID + 1)
        self._handles = Handles(near_cache=self._near is not None)
        # Scopes that moved to another replica, and still have calls in flight here.
        self._unbinding: set[Scope] = set()
        self._token = ""
        self._chunks: dict[int, list[bytes]] = {}
        # The ids in `_sent` of calls that the next lease completes, since that needs no tenant or credential.
        self._health_check_ids: list[int] = []
        self._lease_requested_at: float | None = None
        # When the latest answered lease request was sent. The lifetimes of pushed values count from it.
        self._answered_lease_requested_at: float | None = None
        self._is_renewing_lease = False
        self._watchdog = Watchdog(session.reactor, self._expects_frame, lambda: replica.on_stream_unresponsive(self))
        self.rpc = open_rpc(session.reactor, replica.address, session.settings.timeout, "Stream", self)
        self._request_lease(StreamRequest(protocol_version=1))
        self._watchdog.start()

    def get_calls_in_flight(self) -> list[Call]:
        return [*self._sent.values(), *(upload.call for upload in self._uploads)]

    def get_bound_scopes(self) -> list[Scope]:
        return list(self._handles.bound)

    def send_queued(self) -> None:
        """Sends the replica's queued calls, for as long as the transport is writable."""
        if not self.ready or self._is_half_closed or self.rpc.is_ended:
            return
        token = self._session.credential.token
        if token is not None and token != self._token and not self._is_retired:
            self._rebind(token)
        while True:
            take_calls = token is not None and self._replica.queue and not self._is_retired
            if not ((take_calls or self._uploads) and self.rpc.is_writable):
                break
            has_handles = True
            if not (take_calls and self._try_send_single_read()):
                frame = StreamRequest()
                has_handles = not take_calls or self._add_calls(frame)
                if self._uploads:
                    self._add_chunk(frame)
                self.rpc.send(frame)
            self._watchdog.start()
            if self._health_check_ids:
                self._request_lease(StreamRequest())
            if not has_handles:
                self.retire()
                return
            if self._near and not self._is_renewing_lease:
                self._renew_lease()
        if self._is_retired and not self._uploads:
            self._is_half_closed = True
            self.rpc.send(StreamRequest(release_lease=True), last=True)

    def retire(self) -> None:
        """Takes no more calls. Those that were sent are still answered."""
        if self._is_retired:
            return
        self._stop_taking_calls()
        self._replica.on_stream_retired(self)
        self.send_queued()

    def unbind(self, scopes: list[Scope]) -> None:
        """Drops the near-cache entries of `scopes`, and unbinds each once it has no call in flight."""
        for scope in scopes:
            self._handles.bound.pop(scope, None)
            if self._near:
                self._near.drop_scope(scope)
        self._unbinding.update(scopes)
        self._send_unbinds()

    def _send_unbinds(self) -> None:
        idle_scopes = self._unbinding.difference(call.scope for call in self.get_calls_in_flight())
        self._unbinding -= idle_scopes
        if idle_scopes and not self._is_retired:
            self.rpc.send(StreamRequest(unbinds=map(self._handles.get_handle, idle_scopes)))

    def _expects_frame(self) -> bool:
        is_outstanding = not self.ready or self._sent or self._uploads or self._handles.has_pending_binds()
        return bool(is_outstanding) and not self.rpc.is_ended

    def _stop_taking_calls(self) -> None:
        self._is_retired = True
        if self._near:
            if stale_seconds := self._near.close():
                self._session.reactor.call_later(stale_seconds, self._near.clear)
            self._near = None

    def _rebind(self, token: str) -> None:
        self._token = token
        scopes = self.get_bound_scopes()
        for start in range(0, len(scopes), _BINDS_PER_FRAME):
            frame = StreamRequest()
            for scope in scopes[start : start + _BINDS_PER_FRAME]:
                self._handles.bind(frame, scope, token)
            self.rpc.send(frame)
            self._watchdog.start()

    def _try_send_single_read(self) -> bool:
        """Returns False unless the only queued call is a plain read with a bound handle."""
        queue = self._replica.queue
        if len(queue) > 1 or SINGLE_READ_ID in self._sent:
            return False
        call = queue[0]
        is_plain_read = call.op == "get" and type(call.request) is bytes and not call.traceparent
        if not is_plain_read or call.waiter.done() or (handle := self._handles.bound.get(call.scope)) is None:
            return False
        call.token = self._token
        self._sent[SINGLE_READ_ID] = queue.popleft()
        self.rpc.send_serialized(encode_read_header(handle, len(call.request)) + call.request)
        return True

    def _add_calls(self, frame: StreamRequest) -> bool:
        """Returns False if the stream ran out of handles."""
        queue, bound, sent, token = self._replica.queue, self._handles.bound, self._sent, self._token
        ids: list[int] = []
        handles: list[int] = []
        keys: list[bytes] = []
        size = 0
        has_handles = True
        while queue and size < _FRAME_BYTES:
            call = queue.popleft()
            if call.waiter.done() and call.op not in REMOVALS:
                continue
            if call.op == "check_health":
                self._health_check_ids.append(call_id := next(self._ids))
                sent[call_id] = call
                continue
            if (handle := bound.get(call.scope)) is None:
                self._unbinding.discard(call.scope)
                size += len(token) + _CALL_OVERHEAD
                if (handle := self._handles.bind(frame, call.scope, token)) is None:
                    queue.appendleft(call)
                    has_handles = False
                    break
            call.token = token
            call_id = next(self._ids)
            if type(call.request) is bytes and not call.traceparent:
                sent[call_id] = call
                ids.append(call_id)
                handles.append(handle)
                keys.append(call.request)
                size += len(call.request) + _CALL_OVERHEAD
            elif len(call.value) > CHUNK_BYTES:
                self._uploads.append(Upload(call, call_id, handle, iter(range(0, len(call.value), CHUNK_BYTES))))
            else:
                size += self._add_call(frame, call, call_id, handle)
        if ids:
            gets = frame.gets
            gets.ids.extend(ids)
            gets.handles.extend(handles)
            gets.key_lengths.extend(map(len, keys))
            gets.keys = b"".join(keys)
        return has_handles

    def _add_call(self, frame: StreamRequest, call: Call, call_id: int, handle: int) -> int:
        request = GetRequest(key=call.key) if type(call.request) is bytes else call.request
        self._sent[call_id] = call
        frame.calls.add(id=call_id, handle=handle, traceparent=call.traceparent, **{call.op: request})
        return request.ByteSize() + _CALL_OVERHEAD

    def _add_chunk(self, frame: StreamRequest) -> None:
        call, call_id, handle, offsets = self._uploads[0]
        if (offset := next(offsets, None)) is not None:
            frame.chunks.add(id=call_id, data=call.value[offset : offset + CHUNK_BYTES])
        else:
            self._uploads.popleft()
            self._add_call(frame, call, call_id, handle)

    def _request_lease(self, frame: StreamRequest) -> None:
        if self._lease_requested_at is None and not self._is_half_closed:
            self._lease_requested_at = now()
            frame.lease_request = next(self._ids)
            self.rpc.send(frame)

    def _renew_lease(self) -> None:
        # A suspended stream learns of the suspension's end only from a lease.
        self._is_renewing_lease = self._near is not None and (
            self._near.is_suspended or now() - self._near.shared.last_used < _NEAR_IDLE_SECONDS
        )
        if self._is_renewing_lease:
            self._request_lease(StreamRequest())
            self._session.reactor.call_later(_LEASE_INTERVAL, self._renew_lease)

    def on_data(self) -> None:
        self._watchdog.reset()

    def on_message(self, data: bytes) -> None:
        near = self._session.near
        has_stale_entries = near and near.stale_tenants
        if SINGLE_READ_ID in self._sent and not has_stale_entries and (value := decode_value(data)) is not None:
            self._sent.pop(SINGLE_READ_ID).finish(value)
        else:
            self._apply_frame(_parse_frame(data))
        if self._unbinding:
            self._send_unbinds()

    def _apply_frame(self, frame: StreamResponse) -> None:
        if (near := self._session.near) and near.stale_tenants:
            for call_id in itertools.chain(frame.values.ids, (reply.id for reply in frame.replies)):
                near.drop_stale_entries(self._sent[call_id].scope[0])
        # Only the fields that are set, in the order of their numbers, in which the protocol applies them. A repeated
        # field is sliced, since iterating over it ends with an IndexError, which costs more than the copy.
        for field, value in frame.ListFields():
            match field.name:
                case "bound":
                    for bound in value:
                        self._on_bound(bound)
                case "drops":
                    self._on_drops(value[:])
                case "drop_sequence" if not self._is_half_closed:
                    self.rpc.send(StreamRequest(drops_applied=value))
                case "chunks":
                    for chunk in value:
                        self._chunks.setdefault(chunk.id, []).append(chunk.data)
                case "values":
                    self._on_values(value)
                case "replies":
                    for reply in value[:]:
                        self._on_reply(reply)
                case "lease":
                    self._on_lease(value)
        if frame.go_away:
            self.on_go_away()
        elif not self.ready:
            self.ready = True
            self._replica.on_stream_ready()

    def _on_bound(self, bound: Bound) -> None:
        token, expires_at = self._handles.complete_bind(bound)
        if expires_at:
            self._session.credential.set_expiry(token, expires_at)
        scope = self._handles.scopes[bound.handle]
        if self._near and bound.HasField("failure"):
            self._near.drop_scope(scope)
            if isinstance(from_failure(bound.failure), REFUSALS):
                self._near.shared.drop_stale_entries(scope[0])
        elif self._near:
            self._near.set_outage_stale_for(scope, bound.outage_stale_for.ToNanoseconds() / 1e9)
        self._session.on_bound(scope[0], bound, self._replica.address.name)

    def _on_lease(self, lease: NearLease) -> None:
        requested_at, self._lease_requested_at = self._lease_requested_at, None
        if self._near and requested_at is not None:
            self._answered_lease_requested_at = requested_at
            if lease.suspended and not self._near.is_suspended:
                fault = NearCacheSuspendedError(
                    f"{self._replica.address} suspended the near cache, because this client took over 150 ms to confirm"
                    " a drop: look for a blocked event loop, or a thread that holds the GIL"
                )
                self._session.reactor.notify_user(self._session.settings.on_fault, fault)
            self._near.set_lease(requested_at, lease.micros / 1e6, is_suspended=lease.suspended)
            if lease.suspended and not self._is_renewing_lease:
                self._renew_lease()
        while self._health_check_ids:
            self._sent.pop(self._health_check_ids.pop()).finish(None)

    def _on_drops(self, drops: list[Drop]) -> None:
        if self._near is None:
            return
        for drop in drops:
            scope, key, near_ms = self._handles.scopes[drop.handle], drop.key, drop.near_ms
            if not key:
                self._near.drop_scope(scope)
            elif near_ms and self._answered_lease_requested_at is not None:
                self._near.replace(scope, key, drop.value, self._answered_lease_requested_at + near_ms / 1000)
            else:
                self._near.drop(scope, key)

    def _on_values(self, packed: PackedValues) -> None:
        data, sent, lengths = packed.values, self._sent, packed.lengths[:]
        near_ms = packed.near_ms[:] if self._near else None
        end = 0
        for index, call_id in enumerate(packed.ids[:]):
            call = sent.pop(call_id)
            value = None
            if length := lengths[index]:
                start, end = end, end + length - 1
                value = data[start:end]
                if near_ms and near_ms[index]:
                    self._store_value(call, value, near_ms[index])
            call.finish(value)

    def _store_value(self, call: Call, value: bytes, near_ms: int) -> None:
        # The replica sends no drops for a scope once it is unbound.
        if self._near and call.scope in self._handles.bound:
            self._near.put(call.scope, call.key, value, call.started + near_ms / 1000)

    def _on_reply(self, reply: Reply) -> None:
        call = self._sent.pop(reply.id)
        chunks = self._chunks.pop(reply.id, None)
        if reply.HasField("failure"):
            self._session.on_refused(call, from_failure(reply.failure), self._replica.address.name)
            return
        response = call.response = getattr(reply, call.op)
        if chunks:
            response.value = b"".join([*chunks, response.value])
        if reply.near_ms:
            if call.op in ("set", "fill"):
                self._store_value(call, call.value, reply.near_ms)
            elif response.found:
                self._store_value(call, response.value, reply.near_ms)
        if call.op == "get_or_lease" and call.waiter.done():
            self._session.release_lease(call)
        if type(call.request) is bytes:
            call.finish(response.value if response.found else None)
        else:
            call.finish(response)

    def on_writable(self) -> None:
        if self._replica.queue or self._uploads:
            self.send_queued()

    def on_idle(self) -> None:
        if self._is_half_closed:
            self.rpc.ping()
        else:
            # Unlike a ping, this passes through proxies, and keeps them from ending an idle stream.
            self._request_lease(StreamRequest())

    def on_go_away(self) -> None:
        if self.ready:
            self.retire()
        else:
            self.rpc.abort("the replica is shutting down")

    def on_end(self, error: CacheError | None) -> None:
        self._stop_taking_calls()
        error = error or UnavailableError("the server ended the stream")
        self._replica.on_stream_ended(self, error)
        for upload in self._uploads:
            self._session.retry(upload.call, error)
        for call in self._sent.values():
            self._session.on_reply_lost(call, error)
