"""Every operation, written once. `Client` runs these same coroutines, so they use only what `View` has."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, Self, Unpack, cast, overload

from tenantcache._call import Call
from tenantcache._fields import create_entry_options, to_duration, to_seconds, to_string_list
from tenantcache._loading import GetOrCreate
from tenantcache._locking import AsyncLock
from tenantcache._purge import Responses
from tenantcache._runtime import AsyncioRuntime
from tenantcache._transactions import TransactItem, TransactResult, decode_result, encode_request
from tenantcache._view import View
from tenantcache.errors import CacheError, InvalidArgumentError
from tenantcache.serializers import Serializer
from tenantcache.v1 import entries_pb2 as entries
from tenantcache.v1 import purge_pb2 as purges
from tenantcache.v1 import structures_pb2 as structures
from tenantcache.values import Aging, Entry, EntryInfo, IncrementOptions, Loaded, Seconds

FILL_WAIT_SECONDS = 30.0
LOCK_TTL_SECONDS = 30.0
LOCK_WAIT_SECONDS = 30.0
_PAGE_SIZE = 1000


async def _list_all_pages(view: View[Any], op: str, request: Any, field: str) -> list[str]:
    # A name may appear on several pages.
    names: dict[str, None] = {}
    while True:
        page = await view._call(op, request)
        names.update(dict.fromkeys(getattr(page, field)))
        if not page.next_page_token:
            return list(names)
        request.page_token = page.next_page_token


def _start_purge(view: View[Any], request: purges.PurgeRequest, space: str) -> AsyncIterator[purges.PurgeResponse]:
    if not request.dry_run:
        view._runtime.flights.invalidate_loads(view._scope[0])
    return Responses(view._runtime, "Purge", request, purges.PurgeResponse, (view._scope[0], space))


def _create_set_call[T](view: View[T], request: entries.SetRequest, value: T) -> Call:
    return view._create_call("set", request, request.key, view._serializer.dumps(value))


class AsyncClient[T = bytes](View[T]):
    """The client for asyncio. Calls that tasks make at the same time travel in one frame."""

    _runtime_type = AsyncioRuntime

    def with_serializer[U](self, serializer: Serializer[U]) -> AsyncClient[U]:
        """A view whose values have another type."""
        return cast("AsyncClient[U]", self._with(_serializer=serializer))

    async def close(self) -> None:
        """Closes the connections, for every view."""
        await cast(AsyncioRuntime, self._runtime).close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def check_health(self) -> None:
        """Raises `CacheError` unless a replica answers on the stream within the timeout. Needs no tenant."""
        if isinstance(
            result := await self._runtime.submit(Call(self._scope, "check_health", b"", self._timeout)), CacheError
        ):
            raise result

    async def get[U](self, key: str, default: U | None = None) -> T | U | None:
        """The value, or `default` for a miss. An outage is an error, never a miss."""
        if (result := self._get_near_cached(key)) is None:
            result = await self._submit(self._create_read(key))
        return self._decode_read(key, result, default)

    async def get_entry(self, key: str, *, allow_stale: bool = False) -> Entry[T] | None:
        """The value with its version and the time left, from the service. In an outage, it may be marked `stale`."""
        try:
            response = await self._call("get", entries.GetRequest(key=key, allow_stale=allow_stale), key)
        except CacheError as error:
            if (stale := self._get_stale_values([key], error)) is None:
                raise
            return Entry(self._serializer.loads(stale[0]), ttl=timedelta(0), version=0, stale=True)
        if not response.found:
            return None
        return Entry(
            self._serializer.loads(response.value), response.ttl.ToTimedelta(), response.version, response.stale
        )

    async def get_many(self, keys: Iterable[str]) -> dict[str, T]:
        """The hits."""
        found = {key: self._get_near_cached(key) for key in to_string_list("keys", keys)}
        missing = [key for key, data in found.items() if data is None]
        try:
            values = await self._send_all("GetMany", [self._create_read(key) for key in missing])
        except CacheError as error:
            # All or none, since a key that is left out would look like a miss.
            if (stale := self._get_stale_values(missing, error)) is None:
                raise
            values = stale
        found.update(zip(missing, values, strict=True))
        return {key: self._serializer.loads(data) for key, data in found.items() if data is not None}

    async def set(
        self,
        key: str,
        value: T,
        *,
        ttl: Seconds | None = None,
        tags: Iterable[str] = (),
        if_absent: bool = False,
        if_version: int | None = None,
        keep_ttl: bool = False,
        request_id: str | None = None,
        **aging: Unpack[Aging],
    ) -> bool:
        """Stores a value. Returns False only if a condition did not hold.

        `keep_ttl` keeps the deadline of the key's live value, and `ttl` then applies only if it has none. Repeating a
        conditional write with the same `request_id` within a minute (2 s at a very high rate) returns True again
        if the first was stored.
        """
        if if_absent and if_version is not None:
            raise TypeError("give if_absent or if_version, not both")
        request = entries.SetRequest(
            key=key,
            ttl=to_duration(ttl),
            tags=to_string_list("tags", tags),
            options=create_entry_options(**aging),
            keep_ttl=keep_ttl,
            request_id=request_id or "",
        )
        if if_absent:
            request.if_absent = True
        elif if_version is not None:
            request.if_version = if_version
        return bool((await self._send(_create_set_call(self, request, value))).stored)

    async def set_many(
        self, values: Mapping[str, T], *, ttl: Seconds | None = None, tags: Iterable[str] = (), **aging: Unpack[Aging]
    ) -> None:
        """Stores each value on its own: after an error, the others may be stored."""
        shared: dict[str, Any] = {
            "ttl": to_duration(ttl),
            "tags": to_string_list("tags", tags),
            "options": create_entry_options(**aging),
        }
        await self._send_all(
            "SetMany", [_create_set_call(self, entries.SetRequest(key=key, **shared), values[key]) for key in values]
        )

    async def get_or_create(
        self,
        key: str,
        loader: Callable[[], T | Loaded[T] | Awaitable[T | Loaded[T]]],
        *,
        ttl: Seconds | None = None,
        tags: Iterable[str] = (),
        wait: Seconds = FILL_WAIT_SECONDS,
        **aging: Unpack[Aging],
    ) -> T:
        """The value, loaded on a miss by one caller in the fleet. The others wait for it up to `wait`, then load too.

        If the service is down or the cached value does not decode, this reports it to `on_fault` and calls the loader.
        """
        if (data := self._get_near_cached(key)) is not None:
            # A value that does not decode is read again from the service, with its version, and reported then.
            with suppress(Exception):
                return self._serializer.loads(data)
        return await GetOrCreate(
            self,
            key,
            loader,
            ttl=None if ttl is None else to_seconds(ttl, "ttl"),
            tags=to_string_list("tags", tags),
            wait=to_seconds(wait, "wait"),
            options=create_entry_options(**aging),
        ).run()

    async def get_and_remove[U](self, key: str, default: U | None = None) -> T | U | None:
        """Removes a value and returns it, or `default`. One caller in the fleet gets it. Never resent or queued."""
        response = await self._call("get_and_remove", entries.GetAndRemoveRequest(key=key))
        return self._serializer.loads(response.value) if response.found else default

    async def transact(self, items: Iterable[TransactItem[T]], *, request_id: str | None = None) -> TransactResult:
        """Checks the conditions of 1 to 100 items with distinct keys, and then applies all of their changes, or none.

        It is never resent or queued. A repeat with the same `request_id` and keys within a minute (2 s at a very high
        rate) gets the first result, also if a condition did not hold, so it is safe after `OutcomeUnknownError`.
        """
        request = encode_request(items, request_id, self._serializer)
        return decode_result(request, await self._call("transact", request))

    async def set_ttl(self, key: str, ttl: Seconds | None) -> bool:
        """Changes only the deadline of a value, a counter or a set. Returns whether the key has a live entry."""
        return bool((await self._call("set_ttl", entries.SetTtlRequest(key=key, ttl=to_duration(ttl)))).found)

    async def remove(self, key: str) -> bool:
        """Removes a key of any kind, and returns whether it had a live entry. Of concurrent calls, one gets True.

        In an outage or over a limit, this raises `OutcomeUnknownError` and is queued.
        """
        return bool((await self._call("remove", entries.RemoveRequest(key=key))).existed)

    async def remove_many(self, keys: Iterable[str]) -> None:
        """Removes each key on its own, as `remove` does."""
        await self._send_all(
            "RemoveMany",
            [self._create_call("remove", entries.RemoveRequest(key=key)) for key in to_string_list("keys", keys)],
        )

    async def invalidate_tag(self, tag: str) -> None:
        """Invalidates every entry with the tag, or for `*` the whole space. Queued in an outage."""
        await self._call("invalidate_tag", entries.InvalidateTagRequest(tag=tag))

    async def invalidate_tenant(self) -> None:
        """Invalidates every space of the tenant. Queued in an outage."""
        await self._call("invalidate_tenant", entries.InvalidateTenantRequest())

    async def refresh(self, key: str) -> bool:
        """Restarts a sliding window. Returns whether the key has a value."""
        return bool((await self._call("refresh", entries.RefreshRequest(key=key))).found)

    async def inspect(self, key: str) -> EntryInfo | None:
        """Describes a key without renewing it."""
        info = await self._call("inspect", entries.InspectRequest(key=key))
        if not info.found:
            return None
        return EntryInfo(
            kind=entries.EntryKind.Name(info.kind),
            size=info.size,
            ttl=info.ttl.ToTimedelta(),
            tags=list(info.tags),
            level=entries.CacheLevel.Name(info.level),
            version=info.version,
            stale=info.stale,
            sliding=info.sliding.ToTimedelta() or None,
        )

    async def list_keys(self, prefix: str = "") -> list[str]:
        """The live keys that start with the prefix, in no order."""
        return await _list_all_pages(
            self, "list_keys", entries.ListKeysRequest(prefix=prefix, page_size=_PAGE_SIZE), "keys"
        )

    async def list_spaces(self) -> list[str]:
        """The tenant's spaces that have stored entries and that the credential may read, in no order."""
        return await _list_all_pages(self, "list_spaces", entries.ListSpacesRequest(), "spaces")

    def purge(
        self,
        *,
        key_prefix: str | None = None,
        tag: str | None = None,
        space: str | None = None,
        dry_run: bool = False,
        exact_ids: bool = False,
    ) -> AsyncIterator[purges.PurgeResponse]:
        """Starts to delete entries physically, and iterates over the progress.

        `key_prefix` and `tag` apply to this view's space, unless `space` names another, or is `*` for all. With none of
        the three, this purges the whole tenant, unless the view names a space: then it is refused as ambiguous.

        It ends with `IncompleteError` if no space was named and other spaces have matching entries, or, without
        `exact_ids`, if a tenant or space whose id differs only by case has some.
        """
        if self._scope[1] and key_prefix is tag is space is None:
            raise InvalidArgumentError(f"purge() is ambiguous: use purge(space={self._scope[1]!r}) or purge_tenant()")
        request = purges.PurgeRequest(space=space, key_prefix=key_prefix, tag=tag, dry_run=dry_run, exact_ids=exact_ids)
        return _start_purge(self, request, self._scope[1])

    def purge_tenant(self, *, dry_run: bool = False, exact_ids: bool = False) -> AsyncIterator[purges.PurgeResponse]:
        """As `purge`, for every space of the tenant, whichever this view names."""
        return _start_purge(self, purges.PurgeRequest(dry_run=dry_run, exact_ids=exact_ids), "")

    async def get_purge_receipt(self, purge_id: str) -> purges.PurgeReceipt:
        """The record of an earlier purge, by the `id` in its progress."""
        request = purges.GetPurgeReceiptRequest(id=purge_id)
        responses = Responses(self._runtime, "GetPurgeReceipt", request, purges.GetPurgeReceiptResponse, self._scope)
        (response,) = [response async for response in responses]
        return response.receipt

    @overload
    async def increment(
        self, key: str, delta: int = 1, *, if_exists: Literal[False] = False, **options: Unpack[IncrementOptions]
    ) -> int: ...

    @overload
    async def increment(
        self, key: str, delta: int = 1, *, if_exists: bool, **options: Unpack[IncrementOptions]
    ) -> int | None: ...

    async def increment(
        self,
        key: str,
        delta: int = 1,
        *,
        if_exists: bool = False,
        ttl: Seconds | None = None,
        tags: Iterable[str] = (),
        request_id: str | None = None,
    ) -> int | None:
        """Adds to a counter, or to a value that is a 64-bit integer in decimal, and returns the sum.

        `ttl` and `tags` apply if this creates a counter. With `if_exists` it creates none, and returns None for a miss.
        After `OutcomeUnknownError`, repeat the call with the same `request_id` to add `delta` exactly once.
        """
        request = structures.IncrementRequest(
            key=key,
            delta=delta,
            request_id=request_id or "",
            # The client never resends a write, so without the caller's id the service needs no record of it.
            never_repeated=not request_id,
            ttl=to_duration(ttl),
            tags=to_string_list("tags", tags),
            if_exists=if_exists,
        )
        response = await self._call("increment", request)
        return None if response.missing else int(response.value)

    async def get_counter(self, key: str) -> int | None:
        counter = await self._call("get_counter", structures.GetCounterRequest(key=key))
        return counter.value if counter.found else None

    def lock(
        self,
        key: str,
        *,
        ttl: Seconds = LOCK_TTL_SECONDS,
        wait: Seconds = LOCK_WAIT_SECONDS,
        tags: Iterable[str] = (),
        on_lost: Callable[[], object] | None = None,
    ) -> AsyncLock:
        """For `async with`: waits up to `wait` for the lock, renews it every third of `ttl`, and releases it.

        If the lock is lost, `is_lost` becomes true, `on_lost` is called, and the block ends with `LockLostError`.
        """
        return AsyncLock(self, key, ttl=ttl, wait=wait, tags=tags, on_lost=on_lost)

    async def acquire_lock(self, key: str, *, ttl: Seconds | None = None, tags: Iterable[str] = ()) -> str | None:
        """Tries once. Returns the owner id that renews and releases the lock, or None if it is taken."""
        owner = secrets.token_hex(16)
        request = structures.AcquireLockRequest(
            key=key, owner=owner, ttl=to_duration(ttl), tags=to_string_list("tags", tags)
        )
        return owner if (await self._call("acquire_lock", request)).acquired else None

    async def renew_lock(self, key: str, owner: str, *, ttl: Seconds | None = None) -> bool:
        """Returns False if the lock was lost."""
        request = structures.RenewLockRequest(key=key, owner=owner, ttl=to_duration(ttl))
        return bool((await self._call("renew_lock", request)).held)

    async def release_lock(self, key: str, owner: str) -> bool:
        """Returns False if the lock was lost."""
        return bool((await self._call("release_lock", structures.ReleaseLockRequest(key=key, owner=owner))).released)

    async def add_members(
        self, key: str, members: Iterable[str], *, ttl: Seconds | None = None, tags: Iterable[str] = ()
    ) -> int:
        """Adds to a set, and returns how many were new. `ttl` and `tags` apply if this creates it."""
        request = structures.AddMembersRequest(
            key=key, members=to_string_list("members", members), ttl=to_duration(ttl), tags=to_string_list("tags", tags)
        )
        return int((await self._call("add_members", request)).added)

    async def remove_members(self, key: str, members: Iterable[str]) -> int:
        """Returns how many were members."""
        request = structures.RemoveMembersRequest(key=key, members=to_string_list("members", members))
        return int((await self._call("remove_members", request)).removed)

    async def contains_members(self, key: str, members: Iterable[str]) -> list[bool]:
        request = structures.ContainsMembersRequest(key=key, members=to_string_list("members", members))
        return list((await self._call("contains_members", request)).contained)

    async def list_members(self, key: str) -> list[str]:
        return await _list_all_pages(
            self, "list_members", structures.ListMembersRequest(key=key, page_size=_PAGE_SIZE), "members"
        )
