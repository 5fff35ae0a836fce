"""The blocking client's reactor: a lock, and a background thread that waits for sockets.

Whoever holds the lock may run the session, so a calling thread can write its request and read its reply itself. The
background thread runs the timers, and reads the sockets that no caller is reading, so an idle client confirms drops.

There is no asyncio loop. Under gevent all greenlets share one OS thread, so a loop in any of them would be the running
loop of every request, and Django refuses ORM calls while there is one.
"""

import asyncio
import contextvars
import heapq
import inspect
import itertools
import math
import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

from tenantcache._call import now
from tenantcache._endpoint import ReplicaAddress
from tenantcache._poller import create_poller
from tenantcache._settings import log
from tenantcache._socket_transport import SocketTransport, open_socket

# Selectors refuse a timeout of more than about 24 days.
_MAX_SELECT_SECONDS = 3600.0
_MIN_TIMER_COMPACTION_SIZE = 256


def start_thread(name: str, function: Callable[..., object], *args: object) -> threading.Thread:
    """Not in an executor, which the application may saturate and which refuses work once the main thread has ended."""
    thread = threading.Thread(target=function, args=args, name=name, daemon=True, context=contextvars.Context())
    thread.start()
    return thread


def _run_awaitable(awaitable: Awaitable[object]) -> object:
    async def await_result() -> object:
        return await awaitable

    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        # This thread is a greenlet. gevent's pool has OS threads, whose event loops the requests cannot see.
        return sys.modules["gevent"].get_hub().threadpool.apply(asyncio.run, (await_result(),))
    return asyncio.run(await_result())


class _Callback:
    __slots__ = ("args", "function")

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.function: Callable[..., object] | None = function
        self.args = args

    def cancel(self) -> None:
        self.function, self.args = None, ()

    def __call__(self, *extra_args: object) -> None:
        if self.function:
            self.function(*self.args, *extra_args)


class BlockingReactor:
    """Implements `Reactor`. A thread that holds `lock` may do whatever a callback may."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._poller = create_poller()
        # False under gevent, where switching to the background greenlet is cheap anyway.
        self.can_lend_sockets = self._poller.is_modifiable_during_wait
        self._ready: deque[Callable[[], None]] = deque()
        self._timers: list[tuple[float, int, _Callback]] = []
        self._timer_compaction_size = _MIN_TIMER_COMPACTION_SIZE
        self._timer_ids = itertools.count()
        # When the background thread's `select` times out. Negative infinity while it will check its queues anyway.
        self._wakeup_time = -math.inf
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._poller.register(self._wakeup_reader.fileno(), self._discard_wakeups)
        self._pid = os.getpid()
        self._is_stopping = False
        self._thread = start_thread("tenantcache", self._run)

    def call_soon(self, callback: Callable[..., object], /, *args: object) -> None:
        self._ready.append(_Callback(callback, *args))
        if self._wakeup_time > -math.inf:
            self._wake_thread()

    call_soon_threadsafe = call_soon

    def call_later(self, delay: float, callback: Callable[..., object], /, *args: object) -> _Callback:
        due_time, timer = now() + delay, _Callback(callback, *args)
        if len(self._timers) >= self._timer_compaction_size:
            self._remove_cancelled_timers()
        heapq.heappush(self._timers, (due_time, next(self._timer_ids), timer))
        if due_time < self._wakeup_time:
            self._wake_thread()
        return timer

    def connect(self, address: ReplicaAddress, protocol: asyncio.BufferedProtocol, timeout: float) -> _Callback:
        def attach_socket(result: socket.socket | Exception) -> None:
            if isinstance(result, Exception):
                protocol.connection_lost(result)
            else:
                transport = SocketTransport(result, protocol, self._poller, self.call_soon)
                protocol.connection_made(cast(asyncio.BaseTransport, transport))

        def connect_socket() -> None:
            try:
                connection = open_socket(address, timeout)
            except (OSError, ValueError) as error:
                self.call_soon(attempt, error)
            else:
                self.call_soon(lambda: attempt(connection) if attempt.function else connection.close())

        attempt = _Callback(attach_socket)
        self._start_helper_thread("tenantcache-connect", connect_socket, attempt)
        return attempt

    def run_user_function(self, function: Callable[[], object], on_result: Callable[[object], None]) -> _Callback:
        def run_function() -> None:
            try:
                result = function()
                if inspect.isawaitable(result):
                    result = _run_awaitable(result)
            except Exception as error:
                result = error
            self.call_soon(completion, result)

        completion = _Callback(on_result)
        self._start_helper_thread("tenantcache-function", run_function, completion)
        return completion

    def notify_user(self, callback: Callable[..., object], /, *args: object) -> None:
        start_thread("tenantcache-callback", callback, *args)

    def stop(self) -> None:
        self._is_stopping = True
        self._wake_thread()

    def join(self, timeout: float) -> None:
        if self._pid == os.getpid() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _remove_cancelled_timers(self) -> None:
        """Otherwise each released lock would leave its timers in the heap for its whole lifetime."""
        # A sorted list is a heap.
        self._timers = sorted(entry for entry in self._timers if entry[2].function)
        self._timer_compaction_size = max(2 * len(self._timers), _MIN_TIMER_COMPACTION_SIZE)

    def _start_helper_thread(self, name: str, function: Callable[[], None], on_error: _Callback) -> None:
        try:
            start_thread(name, function)
        except RuntimeError as error:
            # The process is at its limit of threads, or is exiting.
            self.call_soon(on_error, error)

    def _wake_thread(self) -> None:
        # A full buffer already holds a wakeup, and a closed socket means that the thread has ended.
        if self._pid == os.getpid():
            with suppress(OSError):
                self._wakeup_writer.send(b"\0")

    def _run(self) -> None:
        timeout = 0.0
        while not self._is_stopping:
            handlers = self._poller.wait(timeout)
            # Unlike a thread, a greenlet survives a fork. It must not read its parent's sockets.
            if self._pid != os.getpid():
                self._poller.close()
                return
            with self.lock:
                self._wakeup_time = -math.inf
                self._ready += handlers
                self._queue_due_timers()
                for _ in range(len(self._ready)):
                    try:
                        self._ready.popleft()()
                    except Exception:
                        log.exception("a callback of the client's background thread failed")
                self._wakeup_time = self._timers[0][0] if self._timers else math.inf
            # Read after `_wakeup_time` is set: a callback is either seen here, or wakes the selector.
            timeout = 0 if self._ready else min(max(self._wakeup_time - now(), 0), _MAX_SELECT_SECONDS)
        with self.lock, self._wakeup_reader, self._wakeup_writer:
            self._poller.close()

    def _discard_wakeups(self) -> None:
        with suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)

    def _queue_due_timers(self) -> None:
        current_time = now()
        while self._timers and self._timers[0][0] <= current_time:
            self._ready.append(heapq.heappop(self._timers)[2])
