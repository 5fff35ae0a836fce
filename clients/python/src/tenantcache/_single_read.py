"""The frames of a plain read that is sent alone, as a sequential caller's are.

This exists only for speed: to build and parse these two frames as protobuf messages takes a fifth of such a call.
"""

import functools
import re

from tenantcache.v1.stream_pb2 import PackedGets, StreamRequest

# With a constant call id, the frames vary in few bytes. A stream has at most one outstanding call with this id.
SINGLE_READ_ID = 1

_match_value_header = re.compile(
    rb"""
    \x32 [\x80-\xff]? [\x00-\x7f]             # StreamResponse.values, and its size
    \x0a \x01 \x01                            # ids, with only SINGLE_READ_ID
    \x12 (?: \x01 . | \x02 . . )              # lengths
    \x22 ( [\x80-\xff]? [\x00-\x7f] )         # values, and its size
    """,
    re.VERBOSE | re.DOTALL,
).match


@functools.lru_cache(maxsize=8192)
def encode_read_header(handle: int, key_length: int) -> bytes:
    """A serialized `StreamRequest` without the key, which is its last field."""
    gets = PackedGets(ids=[SINGLE_READ_ID], handles=[handle], key_lengths=[key_length], keys=bytes(key_length))
    frame = StreamRequest(gets=gets).SerializeToString()
    return frame[: len(frame) - key_length]


def decode_value(frame: bytes) -> bytes | None:
    """The read's value, if it is below 16 KiB and the serialized `StreamResponse` has nothing else. Otherwise None."""
    if header := _match_value_header(frame):
        value, varint = frame[header.end() :], int.from_bytes(header[1], "little")
        if len(value) == (varint >> 8 << 7) | (varint & 0x7F):
            return value
    return None
