"""The client's side of an HTTP/2 connection with one stream (RFC 9113), without I/O.

This replaces the h2 library, whose state machines take 40 µs of CPU for a request and its reply, where a whole redis-py
call takes 55. The tests check it against h2, grpcio and the service. Header compression is hpack's.
"""

import struct
from collections.abc import Iterable
from typing import Protocol, cast

from hpack import Decoder, Encoder, HPACKError

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The first field is the payload's length in 24 bits, and then the frame's type in 8.
_FRAME_HEADER = struct.Struct(">IBI")
_FRAME_HEADER_BYTES = _FRAME_HEADER.size
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_END_STREAM = _ACK = 0x1
_END_HEADERS, _PADDED, _PRIORITY = 0x4, 0x8, 0x20
_PRIORITY_BYTES = 5
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE = 2, 4
_UINT31_MASK = (1 << 31) - 1
_CONNECTION_ID, _STREAM_ID = 0, 1
_DEFAULT_WINDOW_BYTES = 65_535
_RECEIVE_WINDOW_BYTES = 8 << 20
# The default, which every peer accepts.
_MAX_FRAME_BYTES = 16_384
_MAX_HEADER_BLOCK_BYTES = 1 << 20


class ProtocolError(Exception):
    pass


class Http2Handler(Protocol):
    def on_headers(self, headers: dict[bytes, bytes]) -> None: ...

    def on_data(self, data: bytes) -> None: ...

    def on_go_away(self) -> None:
        """A server that drains goes on answering after it."""

    def on_stream_end(self) -> None: ...


