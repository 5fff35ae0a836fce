"""How callers reach the session, and wait for it.

Operations are coroutines. For `Client`, what they await blocks instead of suspending, so they run to their end on the
caller's own thread, with its loaders, serializers and context variables, and need no event loop.
"""

import asyncio
import contextvars
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, cast

from tenantcache._blocking_reactor import BlockingReactor, start_thread
from tenantcache._call import Call, Waiter, now
from tenantcache._flights import Flights
from tenantcache._near import NearCache
from tenantcache._reactor import AsyncioReactor, Reactor
from tenantcache._removals import RemovalQueue
from tenantcache._session import Session, create_timeout_error
from tenantcache._settings import Settings
from tenantcache._socket_transport import SocketTransport
from tenantcache._telemetry import Telemetry
from tenantcache._waiters import ThreadWaiter

_STOP_TIMEOUT_SECONDS = 5.0
# How long a caller polls its socket before it leaves the reply to the background thread. This is also the longest that
# it can overlook a result from elsewhere, such as a deadline or another replica.
_DIRECT_READ_TIMEOUT_MS = 10
# The session enforces deadlines. A caller gives up by itself this much later, in case the session cannot run, as when
# a signal handler makes a call while its thread holds the reactor's lock.
_DEADLINE_GRACE_SECONDS = 2.0

_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()
# A child keeps its parent's sessions for ever: to close one would also unregister the parent's sockets from epoll.
_inherited_sessions: list[Session | None] = []


def _reset_runtimes_after_fork() -> None:
    for runtime in _runtimes:
        runtime.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_runtimes_after_fork)


def run_blocking[R](operation: Coroutine[Any, Any, R]) -> R:
    try:
        operation.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    operation.close()
    raise TypeError("Client cannot wait for a coroutine: use AsyncClient")


class Runtime(ABC):
    def __init__(self, settings: Settings, telemetry: Telemetry) -> None:
        self.settings = settings
        self.telemetry = telemetry
        self._is_closed = False
        self._reset_state()
        _runtimes.add(self)
        telemetry.add_client(self)

    def _reset_state(self) -> None:
        self.near: NearCache | None = None
        self._flights = Flights()
        self._removals = RemovalQueue()
        self._session: Session | None = None
        # Called on the reactor when the client closes. Only the reactor changes the set.
        self.close_callbacks: set[Callable[[], None]] = set()
        self._pid = os.getpid()

    def reset_after_fork(self) -> None:
        _inherited_sessions.append(self._session)
        self._reset_state()

    def detect_fork(self) -> None:
        """uWSGI forks without running Python's hooks."""
        if self._pid != os.getpid():
            self.reset_after_fork()

    @property
    def flights(self) -> Flights:
        self.detect_fork()
        return self._flights

    def count_queued_removals(self) -> int:
        return 0 if self._is_closed else len(self._removals)

    def count_suspended_streams(self) -> int:
        return len(near.suspended_streams) if (near := self.near) else 0

    def report_overflows(self) -> None:
        """Runs on a caller's thread, so that `on_fault` can use the client."""
        for fault in self._removals.take_overflows():
            self.settings.on_fault(fault)

    def post(self, callback: Callable[..., object], *args: object) -> None:
        """Calls back on the reactor with the session, unless the client is closed."""
        if not self._is_closed:
            session = self.get_session()
            session.reactor.call_soon_threadsafe(callback, session, *args)

    def send_unawaited(self, call: Call, on_result: Callable[[Any], object] | None = None) -> None:
        """For a timer, which may outlive the session that started it. Runs on the reactor."""
        if self._session:
            self._session.send_unawaited(call, on_result)

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    async def sleep(self, seconds: float) -> None:
        await self.wait_for(self.create_waiter(), seconds)

    def _create_session(self, reactor: Reactor) -> Session:
        return Session(self.settings, reactor, self._removals, self.telemetry.near_cache_reads)

    def _set_session(self, session: Session | None) -> None:
        self._session, self.near = session, session.near if session else None

    def _run_close_callbacks(self) -> None:
        while self.close_callbacks:
            self.close_callbacks.pop()()

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the client is closed")

    @abstractmethod
    def get_session(self) -> Session:
        """Creates it on first use, so that a client can be made at import time."""

    @abstractmethod
    def create_waiter(self) -> Waiter: ...

    @abstractmethod
    async def wait_for(self, waiter: Waiter, timeout: float | None) -> None:
        """Returns when `waiter` is done, or after `timeout` seconds."""

    @abstractmethod
    def submit(self, call: Call) -> Awaitable[Any]:
        """Calls that are submitted before the first of them is awaited share a frame."""

    @abstractmethod
    def spawn(self, operation: Coroutine[Any, Any, None]) -> None: ...


