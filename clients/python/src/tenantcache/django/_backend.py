"""A Django cache backend. Each call goes to the tenant that `tenant_scope` has set, and fails if there is none."""

import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache

from tenantcache.client import Client
from tenantcache.django._serializer import INT64_RANGE
from tenantcache.django._settings import get_shared_client
from tenantcache.errors import OUTAGES, CacheError, FailedPreconditionError
from tenantcache.tenancy import current_tenant
from tenantcache.values import Loaded

_NOT_AN_INT64 = ("ERROR_REASON_WRONG_KIND", "ERROR_REASON_COUNTER_OVERFLOW")

# Just long enough for a removal to be queued, by a caller that has already waited for one timeout.
_QUEUEING_TIMEOUT_SECONDS = 0.001

_update_locks: WeakValueDictionary[tuple[object, ...], threading.Lock] = WeakValueDictionary()


@contextmanager
def serialize_updates(client: Client[Any], key: str) -> Iterator[None]:
    """Keeps this process's threads from contending for `key` at the service. Correctness does not depend on it."""
    # The process id keeps a forked child from waiting for a lock that its parent held.
    lock = _update_locks.setdefault((os.getpid(), client._scope, key), threading.Lock())
    is_acquired = lock.acquire(timeout=client._timeout)
    try:
        yield
    finally:
        if is_acquired:
            lock.release()


class TenantCache(BaseCache):
    """`LOCATION` is the address or a list of addresses. `OPTIONS` are `Client`'s, `tenant` and `outage_as_miss`."""

    def __init__(self, location: str | Sequence[str], params: dict[str, Any]) -> None:
        shared = get_shared_client(location, params.get("OPTIONS", {}))
        self._client, self._has_decimal_integers = shared.client, shared.has_decimal_integers
        self._fixed_view = shared.client.for_tenant(shared.tenant) if shared.tenant else None
        self._last_view: Client[Any] | None = None
        self._ignored_errors = OUTAGES if shared.outage_as_miss else ()
        super().__init__(params)

    @property
    def client(self) -> Client[Any]:
        """The tenant's view, for tags and the other operations that Django lacks. See also `make_key`."""
        if self._fixed_view:
            return self._fixed_view
        # A request's calls are for one tenant, and to create a view costs more than a near-cache hit.
        view = self._last_view
        if view is None or view._scope[0] != current_tenant.get():
            view = self._last_view = self._client.for_current_tenant()
        return view

    def report_fault(self, fault: CacheError) -> None:
        self._client._runtime.settings.on_fault(fault)

    def get_ttl(self, timeout: Any) -> float:
        """Zero means that the value expires at once."""
        timeout = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return math.inf if timeout is None else max(float(timeout), 0)

    @contextmanager
    def _ignore_outage(self, *written_names: str) -> Iterator[None]:
        """With `outage_as_miss`, reports an outage instead of raising it, and skips the rest of the block."""
        try:
            yield
        except self._ignored_errors as fault:
            self.report_fault(fault)
            # The caller believes that it has replaced these values, so they must not be served after the outage.
            with suppress(*OUTAGES):
                self.client.with_timeout(_QUEUEING_TIMEOUT_SECONDS).remove_many(written_names)

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        # Not `_ignore_outage`, whose generator would slow every near-cache hit.
        try:
            return self.client.get(self.make_and_validate_key(key, version), default)
        except self._ignored_errors as fault:
            self.report_fault(fault)
            return default

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        names = {self.make_and_validate_key(key, version): key for key in keys}
        with self._ignore_outage():
            return {names[name]: value for name, value in self.client.get_many(names).items()}
        return {}

    def has_key(self, key: Any, version: int | None = None) -> bool:
        with self._ignore_outage():
            info = self.client.inspect(self.make_and_validate_key(key, version))
            return info is not None and not info.stale
        return False

    def set(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> None:
        self.set_many({key: value}, timeout, version)

    def set_many(self, data: dict[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> list[Any]:
        if not (ttl := self.get_ttl(timeout)):
            self.delete_many(data, version)
            return []
        values = {self.make_and_validate_key(key, version): value for key, value in data.items()}
        with self._ignore_outage(*values):
            self.client.set_many(values, ttl=ttl)
            return []
        return list(data)

    def add(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        if not (ttl := self.get_ttl(timeout)):
            return not self.has_key(key, version)
        with self._ignore_outage():
            return self.client.set(self.make_and_validate_key(key, version), value, ttl=ttl, if_absent=True)
        return False

    def get_or_set(self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> Any:
        ttl = self.get_ttl(timeout)

        def load() -> Loaded[Any]:
            return Loaded(default() if callable(default) else default, ttl=ttl, cache=ttl > 0)

        return self.client.get_or_create(self.make_and_validate_key(key, version), load)

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        if not (ttl := self.get_ttl(timeout)):
            return self.delete(key, version)
        with self._ignore_outage():
            return self.client.set_ttl(self.make_and_validate_key(key, version), ttl)
        return False

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> Any:
        """Atomic, and keeps the entry's deadline and tags."""
        name = self.make_and_validate_key(key, version)
        with self._ignore_outage():
            if (total := self._add_delta(name, delta)) is not None:
                return total
        raise ValueError(f"Key {key!r} not found")

    def _add_delta(self, name: str, delta: int) -> Any:
        """Returns the sum, or None for a miss."""
        client = self.client
        while True:
            if self._has_decimal_integers and type(delta) is int and delta in INT64_RANGE:
                try:
                    return client.increment(name, delta, if_exists=True)
                except FailedPreconditionError as error:
                    if error.reason not in _NOT_AN_INT64:
                        raise
            # The service cannot add to a float, a large integer or a pickled one. The last is rewritten in decimal.
            with serialize_updates(client, name):
                if not ((entry := client.get_entry(name)) and (info := client.inspect(name))):
                    return None
                value = entry.value + delta
                if client.set(name, value, tags=info.tags, if_version=entry.version, keep_ttl=True):
                    return value

    def delete(self, key: Any, version: int | None = None) -> bool:
        with self._ignore_outage():
            return self.client.remove(self.make_and_validate_key(key, version))
        return False

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        with self._ignore_outage():
            self.client.remove_many(self.make_and_validate_key(key, version) for key in keys)

    def clear(self) -> None:
        """Clears this backend's space, for the current tenant only."""
        with self._ignore_outage():
            self.client.invalidate_tag("*")
