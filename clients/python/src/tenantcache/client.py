"""The client for threads."""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, Literal, Self, Unpack, cast, overload

from tenantcache._locking import Lock
from tenantcache._runtime import BlockingRuntime, run_blocking, wait_for_result
from tenantcache._view import View
from tenantcache.async_client import FILL_WAIT_SECONDS, LOCK_TTL_SECONDS, LOCK_WAIT_SECONDS, AsyncClient
from tenantcache.serializers import Serializer
from tenantcache.values import Aging, IncrementOptions, Loaded, Seconds


def _make_blocking[U, **P, R](
    operation: Callable[Concatenate[AsyncClient[U], P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Client[U], P], R]:
    @functools.wraps(operation)
    def method(*args: Any, **kwargs: Any) -> R:
        return run_blocking(operation(*args, **kwargs))

    return method


def _make_blocking_iterator[U, **P, R](
    operation: Callable[Concatenate[AsyncClient[U], P], AsyncIterator[R]],
) -> Callable[Concatenate[Client[U], P], Iterator[R]]:
    @functools.wraps(operation)
    def method(*args: Any, **kwargs: Any) -> Iterator[R]:
        items = operation(*args, **kwargs)

        async def next_item() -> Any:
            return await anext(items, None)

        return iter(lambda: run_blocking(next_item()), None)

    return method


class Client[T = bytes](View[T]):
    """Has the operations of `AsyncClient`, and blocks. Share one among threads; it may be made before a fork."""

    _runtime_type = BlockingRuntime

    def with_serializer[U](self, serializer: Serializer[U]) -> Client[U]:
        """A view whose values have another type."""
        return cast("Client[U]", self._with(_serializer=serializer))

    def close(self) -> None:
        """Closes the connections, for every view. This also happens when the process exits."""
        cast(BlockingRuntime, self._runtime).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get[U](self, key: str, default: U | None = None) -> T | U | None:
        """As `AsyncClient.get`."""
        # Not through its coroutine, which would double the cost of a near-cache hit.
        if (result := self._get_near_cached(key)) is None:
            result = wait_for_result(self._submit(self._create_read(key)))
        return self._decode_read(key, result, default)

    def get_or_create(
        self,
        key: str,
        loader: Callable[[], T | Loaded[T]],
        *,
        ttl: Seconds | None = None,
        tags: Iterable[str] = (),
        wait: Seconds = FILL_WAIT_SECONDS,
        **aging: Unpack[Aging],
    ) -> T:
        """As `AsyncClient.get_or_create`. The loader runs on this thread, unless it reloads in the background."""
        view = cast(AsyncClient[T], self)
        return run_blocking(AsyncClient.get_or_create(view, key, loader, ttl=ttl, tags=tags, wait=wait, **aging))

    @overload
    def increment(
        self, key: str, delta: int = 1, *, if_exists: Literal[False] = False, **options: Unpack[IncrementOptions]
    ) -> int: ...

    @overload
    def increment(
        self, key: str, delta: int = 1, *, if_exists: bool, **options: Unpack[IncrementOptions]
    ) -> int | None: ...

    def increment(
        self, key: str, delta: int = 1, *, if_exists: bool = False, **options: Unpack[IncrementOptions]
    ) -> int | None:
        """As `AsyncClient.increment`."""
        view = cast(AsyncClient[T], self)
        return run_blocking(AsyncClient.increment(view, key, delta, if_exists=if_exists, **options))

    def lock(
        self,
        key: str,
        *,
        ttl: Seconds = LOCK_TTL_SECONDS,
        wait: Seconds = LOCK_WAIT_SECONDS,
        tags: Iterable[str] = (),
        on_lost: Callable[[], object] | None = None,
    ) -> Lock:
        """As `AsyncClient.lock`, for `with`. `on_lost` runs on another thread."""
        return Lock(self, key, ttl=ttl, wait=wait, tags=tags, on_lost=on_lost)

    check_health = _make_blocking(AsyncClient.check_health)
    get_and_remove = _make_blocking(AsyncClient.get_and_remove)
    get_entry = _make_blocking(AsyncClient.get_entry)
    get_many = _make_blocking(AsyncClient.get_many)
    set = _make_blocking(AsyncClient.set)
    set_many = _make_blocking(AsyncClient.set_many)
    transact = _make_blocking(AsyncClient.transact)
    set_ttl = _make_blocking(AsyncClient.set_ttl)
    remove = _make_blocking(AsyncClient.remove)
    remove_many = _make_blocking(AsyncClient.remove_many)
    invalidate_tag = _make_blocking(AsyncClient.invalidate_tag)
    invalidate_tenant = _make_blocking(AsyncClient.invalidate_tenant)
    refresh = _make_blocking(AsyncClient.refresh)
    inspect = _make_blocking(AsyncClient.inspect)
    list_keys = _make_blocking(AsyncClient.list_keys)
    list_spaces = _make_blocking(AsyncClient.list_spaces)
    purge = _make_blocking_iterator(AsyncClient.purge)
    purge_tenant = _make_blocking_iterator(AsyncClient.purge_tenant)
    get_purge_receipt = _make_blocking(AsyncClient.get_purge_receipt)
    get_counter = _make_blocking(AsyncClient.get_counter)
    acquire_lock = _make_blocking(AsyncClient.acquire_lock)
    renew_lock = _make_blocking(AsyncClient.renew_lock)
    release_lock = _make_blocking(AsyncClient.release_lock)
    add_members = _make_blocking(AsyncClient.add_members)
    remove_members = _make_blocking(AsyncClient.remove_members)
    contains_members = _make_blocking(AsyncClient.contains_members)
    list_members = _make_blocking(AsyncClient.list_members)