class AsyncioRuntime(Runtime):
    """Uses the caller's event loop."""

    def _reset_state(self) -> None:
        super()._reset_state()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def get_session(self) -> Session:
        self.detect_fork()
        loop = asyncio.get_running_loop()
        if self._session is not None and self._loop is loop:
            return self._session
        self._check_open()
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError("this AsyncClient is in use on another event loop: make one for each loop")
        self._loop, session = loop, self._create_session(AsyncioReactor(loop))
        self._set_session(session)
        session.resume_removals()
        return session

    def create_waiter(self) -> Waiter:
        return asyncio.get_running_loop().create_future()

    async def wait_for(self, waiter: Waiter, timeout: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await cast(asyncio.Future[Any], waiter)

    def submit(self, call: Call) -> Awaitable[Any]:
        session = self.get_session()
        waiter = call.waiter = asyncio.Future[Any](loop=self._loop)
        # The tasks that are ready in this iteration of the loop add their calls to the same frame.
        session.submit(call)
        return waiter

    def spawn(self, operation: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(operation)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._is_closed, session = True, self._session
        self._set_session(None)
        if session is not None and self._loop is asyncio.get_running_loop():
            session.reactor.call_soon(self._run_close_callbacks)
            closed = asyncio.Event()
            session.close(closed.set)
            await closed.wait()


class _PendingCall(ThreadWaiter):
    """Sends its call when it is awaited."""

    __slots__ = ("call", "runtime", "session")

    call: Call
    runtime: BlockingRuntime
    session: Session

    def __await__(self) -> Generator[Any, None, Any]:
        return self.wait_for_result()
        yield

    def wait_for_result(self) -> Any:
        call, deadline = self.call, self.call.deadline
        try:
            if not self._is_done:
                self.runtime.run_session(self.session, call)
            if self._is_done or self.wait(deadline - now() + _DEADLINE_GRACE_SECONDS):
                return self.result
            return create_timeout_error(call)
        finally:
            # Also when a signal handler or gevent raised, which is how a thread is cancelled.
            self._is_done = True
            if self.session.close_error:
                # A replaced session may have queued this call after its successor last checked the removal queue.
                self.runtime.post(Session.resume_removals)
            # The session may keep the call, which must then keep neither the client alive nor itself in a cycle.
            del self.call, self.runtime, self.session


def wait_for_result(submission: Awaitable[Any]) -> Any:
    """As `run_blocking`, and also takes the result of `BlockingRuntime.submit`, which then needs no coroutine."""
    if type(submission) is _PendingCall:
        return submission.wait_for_result()
    return run_blocking(cast("Coroutine[Any, Any, Any]", submission))


def _close_session(session: Session, reactor: BlockingReactor) -> None:
    reactor.call_soon_threadsafe(session.close, reactor.stop)
    reactor.join(_STOP_TIMEOUT_SECONDS)


class BlockingRuntime(Runtime):
    """Has a `BlockingReactor`, whose thread ends with the client or the process."""

    _finalizer: weakref.finalize[..., BlockingRuntime] | None = None

    def _reset_state(self) -> None:
        super()._reset_state()
        # Created before gevent patches a forked worker, so nothing that switches greenlets may run while it is held.
        self._session_lock = threading.Lock()

    def get_session(self) -> Session:
        self.detect_fork()
        return self._session or self._start_session()

    def create_waiter(self) -> Waiter:
        return ThreadWaiter()

    async def wait_for(self, waiter: Waiter, timeout: float | None) -> None:
        cast(ThreadWaiter, waiter).wait(threading.TIMEOUT_MAX if timeout is None else timeout)

    def submit(self, call: Call) -> Awaitable[Any]:
        session = self.get_session()
        pending = call.waiter = _PendingCall()
        pending.call, pending.runtime, pending.session = call, self, session
        session.inbox.append(call)
        return pending

    def run_session(self, session: Session, call: Call) -> None:
        """Sends the submitted calls, and reads the reply to `call` on this thread if no other is reading its socket."""
        reactor: BlockingReactor = session.reactor  # type: ignore[assignment]
        waiter = call.waiter
        try:
            if reactor.lock.locked():
                # Instead of queueing for the lock, concurrent callers share the background thread's next frame.
                session.schedule_flush()
                return
            with reactor.lock:
                transport = session.get_transport(call.scope[0]) if reactor.can_lend_sockets else None
                # Before the write, or a fast reply would wake the background thread.
                borrowed = transport if isinstance(transport, SocketTransport) and transport.try_borrow() else None
                session.flush()
            while borrowed:
                is_readable = not waiter.done() and borrowed.wait_until_readable(_DIRECT_READ_TIMEOUT_MS)
                with reactor.lock:
                    if is_readable:
                        borrowed.read()
                    if waiter.done() or not is_readable:
                        borrowed.end_borrow()
                        return
        except BaseException:
            self._replace_session(session, reactor)
            raise

    def spawn(self, operation: Coroutine[Any, Any, None]) -> None:
        start_thread("tenantcache-reload", contextvars.copy_context().run, run_blocking, operation)

    def close(self) -> None:
        self.detect_fork()
        with self._session_lock:
            self._is_closed, session = True, self._session
            self._set_session(None)
        if session:
            session.reactor.call_soon_threadsafe(self._run_close_callbacks)
        if self._finalizer:
            self._finalizer()

    def _start_session(self) -> Session:
        self._check_open()
        reactor = BlockingReactor()
        if not self._swap_session(None, reactor):
            reactor.stop()
        return self.get_session()

    def _replace_session(self, session: Session, reactor: BlockingReactor) -> None:
        """A signal handler can raise between any two bytecodes, so the session that it interrupted is inconsistent."""
        if replacement := self._swap_session(session, reactor):
            reactor.call_soon_threadsafe(session.abort, "an exception interrupted a thread during the client's I/O")
            reactor.call_soon_threadsafe(replacement.resume_removals)

    def _swap_session(self, expected: Session | None, reactor: BlockingReactor) -> Session | None:
        """Returns the new session, or None if the client was closed or another thread has replaced `expected`."""
        session = self._create_session(reactor)
        with self._session_lock:
            if self._is_closed or self._session is not expected:
                return None
            if self._finalizer:
                self._finalizer.detach()
            self._finalizer = weakref.finalize(self, _close_session, session, reactor)
            self._set_session(session)
        return session
