"""The frames of a read that is sent alone, against the protobuf library."""

import random

import pytest

from replicas import freeze_replica, resume_replica
from tenantcache import UnavailableError
from tenantcache._runtime import wait_for_result
from tenantcache._single_read import SINGLE_READ_ID, decode_value, encode_read_header
from tenantcache.v1.stream_pb2 import PackedGets, PackedValues, StreamRequest, StreamResponse


def serialize_response(value, call_id=SINGLE_READ_ID, near_ms=(), **other_fields):
    values = PackedValues(ids=[call_id], lengths=[len(value) + 1], near_ms=near_ms, values=value)
    return StreamResponse(values=values, **other_fields).SerializeToString()


@pytest.mark.parametrize("handle", [0, 127, 128, 65_535])
def test_a_header_and_its_key_are_a_request(handle):
    for key_length in (0, 1, 112, 113, 127, 128, 20_000):
        key = random.Random(key_length).randbytes(key_length)
        expected = PackedGets(ids=[SINGLE_READ_ID], handles=[handle], key_lengths=[key_length], keys=key)
        assert StreamRequest.FromString(encode_read_header(handle, key_length) + key) == StreamRequest(gets=expected)


def test_a_value_is_decoded_at_every_varint_size():
    for length in [*range(1, 300), 16_000]:
        value = random.Random(length).randbytes(length)
        assert decode_value(serialize_response(value)) == value


@pytest.mark.parametrize(
    "fields",
    [
        {"call_id": SINGLE_READ_ID + 1},
        {"near_ms": [1000]},
        {"drops": [{"key": "k"}]},
        {"replies": [{"id": 2}]},
        {"lease": {"id": 2}},
        {"go_away": True},
    ],
)
def test_a_frame_with_anything_else_is_left_to_the_library(fields):
    for length in range(300):
        assert decode_value(serialize_response(bytes(length), **fields)) is None


def test_a_read_does_not_get_the_reply_of_an_earlier_one_that_timed_out(connect, own_server):
    cache = connect(own_server)
    cache.set_many({"first": b"1", "second": b"2"})
    freeze_replica(own_server)
    with pytest.raises(UnavailableError):
        cache.with_timeout(0.01).get("first")
    pending = cache._submit(cache._create_read("second"))
    with cache._runtime.get_session().reactor.lock:
        cache._runtime.get_session().flush()
    resume_replica(own_server)
    assert wait_for_result(pending) == b"2"
