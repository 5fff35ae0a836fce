"""Answers the client's frames from a `FakeStore`. It never lets a value into the near cache, so it sends no drops."""

from collections.abc import Iterator

from google.protobuf.message import Message

from tenantcache._call import Scope, now
from tenantcache._endpoint import Endpoint
from tenantcache._fake.store import get_fake_store
from tenantcache._fake.validation import FailureError, get_seconds
from tenantcache._reactor import Reactor, Transport
from tenantcache._rpc import Listener
from tenantcache.errors import CacheError, UnavailableError, from_failure
from tenantcache.v1.errors_pb2 import ERROR_REASON_NOT_GRANTED, ERROR_REASON_TENANT_REQUIRED
from tenantcache.v1.stream_pb2 import Call, PackedGets, Reply, StreamRequest, StreamResponse

_LOAD_POLL_SECONDS = 0.005


def _unpack_gets(gets: PackedGets) -> Iterator[Call]:
    keys, end = gets.keys, 0
    for call_id, handle, length in zip(gets.ids, gets.handles, gets.key_lengths, strict=True):
        start, end = end, end + length
        call = Call(id=call_id, handle=handle)
        call.get.key = keys[start:end].decode()
        yield call


class FakeRpc:
    """Implements `Rpc`."""

    def __init__(
        self, reactor: Reactor, endpoint: Endpoint, method: str, listener: Listener, metadata: dict[str, str]
    ) -> None:
        self.transport: Transport | None = None
        self.is_ended = False
        self.is_aborted = False
        self.is_timed_out = False
        self.is_writable = True
        self._reactor = reactor
        self._store = get_fake_store(endpoint.fake_name)
        self._granted_tenant = endpoint.fake_tenant
        self._method = method
        self._listener = listener
        self._metadata = metadata
        self._scopes: dict[int, Scope] = {}
        self._chunks: dict[int, bytearray] = {}
        reactor.call_soon(listener.on_writable)

    def send(self, message: Message, *, last: bool = False) -> None:
        # Later, as from a network, so that the listener is not called from within its own call.
        if isinstance(message, StreamRequest):
            self._reactor.call_soon(self._answer_frame, message)
        else:
            self._reactor.call_soon(self._answer_unary, message)
        if last:
            self._reactor.call_soon(self._end, None)

    def send_serialized(self, data: bytes, *, last: bool = False) -> None:
        self.send(StreamRequest.FromString(data), last=last)

    def ping(self) -> None:
        """There is no connection to keep alive."""

    def abort(self, cause: str, *, is_timeout: bool = False) -> None:
        self.is_aborted = not self.is_ended
        self._end(UnavailableError(cause))

    def _end(self, error: CacheError | None) -> None:
        if not self.is_ended:
            self.is_ended = True
            self._listener.on_end(error)

    def _deliver(self, message: Message) -> None:
        if not self.is_ended:
            self._listener.on_data()
            self._listener.on_message(message.SerializeToString())

    def _authorize(self, scope: Scope) -> Scope:
        if not (tenant := scope[0] or self._granted_tenant):
            raise FailureError("the call names no tenant", ERROR_REASON_TENANT_REQUIRED)
        if self._granted_tenant not in ("", tenant):
            raise FailureError(f"the address grants only tenant {self._granted_tenant}", ERROR_REASON_NOT_GRANTED)
        return tenant, scope[1]

    def _answer_unary(self, request: Message) -> None:
        try:
            scope = self._authorize((self._metadata.get("x-tenant-id", ""), self._metadata.get("x-cache-space", "")))
            self._deliver(self._store.execute(scope, self._method, request))
        except FailureError as error:
            self._end(from_failure(error.failure))

    def _answer_frame(self, request: StreamRequest) -> None:
        response = StreamResponse(protocol_version=request.protocol_version)
        for bind in request.binds:
            self._scopes[bind.handle] = bind.tenant, bind.space
            response.bound.add(handle=bind.handle)
        for chunk in request.chunks:
            self._chunks.setdefault(chunk.id, bytearray()).extend(chunk.data)
        for call in [*_unpack_gets(request.gets), *request.calls]:
            if reply := self._execute_call(call, now() + get_seconds(call.get_or_lease, "wait")):
                response.replies.append(reply)
        if request.lease_request:
            response.lease.id = request.lease_request
        self._deliver(response)

    def _execute_call(self, call: Call, wait_deadline: float) -> Reply | None:
        """Returns None if the call waits for another caller's load, and will be answered in a later frame."""
        op = str(call.WhichOneof("request"))
        request = getattr(call, op)
        if chunks := self._chunks.pop(call.id, None):
            request.value = bytes(chunks) + request.value
        try:
            response = self._store.execute(self._authorize(self._scopes[call.handle]), op, request)
        except FailureError as error:
            return Reply(id=call.id, failure=error.failure)
        if op == "get_or_lease" and not (response.found or response.lease) and now() < wait_deadline:
            self._reactor.call_later(_LOAD_POLL_SECONDS, self._retry_call, call, wait_deadline)
            return None
        return Reply(id=call.id, **{op: response})

    def _retry_call(self, call: Call, wait_deadline: float) -> None:
        if not self.is_ended and (reply := self._execute_call(call, wait_deadline)):
            self._deliver(StreamResponse(replies=[reply]))
