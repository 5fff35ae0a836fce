"""Drops that carry the key's new value, as "Pushed values" in docs/stream.md specifies."""

import itertools
import time

import pytest

from tenantcache._call import now
from tenantcache._handles import Handles
from tenantcache.v1.entries_pb2 import RemoveRequest
from tenantcache.v1.stream_pb2 import Drop, StreamRequest, StreamResponse
from testbed import wait_until


def write_until_pushed(writer, reader, **options):
    """Returns the value that was pushed. Each read after a plain drop tells the replica that the key is in use."""
    values = (b"%d" % index for index in itertools.count())

    def write_and_read():
        writer.set("k", value := next(values), **options)
        near_value = reader._get_near_cached("k")
        read_value = reader.get("k")
        # On a slow machine, the TTL may elapse before the read.
        if read_value is None and "ttl" in options:
            return None
        assert read_value == value
        return near_value

    return wait_until(write_and_read, "a pushed value")


def test_another_clients_write_is_read_without_a_call(connect, relay, cache):
    reader = connect(relay, near_cache=True)
    values = (b"%d" % index for index in itertools.count())

    def is_read_without_call():
        cache.set("pushed-key", value := next(values))
        request_count = relay.requests.count(b"pushed-key")
        assert reader.get("pushed-key") == value
        return relay.requests.count(b"pushed-key") == request_count

    wait_until(is_read_without_call)


async def test_freshness_of_pushed_values(aconnect):
    writer, reader = aconnect(), aconnect(near_cache=True)
    push_count = 0
    for index in itertools.count():
        # An empty value is a value too.
        await writer.set("k", value := b"%d" % index if index % 5 else b"")
        push_count += reader._get_near_cached("k") is not None
        assert await reader.get("k") == value
        if push_count == 100:
            break
    await writer.remove("k")
    assert await reader.get("k") is None


def test_expiry_of_a_pushed_value(connect, cache):
    reader = connect(near_cache=True)
    write_until_pushed(cache, reader, ttl=0.5)
    expired_by = time.monotonic() + 0.51
    # The reads keep the lease, so that only the entry's own deadline can end it.
    wait_until(lambda: reader.get("other") is None and time.monotonic() > expired_by)
    assert reader.get("k") is None


@pytest.mark.parametrize("near_cache", [True, False])
def test_only_a_near_cache_requests_pushed_values(near_cache):
    Handles(near_cache).bind(frame := StreamRequest(), ("acme", ""), "token")
    assert frame.binds[0].pushed_values is near_cache


class StreamDriver:
    """Applies frames to a real client's stream, in orders that a replica produces only in a race."""

    def __init__(self, cache):
        cache.set("k", b"old")
        wait_until(lambda: cache.get("k") and cache._get_near_cached("k"), "a near-cache hit")
        self.session, self.scope = cache._runtime.get_session(), cache._scope
        (self.stream,) = self.session.fleet.streams

    def push_value(self, near_ms=60_000, **other_fields):
        drop = Drop(handle=self.stream._handles.get_handle(self.scope), key="k", near_ms=near_ms, value=b"pushed")
        self.stream.on_message(StreamResponse(drops=[drop], **other_fields).SerializeToString())

    def get_entry(self):
        """The value and its deadline, whatever the lease."""
        partition = self.session.near.partitions.get(self.scope)
        return partition and self.session.near.entries.get((partition.id, "k"))


@pytest.fixture
def driver(connect):
    return StreamDriver(connect(near_cache=True))


def test_a_lifetime_counts_from_the_lease_request_that_an_earlier_frame_answered(driver):
    with driver.session.reactor.lock:
        requested_at = driver.stream._lease_requested_at = now() - 10
        driver.stream.on_message(StreamResponse(lease={}).SerializeToString())
        driver.stream._lease_requested_at = now()
        driver.push_value(near_ms=2000, lease={})
        assert driver.get_entry() == (b"pushed", requested_at + 2)


@pytest.mark.parametrize(
    "drop_entry",
    [
        pytest.param(lambda driver: driver.stream.unbind([driver.scope]), id="unbind"),
        pytest.param(lambda driver: driver.stream.retire(), id="retired stream"),
        pytest.param(lambda driver: driver.stream._near.drop(driver.scope, "k"), id="own failed write"),
    ],
)
def test_no_revival_by_a_push_of_an_entry_that_the_client_dropped(driver, drop_entry):
    with driver.session.reactor.lock:
        drop_entry(driver)
        driver.push_value()
        assert driver.get_entry() is None


def test_a_queued_removal_hides_a_pushed_value(connect):
    cache = connect(near_cache=True)
    driver = StreamDriver(cache)
    with driver.session.reactor.lock:
        cache._runtime._removals.add(cache._create_call("remove", RemoveRequest(key="k")))
        driver.stream._near.lease_until = now() + 60
        driver.push_value()
        assert driver.get_entry()[0] == b"pushed"
        assert cache._get_near_cached("k") is None
    assert cache.get("k") is None
