"""Loads that the callers of one key in this process share, when the service does not store the value for them.

Callers are numbered in order of arrival. Freshness lets a caller take a load's value only if no invalidation was
acknowledged between the start of the load and the caller's arrival, so each load records the last caller it covers.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tenantcache._call import Call, Scope, Waiter, match_tenant_aliases
from tenantcache.values import Loaded


class Completion:
    """An event that threads and tasks can both wait for."""

    def __init__(self) -> None:
        self.done = False
        self._lock = threading.Lock()
        self._waiters: list[Waiter] = []

    def add_waiter(self, waiter: Waiter) -> None:
        with self._lock:
            if self.done:
                waiter.set_result(None)
            else:
                self._waiters.append(waiter)

    def complete(self) -> None:
        with self._lock:
            self.done = True
            for waiter in self._waiters:
                if not waiter.done():
                    waiter.set_result(None)
            self._waiters.clear()


class SharedLoad(Completion):
    """`outcome` stays None if the loading caller is cancelled, or its lease turns out to be invalid."""

    def __init__(self, last_caller: int, *, has_lease: bool = False, started_in_outage: bool = False) -> None:
        super().__init__()
        self.last_caller = last_caller
        self.has_lease = has_lease
        self.started_in_outage = started_in_outage
        self.invalidated = False
        self.outcome: Loaded[bytes] | Exception | None = None

    def covers(self, caller: int) -> bool:
        return caller <= self.last_caller


class Flight:
    """The state of one key, for as long as any caller wants it."""

    def __init__(self) -> None:
        self.last_caller = 0
        # Each caller's latest GetOrLease.
        self.requests: dict[int, Call | None] = {}
        self.load: SharedLoad | None = None
        self._removal: tuple[int, Completion] | None = None
        self._lock = threading.Lock()

    def start_leased_load(self) -> SharedLoad:
        with self._lock:
            self.load = SharedLoad(self.last_caller, has_lease=True)
            return self.load

    def join_or_start_load(self, caller: int, *, is_outage: bool) -> tuple[SharedLoad, bool]:
        """Returns the load to wait for, or a new one and True if `caller` has to run it."""
        with self._lock:
            if load := self.load:
                if load.done and load.outcome is not None and load.covers(caller):
                    return load, False
                if not load.done and (load.covers(caller) or not load.invalidated):
                    return load, False
            self.load = SharedLoad(self.last_caller, started_in_outage=is_outage)
            return self.load, True

    def join_or_start_removal(self, version: int) -> tuple[Completion, bool]:
        """One caller removes each undecodable `version`: a second Remove would end the lease of the reload."""
        with self._lock:
            if self._removal and self._removal[0] == version:
                return self._removal[1], False
            self._removal = version, Completion()
            return self._removal[1], True

    def get_covered_requests(self, load: SharedLoad) -> list[Call]:
        return [request for caller, request in self.requests.copy().items() if request and load.covers(caller)]


class Flights:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[str, dict[Scope, Flight]] = {}

    @contextmanager
    def join_flight(self, scope: Scope, key: str) -> Iterator[tuple[Flight, int]]:
        """Yields the key's flight and the caller's number in it."""
        with self._lock:
            by_scope = self._by_key.setdefault(key, {})
            flight = by_scope.get(scope) or by_scope.setdefault(scope, Flight())
            caller = flight.last_caller = flight.last_caller + 1
            flight.requests[caller] = None
        try:
            yield flight, caller
        finally:
            with self._lock:
                del flight.requests[caller]
                if not flight.requests:
                    del by_scope[scope]
                    if not by_scope:
                        del self._by_key[key]

    def invalidate_loads(self, tenant: str, key: str | None = None) -> None:
        """Keeps later callers from joining a running load of `key`, or with no `key`, any of the tenant's."""
        if not self._by_key:
            return
        with self._lock:
            for by_scope in self._by_key.values() if key is None else [self._by_key.get(key, {})]:
                for scope, flight in by_scope.items():
                    if flight.load and match_tenant_aliases(tenant, [scope[0]]):
                        flight.load.invalidated = True