def _encode_frame(kind: int, flags: int, stream_id: int, payload: bytes | bytearray) -> bytes:
    return _FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def _remove_padding(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame's padding is longer than its payload")
    return payload[1 : len(payload) - payload[0]]


class Http2Connection:
    """`unsent_data` is the part of the request's body that `take_output` has not yet had a window for."""

    def __init__(self, headers: Iterable[tuple[str, str]], handler: Http2Handler) -> None:
        self.unsent_data = bytearray()
        self._handler = handler
        self._is_end_pending = False
        self._partial_frame = b""
        self._header_block = b""
        self._header_flags = 0
        self._decoder = Decoder()
        self._send_windows = [_DEFAULT_WINDOW_BYTES, _DEFAULT_WINDOW_BYTES]
        self._initial_send_window = _DEFAULT_WINDOW_BYTES
        self._unacknowledged_bytes = 0
        settings = _SETTING.pack(_ENABLE_PUSH, 0) + _SETTING.pack(_INITIAL_WINDOW_SIZE, _RECEIVE_WINDOW_BYTES)
        self._output = [_PREFACE, _encode_frame(_SETTINGS, 0, _CONNECTION_ID, settings)]
        self._queue_window_update(_CONNECTION_ID, _RECEIVE_WINDOW_BYTES - _DEFAULT_WINDOW_BYTES)
        block = Encoder().encode(list(headers))
        for start in range(0, len(block), _MAX_FRAME_BYTES):
            end = start + _MAX_FRAME_BYTES
            kind, flags = _CONTINUATION if start else _HEADERS, _END_HEADERS if end >= len(block) else 0
            self._output.append(_encode_frame(kind, flags, _STREAM_ID, block[start:end]))

    def queue_data(self, data: bytes, *, ends_stream: bool) -> None:
        self.unsent_data += data
        self._is_end_pending = ends_stream

    def encode_data(self, data: bytes, *, ends_stream: bool) -> bytes:
        """As `queue_data` and then `take_output`. Data that can go at once in one frame bypasses the queue."""
        size, windows = len(data), self._send_windows
        is_sendable = size <= _MAX_FRAME_BYTES and size <= windows[_CONNECTION_ID] and size <= windows[_STREAM_ID]
        if not is_sendable or ends_stream or self._output or self.unsent_data:
            self.queue_data(data, ends_stream=ends_stream)
            return self.take_output()
        windows[_CONNECTION_ID] -= size
        windows[_STREAM_ID] -= size
        return _FRAME_HEADER.pack(size << 8 | _DATA, 0, _STREAM_ID) + data

    def queue_ping(self) -> None:
        self._output.append(_encode_frame(_PING, 0, _CONNECTION_ID, bytes(8)))

    def take_output(self) -> bytes:
        if not (self.unsent_data or self._output):
            return b""
        unsent, windows, output = self.unsent_data, self._send_windows, self._output
        while unsent and (size := min(len(unsent), _MAX_FRAME_BYTES, windows[0], windows[1])) > 0:
            flags = _END_STREAM if self._is_end_pending and size == len(unsent) else 0
            output.append(_encode_frame(_DATA, flags, _STREAM_ID, unsent[:size]))
            del unsent[:size]
            windows[_CONNECTION_ID] -= size
            windows[_STREAM_ID] -= size
        data = b"".join(output)
        output.clear()
        return data

    def receive(self, received: bytes | memoryview) -> None:
        """Calls the handler for each complete frame. Raises `ProtocolError`."""
        data, offset = self._partial_frame + received, 0
        while len(data) - offset >= _FRAME_HEADER_BYTES:
            length_and_kind, flags, stream_id = _FRAME_HEADER.unpack_from(data, offset)
            length, kind = length_and_kind >> 8, length_and_kind & 0xFF
            if length > _MAX_FRAME_BYTES:
                raise ProtocolError(f"the peer does not speak HTTP/2, or sent a frame of {length} bytes")
            start = offset + _FRAME_HEADER_BYTES
            if start + length > len(data):
                break
            offset = start + length
            if kind == _DATA:
                self._receive_data(flags, data[start:offset])
            else:
                self._receive_control_frame(kind, flags, stream_id & _UINT31_MASK, data[start:offset])
        self._partial_frame = data[offset:]

    def _receive_data(self, flags: int, payload: bytes) -> None:
        self._unacknowledged_bytes += len(payload)
        if self._unacknowledged_bytes >= _RECEIVE_WINDOW_BYTES // 2:
            self._queue_window_update(_CONNECTION_ID, self._unacknowledged_bytes)
            self._queue_window_update(_STREAM_ID, self._unacknowledged_bytes)
            self._unacknowledged_bytes = 0
        self._handler.on_data(_remove_padding(payload) if flags & _PADDED else payload)
        if flags & _END_STREAM:
            self._handler.on_stream_end()

    def _receive_control_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        """Ignores frames of unknown types, as the RFC requires."""
        if kind in (_HEADERS, _CONTINUATION):
            self._receive_header_fragment(kind, flags, payload)
        elif kind == _WINDOW_UPDATE:
            if len(payload) != 4 or stream_id > _STREAM_ID:
                raise ProtocolError(f"invalid WINDOW_UPDATE of {len(payload)} bytes for stream {stream_id}")
            self._send_windows[stream_id] += int.from_bytes(payload) & _UINT31_MASK
        elif kind == _SETTINGS and not flags & _ACK:
            self._apply_settings(payload)
        elif kind == _PING and not flags & _ACK:
            self._output.append(_encode_frame(_PING, _ACK, _CONNECTION_ID, payload))
        elif kind == _GOAWAY:
            self._handler.on_go_away()
        elif kind == _RST_STREAM:
            self._handler.on_stream_end()

    def _receive_header_fragment(self, kind: int, flags: int, payload: bytes) -> None:
        if kind == _HEADERS:
            self._header_flags = flags
            payload = _remove_padding(payload) if flags & _PADDED else payload
            payload = payload[_PRIORITY_BYTES:] if flags & _PRIORITY else payload
        self._header_block += payload
        if len(self._header_block) > _MAX_HEADER_BLOCK_BYTES:
            raise ProtocolError(f"a header block exceeds {_MAX_HEADER_BLOCK_BYTES} bytes")
        if flags & _END_HEADERS:
            block, self._header_block = self._header_block, b""
            try:
                headers = cast(Iterable[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
            except HPACKError as error:
                raise ProtocolError(f"invalid header block: {error}") from None
            self._handler.on_headers(dict(headers))
            if self._header_flags & _END_STREAM:
                self._handler.on_stream_end()

    def _apply_settings(self, payload: bytes) -> None:
        if len(payload) % _SETTING.size:
            raise ProtocolError(f"invalid SETTINGS of {len(payload)} bytes")
        # No other setting limits a client that has sent its only header block, and keeps to the default frame size.
        for identifier, value in _SETTING.iter_unpack(payload):
            if identifier == _INITIAL_WINDOW_SIZE:
                self._send_windows[_STREAM_ID] += value - self._initial_send_window
                self._initial_send_window = value
        self._output.append(_encode_frame(_SETTINGS, _ACK, _CONNECTION_ID, b""))

    def _queue_window_update(self, stream_id: int, increment: int) -> None:
        self._output.append(_encode_frame(_WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4)))
