"""Which thread does the sync client's I/O, and what an interruption leaves behind."""

import asyncio
import gc
import itertools
import linecache
import sys
import threading

import pytest

from tenantcache import Client, DeadlineExceededError, OutcomeUnknownError
from tenantcache._runtime import run_blocking
from tenantcache._socket_transport import SocketTransport
from tenantcache._stream import Stream
from tenantcache.v1.entries_pb2 import RemoveRequest, SetRequest
from testbed import wait_until


def test_a_sequential_caller_writes_and_reads_its_own_socket_without_an_event_loop(connect, monkeypatch):
    monkeypatch.delattr(asyncio.BaseEventLoop, "run_forever")
    monkeypatch.setattr("tenantcache._runtime._DIRECT_READ_TIMEOUT_MS", 30_000)
    cache, threads = connect(), []
    cache.set("k", b"v")
    for name in ("send_queued", "on_message"):
        method = getattr(Stream, name)
        monkeypatch.setattr(
            Stream, name, lambda *args, method=method: threads.append(threading.current_thread()) or method(*args)
        )
    assert {cache.get("k") for _ in range(50)} == {b"v"}
    # A call that finds the background thread in a timer leaves its I/O to that thread.
    assert threads.count(threading.current_thread()) > 50


def test_an_idle_client_confirms_drops(connect, cache, relay):
    reader = connect(relay, near_cache=True)
    cache.set("k", b"old")
    wait_until(lambda: reader.get("k") and reader._get_near_cached("k"), "a near-cache hit")
    assert reader.get("other") is None
    cache.set("k", b"new")
    wait_until(lambda: not len(reader._runtime.near.entries), "the drop, with no call by the reader")


class InterruptError(TimeoutError):
    """An OSError, which the transport must not mistake for its socket's."""


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_the_client_works_after_an_exception_at_any_line_of_a_call(cache):
    """As from a signal handler. Tracing reaches each line, which a timer would only by chance."""
    cache.set_many({"k": b"v", "other": b"other"})
    for line_index in itertools.count(0, 2):
        remaining = itertools.count(line_index, -1)

        def raise_at_line(frame, event, argument, remaining=remaining):
            # CPython does not check for signals in the exit of a `with` statement.
            is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
            if event == "line" and "tenantcache" in frame.f_globals["__name__"] and not is_with and not next(remaining):
                raise InterruptError
            return raise_at_line

        sys.settrace(raise_at_line)
        try:
            value = cache.get("other")
        except InterruptError:
            value = None
        finally:
            sys.settrace(None)
        assert cache.get("k") == b"v"
        if value == b"other" and line_index > 150:
            break


def test_freshness_when_an_exception_interrupts_the_frame_with_a_drop(connect, monkeypatch):
    cache, on_message = connect(near_cache=True), Stream.on_message
    cache.set("k", b"old")
    wait_until(lambda: cache.get("k") and cache._get_near_cached("k"), "a near-cache hit")

    def interrupt_caller(stream, data):
        if threading.current_thread() is threading.main_thread():
            raise InterruptError
        on_message(stream, data)

    def is_write_interrupted():
        assert cache.set("k", b"old")
        with monkeypatch.context() as patch:
            patch.setattr(Stream, "on_message", interrupt_caller)
            patch.setattr("tenantcache._runtime._DIRECT_READ_TIMEOUT_MS", 30_000)
            try:
                cache.set("k", b"new")
            except InterruptError:
                return True
        return False

    wait_until(is_write_interrupted)
    assert cache.get("k") == b"new"


def test_a_write_that_was_submitted_but_never_awaited_is_not_sent_after_its_deadline(cache):
    call = cache.with_timeout(1e-9)._create_call("set", SetRequest(key="k"), "k", b"late")
    cache._runtime.submit(call)
    assert cache.get("k") is None
    assert call.waiter.result.args == ("timed out before the call could be sent",)


def test_a_call_from_a_signal_handler_during_a_call_cannot_deadlock(cache, monkeypatch):
    monkeypatch.setattr("tenantcache._runtime._DEADLINE_GRACE_SECONDS", 0)
    cache.set("k", b"v")
    with cache._runtime.get_session().reactor.lock, pytest.raises(DeadlineExceededError):
        cache.with_timeout(0.01).get("k")
    assert cache.get("k") == b"v"


def test_a_call_from_a_signal_handler_gets_its_reply_while_its_thread_polls_the_socket(cache, monkeypatch):
    cache.set_many({"k": b"v", "other": b"other"})
    nested_results = []

    def call_then_poll(transport, timeout_ms):
        monkeypatch.undo()
        nested_results.append((cache.get("other"), transport._is_closed))
        return transport.wait_until_readable(timeout_ms)

    monkeypatch.setattr(SocketTransport, "wait_until_readable", call_then_poll)
    wait_until(lambda: cache.get("k") == b"v" and nested_results)
    # An unread socket would time out, and the call would then succeed on a new connection.
    assert nested_results == [(b"other", False)]


def test_a_removal_that_fails_on_a_replaced_session_is_resent(connect, cache):
    cache.set("k", b"v")
    runtime = cache._runtime
    session, is_replaced = runtime.get_session(), threading.Event()
    call = cache._create_call("remove", RemoveRequest(key="k"))
    pending = runtime.submit(call)
    # As if this thread had obtained the session, and were descheduled before it appended its call.
    with session.reactor.lock:
        session.inbox.remove(call)
    runtime._replace_session(session, session.reactor)
    session.reactor.call_soon(is_replaced.set)
    assert is_replaced.wait(30)
    session.inbox.append(call)

    async def await_result():
        return await pending

    assert isinstance(run_blocking(await_result()), OutcomeUnknownError)
    reader = connect()
    wait_until(lambda: reader.get("k") is None, "the removal, with no other call by its client")


def test_a_client_that_is_garbage_collected_ends_its_thread(server, token, tenant):
    client = Client(server.address, token=token, near_cache=True, timeout=30).for_tenant(tenant)
    client.get_or_create("k", lambda: b"v")
    thread = client._runtime.get_session().reactor._thread
    del client
    wait_until(lambda: gc.collect() >= 0 and not thread.is_alive())
