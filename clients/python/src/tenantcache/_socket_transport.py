"""A non-blocking socket of the blocking client, with the callbacks of an asyncio transport."""

import asyncio
import select
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import ExitStack

from tenantcache._endpoint import ReplicaAddress
from tenantcache._poller import Poller

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def open_socket(address: ReplicaAddress, timeout: float) -> socket.socket:
    """Blocks until the socket is connected and any TLS handshake is complete."""
    endpoint = address.endpoint
    with ExitStack() as on_failure:
        if address.host is None:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            connection.connect(endpoint.path)
        else:
            context = endpoint.tls.create_context() if endpoint.tls else None
            connection = on_failure.enter_context(socket.create_connection((address.host, endpoint.port), timeout))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if context:
                connection = context.wrap_socket(connection, server_hostname=endpoint.host)
        connection.setblocking(False)
        on_failure.pop_all()
    return connection


class SocketTransport:
    """Every method but `wait_until_readable` needs the reactor's lock.

    The reactor's thread reads the socket, except while a calling thread has borrowed it to read its own reply.
    """

    def __init__(
        self,
        connection: socket.socket,
        protocol: asyncio.BufferedProtocol,
        poller: Poller,
        call_soon: Callable[..., object],
    ) -> None:
        self._socket = connection
        self._descriptor = connection.fileno()
        self._protocol = protocol
        # `NetworkRpc` has one buffer for all reads.
        self._buffer = protocol.get_buffer(-1)
        self._reactor_poller = poller
        self._call_soon = call_soon
        self._unsent = bytearray()
        self._borrower_poller: select.poll | None = None
        self._borrower_thread_id: int | None = None
        self._is_reactor_reading = True
        self._is_closed = False
        poller.register(self._descriptor, self._handle_events)

    def write(self, data: bytes, /) -> None:
        if self._unsent:
            self._unsent += data
        elif not self._is_closed and (sent_count := self._send(data)) < len(data):
            self._unsent += memoryview(data)[sent_count:]
            self._protocol.pause_writing()
            # Through the reactor, since some selectors notice a change only in their next `select`.
            self._call_soon(self._update_registration)

    def abort(self, error: Exception | None = None) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._reactor_poller.unregister(self._descriptor)
            # On the reactor's thread, since some selectors fail if a socket is closed during their `select`.
            self._call_soon(self._socket.close)
            self._call_soon(self._protocol.connection_lost, error)

    def _handle_events(self) -> None:
        if self._is_reactor_reading:
            self.read()
        if self._unsent and not self._is_closed:
            del self._unsent[: self._send(self._unsent)]
            if not self._unsent:
                self._update_registration()
                self._protocol.resume_writing()

    def read(self) -> None:
        if self._is_closed:
            return
        try:
            if byte_count := self._receive():
                self._protocol.buffer_updated(byte_count)
        except BaseException:
            # Part of a frame may be lost, and with it a drop, so no later lease may be accepted.
            self.abort()
            raise

    def try_borrow(self) -> bool:
        """Keeps incoming data from waking the reactor's thread, until `end_borrow`."""
        thread_id = threading.get_ident()
        if self._borrower_thread_id == thread_id:
            # A signal handler or a finalizer is making a call, and the borrower cannot read until that returns.
            self._is_reactor_reading = True
            self._update_registration()
        if self._borrower_thread_id is not None or self._is_closed:
            return False
        if self._borrower_poller is None:
            self._borrower_poller = select.poll()
            self._borrower_poller.register(self._descriptor, select.POLLIN)
        self._borrower_thread_id, self._is_reactor_reading = thread_id, False
        self._update_registration()
        return True

    def end_borrow(self) -> None:
        self._borrower_thread_id, self._is_reactor_reading = None, True
        self._update_registration()

    def wait_until_readable(self, timeout_ms: int) -> bool:
        poller = self._borrower_poller
        return not self._is_closed and poller is not None and bool(poller.poll(timeout_ms))

    def _receive(self) -> int:
        try:
            byte_count = self._socket.recv_into(self._buffer)
        except _WOULD_BLOCK:
            return 0
        except OSError as error:
            self._abort_on_socket_error(error)
            return 0
        if not byte_count:
            self.abort()
        return byte_count

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except _WOULD_BLOCK:
            return 0
        except OSError as error:
            self._abort_on_socket_error(error)
            return len(data)

    def _abort_on_socket_error(self, error: OSError) -> None:
        # A TimeoutError that a signal handler raised is an OSError too, but has no errno, and belongs to the caller.
        if error.errno is None:
            raise error
        self.abort(error)

    def _update_registration(self) -> None:
        if not self._is_closed:
            self._reactor_poller.modify(self._descriptor, self._is_reactor_reading, len(self._unsent) > 0)
