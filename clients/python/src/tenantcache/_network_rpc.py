"""One gRPC call on a connection of its own, directly to a replica: proxy environment variables are never read.

This does not use grpcio, whose native threads survive neither a fork nor gevent, and add several thread switches to
each message.
"""

import asyncio
import base64
import binascii
import struct
from collections.abc import Iterable
from typing import cast
from urllib.parse import unquote

from google.protobuf.message import DecodeError, Message
from google.rpc import code_pb2, error_details_pb2, status_pb2

from tenantcache._endpoint import ReplicaAddress
from tenantcache._http2 import Http2Connection, ProtocolError
from tenantcache._reactor import Reactor, Transport
from tenantcache._rpc import Listener
from tenantcache.errors import CacheError, UnavailableError, from_status

_PREFIX = struct.Struct(">?I")
_PREFIX_BYTES = _PREFIX.size
_READ_BYTES = 256 << 10
_SILENT_CHECKS = 3
# A proxy's refusal carries no ErrorInfo. Its other errors are outages.
_REFUSAL_REASONS = {
    code_pb2.UNAUTHENTICATED: "ERROR_REASON_CREDENTIAL_INVALID",
    code_pb2.PERMISSION_DENIED: "ERROR_REASON_NOT_GRANTED",
}
_CODES_BY_HTTP_STATUS = {"401": code_pb2.UNAUTHENTICATED, "403": code_pb2.PERMISSION_DENIED}


class NetworkRpc(asyncio.BufferedProtocol):
    """Implements `Rpc`. The base class only declares the callbacks that both reactors' transports use."""

    def __init__(
        self,
        reactor: Reactor,
        address: ReplicaAddress,
        timeout: float,
        method: str,
        listener: Listener,
        metadata: Iterable[tuple[str, str]] = (),
    ) -> None:
        self.transport: Transport | None = None
        self.is_ended = False
        self.is_aborted = False
        self.is_timed_out = False
        self._reactor = reactor
        self._address = address
        self._listener = listener
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._incoming = bytearray()
        self._is_paused = False
        headers = [
            (":method", "POST"),
            (":scheme", address.endpoint.scheme),
            (":authority", address.endpoint.authority),
            (":path", f"/tenantcache.v1.CacheService/{method}"),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ]
        self._http2 = Http2Connection([*headers, *metadata], self)
        self._silent_checks = 0
        # Short enough that a read can be sent again before its deadline.
        self._check_interval = min(max(timeout / 5, 0.5), 10)
        self._check_timer = reactor.call_later(self._check_interval, self._check_alive)
        self._connection_attempt = reactor.connect(address, self, (_SILENT_CHECKS + 2) * self._check_interval)

    @property
    def is_writable(self) -> bool:
        return not (self._http2.unsent_data or self._is_paused)

    def send(self, message: Message, *, last: bool = False) -> None:
        self.send_serialized(message.SerializeToString(), last=last)

    def send_serialized(self, data: bytes, *, last: bool = False) -> None:
        data = _PREFIX.pack(False, len(data)) + data
        if self.transport is None:
            self._http2.queue_data(data, ends_stream=last)
        elif output := self._http2.encode_data(data, ends_stream=last):
            self.transport.write(output)

    def ping(self) -> None:
        self._http2.queue_ping()
        self._write()

    def abort(self, cause: str, *, is_timeout: bool = False) -> None:
        if not self.is_ended:
            self.is_aborted, self.is_timed_out = True, is_timeout
            self._end(UnavailableError(f"no answer from {self._address}: {cause}"))

    def _end(self, error: CacheError | None) -> None:
        if self.is_ended:
            return
        self.is_ended = True
        self._check_timer.cancel()
        self._connection_attempt.cancel()
        if self.transport:
            self.transport.abort()
            self.transport = None
        self._listener.on_end(error)

    def _check_alive(self) -> None:
        # Counting checks, not seconds, keeps a pause of this process from being attributed to the server.
        self._silent_checks += 1
        if self._silent_checks > _SILENT_CHECKS:
            self.abort(f"nothing was received for {_SILENT_CHECKS * self._check_interval:g} s", is_timeout=True)
            return
        self._check_timer = self._reactor.call_later(self._check_interval, self._check_alive)
        if self._silent_checks > 1:
            self._listener.on_idle()

    def _write(self) -> None:
        if self.transport and (data := self._http2.take_output()):
            self.transport.write(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(Transport, transport)
        self._write()

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(str(exc or "the connection was closed"))

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._listener.on_writable()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._silent_checks = 0
        try:
            self._http2.receive(self._buffer[:nbytes])
        except (ProtocolError, DecodeError, binascii.Error) as error:
            self.abort(f"protocol error: {error}")
        if not self.is_ended:
            self._write()
            self._listener.on_writable()

    def on_headers(self, headers: dict[bytes, bytes]) -> None:
        http_status = headers.get(b":status", b"").decode(errors="replace")
        if headers.get(b"grpc-status", b"").isdigit():
            self._end_with_status(headers)
        elif code := _CODES_BY_HTTP_STATUS.get(http_status):
            self._end_with_refusal(code, f"HTTP {http_status}")
        elif not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            self.abort(f"the reply is not gRPC, but HTTP {http_status}")

    def on_data(self, data: bytes) -> None:
        if self.is_ended:
            return
        self._listener.on_data()
        incoming = self._incoming
        if not incoming and int.from_bytes(data[1:_PREFIX_BYTES]) == len(data) - _PREFIX_BYTES:
            # Exactly one message, which need not be buffered.
            self._listener.on_message(data[_PREFIX_BYTES:])
            return
        incoming += data
        while len(incoming) >= _PREFIX_BYTES and not self.is_ended:
            end = _PREFIX_BYTES + _PREFIX.unpack_from(incoming)[1]
            if len(incoming) < end:
                return
            self._listener.on_message(incoming.take_bytes(end)[_PREFIX_BYTES:])

    def on_go_away(self) -> None:
        if not self.is_ended:
            self._listener.on_go_away()

    def on_stream_end(self) -> None:
        self.abort("the stream was reset")

    def _end_with_refusal(self, code: int, detail: str) -> None:
        message = f"a proxy at {self._address} refused the call with {detail}"
        self._end(from_status(code, message, _REFUSAL_REASONS[code], None))

    def _end_with_status(self, trailers: dict[bytes, bytes]) -> None:
        code = int(trailers[b"grpc-status"])
        if code == 0:
            self._end(None)
            return
        message = unquote(trailers.get(b"grpc-message", b""))
        status = status_pb2.Status.FromString(base64.b64decode(trailers.get(b"grpc-status-details-bin", b"") + b"=="))
        info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
        for detail in status.details:
            detail.Unpack(info)
            detail.Unpack(retry)
        if info.reason:
            self._end(from_status(code, message, info.reason, retry.retry_delay.ToTimedelta().total_seconds() or None))
        elif code in _REFUSAL_REASONS:
            self._end_with_refusal(code, f"{code_pb2.Code.Name(code)}: {message}")
        else:
            # From a proxy or the transport, not from the service.
            self.abort(f"gRPC status {code}: {message}")
