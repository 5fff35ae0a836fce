"""Values kept in the process. The reactor writes, and any thread reads."""

import itertools
import sys
from dataclasses import dataclass

from cachebox import LRUCache

from tenantcache._call import DEFAULT_SPACE, READS, Call, Scope, match_tenant_aliases, now
from tenantcache._removals import RemovalQueue
from tenantcache._telemetry import ReadCounts

# The two tuples, the deadline, the value's header and the LRU's node.
_ENTRY_OVERHEAD = 300
_DROPPED = 0

_Key = tuple[int, str]
_Stored = tuple[bytes, float]

_partition_ids = itertools.count(_DROPPED + 1)


def _get_entry_size(key: _Key, stored: _Stored) -> int:
    return sys.getsizeof(key[1]) + len(stored[0]) + _ENTRY_OVERHEAD


@dataclass(slots=True)
class _Partition:
    """One scope's entries from one stream. Changing `id` drops them in constant time, and the LRU evicts them later.

    If `outage_stale_for` is above zero, the partition outlives its stream, and its entries are then stale.
    """

    owner: StreamNearCache
    id: int
    outage_stale_for: float


class NearCache:
    """One LRU, and so one size budget, for all of a client's streams."""

    def __init__(self, max_bytes: int, removals: RemovalQueue, read_counts: ReadCounts) -> None:
        self.last_used = 0.0
        self.entries: LRUCache[_Key, _Stored] = LRUCache(max_bytes, getsizeof=_get_entry_size)
        self.partitions: dict[Scope, _Partition] = {}
        # By tenant, the spaces whose partitions are stale, or will be when their stream ends.
        self.outage_spaces: dict[str, set[str]] = {}
        self.stale_tenants: set[str] = set()
        self.suspended_streams: set[StreamNearCache] = set()
        self._removals = removals
        self._read_counts = read_counts

    def get(self, scope: Scope, key: str) -> bytes | None:
        self.last_used = time = now()
        if not (self._removals.by_tenant and self._removals.may_cover(scope, key)):
            partition = self.partitions.get(scope)
            # Read the lease before `id` and the entry: the drops that it covers were applied before it was set.
            if partition is not None and time < partition.owner.lease_until:
                stored = self.entries.get((partition.id, key))
                if stored is not None and time < stored[1]:
                    self._read_counts.hits += 1
                    return stored[0]
        self._read_counts.misses += 1
        return None

    def get_stale(self, scope: Scope, key: str) -> bytes | None:
        """Only for a read that failed because no replica answered."""
        partition = self.partitions.get(scope)
        if partition is None or not partition.owner.is_closed or self._removals.may_cover(scope, key):
            return None
        stored = self.entries.get((partition.id, key))
        if stored is None or now() >= min(stored[1], partition.owner.last_lease_end) + partition.outage_stale_for:
            return None
        return stored[0]

    def drop_stale_entries(self, tenant: str) -> None:
        for alias in match_tenant_aliases(tenant, self.stale_tenants):
            self.stale_tenants.remove(alias)
            for space in list(self.outage_spaces.get(alias, ())):
                if (owner := self.partitions[alias, space].owner).is_closed:
                    owner.drop_scope((alias, space))

    def drop_covered_entries(self, call: Call) -> None:
        """Keeps what `call` may change from being served in an outage, when no replica can send the drop."""
        if not self.outage_spaces or call.op in READS:
            return
        tenant, space = call.scope
        if call.op == "invalidate_tenant":
            self.drop_outage_entries(tenant)
        elif call.op == "invalidate_tag":
            self.drop_outage_entries(tenant, space or DEFAULT_SPACE)
        else:
            for key in call.get_keys():
                self.drop_outage_entries(tenant, space or DEFAULT_SPACE, key)

    def drop_outage_entries(self, tenant: str, space: str | None = None, key: str | None = None) -> None:
        """Drops entries that are stale or could become so. None selects every space, or every key."""
        for alias in match_tenant_aliases(tenant, self.outage_spaces):
            for name in list(self.outage_spaces[alias]):
                if space in (None, name or DEFAULT_SPACE):
                    owner = self.partitions[alias, name].owner
                    if key is None:
                        owner.drop_scope((alias, name))
                    else:
                        owner.drop((alias, name), key)


