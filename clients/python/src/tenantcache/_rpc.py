"""One gRPC call: the interface that the network and the fake both implement."""

from typing import Protocol

from google.protobuf.message import Message

from tenantcache._reactor import Transport
from tenantcache.errors import CacheError


class Listener(Protocol):
    def on_data(self) -> None:
        """Part of a message arrived. Unlike other HTTP/2 frames, it cannot originate from a proxy."""

    def on_message(self, data: bytes) -> None: ...

    def on_writable(self) -> None: ...

    def on_idle(self) -> None:
        """Nothing was received for two checks. Request a response, or the connection will time out."""

    def on_go_away(self) -> None: ...

    def on_end(self, error: CacheError | None) -> None: ...


class Rpc(Protocol):
    """`is_aborted` means that the call ended without a status from the service."""

    transport: Transport | None
    is_ended: bool
    is_aborted: bool
    is_timed_out: bool

    @property
    def is_writable(self) -> bool: ...

    def send(self, message: Message, *, last: bool = False) -> None: ...

    def send_serialized(self, data: bytes, *, last: bool = False) -> None:
        """`data` is a serialized `StreamRequest`."""

    def ping(self) -> None: ...

    def abort(self, cause: str, *, is_timeout: bool = False) -> None: ...
