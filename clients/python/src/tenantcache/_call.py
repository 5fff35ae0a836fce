"""One operation, from its submission to its result."""

import functools
import time
from collections.abc import Collection
from typing import Any, Protocol

from opentelemetry import context, trace

from tenantcache.errors import InvalidArgumentError

CHUNK_BYTES = 256 << 10
# A frame that is too large for the server would end the stream, and with it everyone's calls.
_MAX_REQUEST_BYTES = 8 << 20

READS = frozenset(
    {
        "get",
        "refresh",
        "inspect",
        "list_keys",
        "list_spaces",
        "get_or_lease",
        "get_counter",
        "contains_members",
        "list_members",
        "check_health",
    }
)
REMOVALS = frozenset({"remove", "invalidate_tag", "invalidate_tenant"})
# After one of these, a load of one of its keys that is already running may hold an outdated value.
KEY_WRITES = frozenset({"set", "remove", "get_and_remove", "transact"})

DEFAULT_SPACE = "_"

Scope = tuple[str, str]
"""A tenant and a space. Empty means the credential's own, and the default."""

# Leases must count time in suspend, which Linux's monotonic clock does not.
now = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic


def match_tenant_aliases(tenant: str, among: Collection[str]) -> list[str]:
    """Returns the names in `among` that may denote `tenant`. The empty name may denote any tenant."""
    return [name for name in (tenant, "") if name in among] if tenant else list(among)


class Waiter(Protocol):
    """The part of `asyncio.Future` that a blocked thread has too. Errors are results, so that none goes unretrieved."""

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...


def get_traceparent(span: trace.Span | None = None) -> str:
    """The W3C context of `span`, or of the current span. Empty unless it is sampled."""
    span = span or trace.get_current_span()
    if span is trace.INVALID_SPAN or not (ids := span.get_span_context()).trace_flags.sampled:
        return ""
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"


class Call:
    """`op` names a field of the protocol's Call, or is `check_health`. A plain read has its encoded key as `request`.

    The result is a CacheError or the op's response. For a plain read it is a CacheError, the value or None.
    """

    __slots__ = (
        "attempts",
        "deadline",
        "key",
        "op",
        "outdated_replicas",
        "queued",
        "reauthenticated",
        "request",
        "response",
        "scope",
        "started",
        "token",
        "traceparent",
        "value",
        "waiter",
    )

    waiter: Waiter

    def __init__(self, scope: Scope, op: str, request: Any, timeout: float, key: str = "", value: bytes = b"") -> None:
        size = len(request) if type(request) is bytes else request.ByteSize()
        if size > _MAX_REQUEST_BYTES:
            raise InvalidArgumentError(f"the key, tags or members take {size} bytes, far above their limits")
        if value and len(value) <= CHUNK_BYTES:
            request.value = value
        self.scope = scope
        self.op = op
        self.request = request
        self.key = key
        self.value = value
        self.started = now()
        self.deadline = self.started + timeout
        # An empty context has no span, and is cheaper to detect.
        self.traceparent = get_traceparent() if context.get_current() else ""
        self.attempts = 0
        self.token = ""
        self.reauthenticated = False
        self.queued = False
        # The names of the replicas that refused this call with PLACEMENT_OUTDATED.
        self.outdated_replicas: tuple[str, ...] = ()
        self.response: Any = None

    def get_keys(self) -> list[str]:
        """The keys that the call reads or writes. The empty key stands for any, as in a listing."""
        if self.op == "transact":
            return [item.key for item in self.request.items]
        return [self.key or getattr(self.request, "key", "")]

    def finish(self, result: object) -> None:
        if not self.waiter.done():
            self.waiter.set_result(result)