class StreamNearCache:
    """One stream's partitions of the near cache, and the lease under which they are served."""

    def __init__(self, shared: NearCache) -> None:
        self.shared = shared
        self.lease_until = 0.0
        self.last_lease_end = 0.0
        self.is_closed = False
        self._partitions: dict[Scope, _Partition] = {}
        self._outage_stale_for: dict[Scope, float] = {}

    @property
    def is_suspended(self) -> bool:
        return self in self.shared.suspended_streams

    def set_lease(self, requested_at: float, seconds: float, *, is_suspended: bool) -> None:
        self.lease_until = requested_at + seconds
        if seconds:
            self.last_lease_end = self.lease_until
        if is_suspended:
            self.shared.suspended_streams.add(self)
        else:
            self.shared.suspended_streams.discard(self)

    def set_outage_stale_for(self, scope: Scope, seconds: float) -> None:
        if seconds != self._outage_stale_for.get(scope, 0):
            self._outage_stale_for[scope] = seconds
            self.drop_scope(scope)

    def put(self, scope: Scope, key: str, value: bytes, expires_at: float) -> None:
        partition = self._partitions.get(scope) or self._create_partition(scope)
        try:
            self.shared.entries.insert((partition.id, key), (value, expires_at))
        except OverflowError:
            self.drop(scope, key)

    def replace(self, scope: Scope, key: str, value: bytes, expires_at: float) -> None:
        """Stores a pushed value, unless the key has no entry.

        The client may have dropped the entry while the push was in transit: for an unbind, after which the replica
        sends no drop for it, or for a failed write, whose old value must not be served in an outage.
        """
        if (partition := self._partitions.get(scope)) and (partition.id, key) in self.shared.entries:
            self.put(scope, key, value, expires_at)

    def drop(self, scope: Scope, key: str) -> None:
        if partition := self._partitions.get(scope):
            self.shared.entries.pop((partition.id, key), None)

    def drop_scope(self, scope: Scope) -> None:
        if partition := self._partitions.pop(scope, None):
            partition.id = _DROPPED
            del self.shared.partitions[scope]
            if partition.outage_stale_for:
                spaces = self.shared.outage_spaces[scope[0]]
                spaces.remove(scope[1])
                if not spaces:
                    del self.shared.outage_spaces[scope[0]]
                    self.shared.stale_tenants.discard(scope[0])

    def close(self) -> float:
        """Returns the seconds for which some entries remain as stale ones. Call `clear` after that."""
        self.lease_until, self.is_closed = 0.0, True
        self.shared.suspended_streams.discard(self)
        for scope, partition in list(self._partitions.items()):
            if partition.outage_stale_for:
                self.shared.stale_tenants.add(scope[0])
            else:
                self.drop_scope(scope)
        if not self._partitions:
            self.clear()
            return 0
        return max(self.last_lease_end - now(), 0) + max(self._outage_stale_for.values())

    def clear(self) -> None:
        for scope in list(self._partitions):
            self.drop_scope(scope)
        self._outage_stale_for.clear()
        if not self.shared.partitions:
            self.shared.entries.clear()

    def _create_partition(self, scope: Scope) -> _Partition:
        if previous := self.shared.partitions.get(scope):
            previous.owner.drop_scope(scope)
        partition = _Partition(self, next(_partition_ids), self._outage_stale_for.get(scope, 0))
        self.shared.partitions[scope] = self._partitions[scope] = partition
        if partition.outage_stale_for:
            self.shared.outage_spaces.setdefault(scope[0], set()).add(scope[1])
        return partition
