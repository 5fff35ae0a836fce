"""The handles of one stream."""

from collections import deque

from tenantcache._call import Scope, now
from tenantcache.v1.stream_pb2 import Bound, StreamRequest

MAX_HANDLES = 65_536


class Handles:
    def __init__(self, near_cache: bool) -> None:
        self.bound: dict[Scope, int] = {}
        self.scopes: list[Scope] = []
        self._handles: dict[Scope, int] = {}
        self._near_cache = near_cache
        self._pending_binds: deque[tuple[str, float]] = deque()

    def bind(self, frame: StreamRequest, scope: Scope, token: str) -> int | None:
        """Adds a Bind to the frame. Returns None if the stream has no handle left."""
        if scope not in self._handles:
            if len(self.scopes) == MAX_HANDLES:
                return None
            self._handles[scope] = len(self.scopes)
            self.scopes.append(scope)
        handle = self.bound[scope] = self._handles[scope]
        frame.binds.add(
            handle=handle,
            token=token,
            tenant=scope[0],
            space=scope[1],
            near_cache=self._near_cache,
            pushed_values=self._near_cache,
        )
        self._pending_binds.append((token, now()))
        return handle

    def get_handle(self, scope: Scope) -> int:
        """A scope keeps its handle after an unbind, so that a late Drop cannot apply to another scope."""
        return self._handles[scope]

    def has_pending_binds(self) -> bool:
        return bool(self._pending_binds)

    def complete_bind(self, bound: Bound) -> tuple[str, float | None]:
        """Returns the token that was bound, and when it expires."""
        token, sent_at = self._pending_binds.popleft()
        if bound.HasField("failure"):
            # The next call binds again, since the cause may have passed.
            self.bound.pop(self.scopes[bound.handle], None)
        return token, sent_at + bound.expires_in.ToNanoseconds() / 1e9 if bound.HasField("expires_in") else None
