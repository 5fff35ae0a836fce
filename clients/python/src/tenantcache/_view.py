"""A client's options and its views, which `Client` and `AsyncClient` have in common."""

from collections.abc import Awaitable, Callable, Iterable
from os import PathLike
from typing import Any, ClassVar, Self

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from tenantcache._call import KEY_WRITES, REMOVALS, Call
from tenantcache._credential import create_token_source
from tenantcache._endpoint import Tls, parse_endpoints
from tenantcache._fields import to_seconds
from tenantcache._runtime import Runtime
from tenantcache._settings import Settings, Token, log_fault
from tenantcache._telemetry import Telemetry, get_rpc_name
from tenantcache.errors import (
    CREDENTIAL_MISSING,
    CacheError,
    InvalidArgumentError,
    OutcomeUnknownError,
    StaleValueError,
    UnavailableError,
)
from tenantcache.serializers import BYTES, Serializer
from tenantcache.tenancy import TenantId, current_tenant, format_tenant_id, is_legal_id
from tenantcache.values import Seconds

# A large batch goes in slices, so that it does not fill the server's queue.
_BATCH_SLICE = 1000


def validate_name(kind: str, name: object) -> str:
    """The protocol takes an empty name for the default, to which a view must never fall back."""
    if not name:
        reason = "ERROR_REASON_TENANT_REQUIRED" if kind == "tenant" else None
        raise InvalidArgumentError(f"no {kind} was given", reason)
    if not (isinstance(name, str) and is_legal_id(name)):
        advice = ": map_tenant_id() converts any other id" if kind == "tenant" else ""
        raise InvalidArgumentError(f"a {kind} must be a string of 1 to 64 of A-Z a-z 0-9 . _ -{advice}")
    return name


def _validate_timeout(timeout: Seconds) -> float:
    if not to_seconds(timeout, "timeout"):
        raise InvalidArgumentError("timeout must be above zero")
    return to_seconds(timeout)


def _parse_tenants_without_affinity(tenants: Iterable[TenantId]) -> frozenset[str]:
    if isinstance(tenants, str) or not isinstance(tenants, Iterable):
        raise TypeError(f"tenants_without_affinity must be a collection of tenant ids, not {type(tenants).__name__}")
    try:
        return frozenset("*" if tenant == "*" else validate_tenant(tenant) for tenant in tenants)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"tenants_without_affinity is invalid: {error}") from None


def validate_tenant(tenant: TenantId) -> str:
    return validate_name("tenant", format_tenant_id(tenant))


class View[T = bytes]:
    _runtime_type: ClassVar[type[Runtime]]
    _always_has_fallback: ClassVar[bool] = False

    def __init__(
        self,
        address: str,
        *,
        token: Token = "",
        token_file: str | PathLike[str] | None = None,
        space: str | None = None,
        serializer: Serializer[T] = BYTES,  # type: ignore[assignment]
        near_cache: bool = False,
        near_cache_bytes: int = 64 << 20,
        timeout: Seconds = 5.0,
        tls: Tls | None = None,
        tenants_without_affinity: Iterable[TenantId] = (),
        on_fault: Callable[[CacheError], object] = log_fault,
        meter_provider: MeterProvider | None = None,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        """Connects on first use. The README describes the options."""
        # The string "false", as from an environment variable, would be true.
        if isinstance(near_cache, str):
            raise TypeError(f"near_cache must be True or False, not {near_cache!r}")
        if not (isinstance(near_cache_bytes, int) and near_cache_bytes > 0):
            raise InvalidArgumentError(f"near_cache_bytes must be an integer above zero, not {near_cache_bytes!r}")
        if not callable(on_fault):
            raise TypeError(f"on_fault must be a function, not {type(on_fault).__name__}")
        self._scope = ("", "" if space is None else validate_name("space", space))
        self._serializer = serializer
        self._timeout = _validate_timeout(timeout)
        endpoints, token_source = parse_endpoints(address, tls), create_token_source(token, token_file)
        settings = Settings(
            endpoints=endpoints,
            tenants_without_affinity=_parse_tenants_without_affinity(tenants_without_affinity),
            # The fake needs no credential, and a test may have no access to the application's.
            token="" if endpoints[0].is_fake else token_source,
            near_cache_bytes=near_cache_bytes if near_cache else 0,
            timeout=self._timeout,
            on_fault=on_fault,
            always_has_fallback=self._always_has_fallback,
        )
        self._runtime = self._runtime_type(settings, Telemetry(meter_provider, tracer_provider))

    def for_tenant(self, tenant: TenantId) -> Self:
        """A view of one tenant, over the same connections and near cache. Cheap enough to make for each request."""
        return self._with(_scope=(validate_tenant(tenant), self._scope[1]))

    def for_current_tenant(self) -> Self:
        """A view of the tenant that `tenant_scope` has set. Fails if there is none."""
        if (tenant := current_tenant.get()) is None:
            raise InvalidArgumentError("no tenant is set: use tenant_scope()", "ERROR_REASON_TENANT_REQUIRED")
        return self.for_tenant(tenant)

    def for_space(self, space: str) -> Self:
        """A view of another space of the same tenant."""
        return self._with(_scope=(self._scope[0], validate_name("space", space)))

    def with_timeout(self, timeout: Seconds) -> Self:
        """A view whose calls have another deadline."""
        return self._with(_timeout=_validate_timeout(timeout))

    def _with(self, **changes: object) -> Self:
        view = object.__new__(type(self))
        view.__dict__.update(self.__dict__, **changes)
        return view

    def _get_near_cached(self, key: str) -> bytes | None:
        runtime = self._runtime
        if not runtime.settings.near_cache_bytes:
            return None
        runtime.detect_fork()
        if near := runtime.near:
            return near.get(self._scope, key)
        # The near cache is created with the session, by the first call.
        runtime.telemetry.near_cache_reads.misses += 1
        return None

    def _get_stale_values(self, keys: list[str], error: CacheError) -> list[bytes] | None:
        """If `error` means that no replica answered, and every key has a stale entry, reports and returns those."""
        near = self._runtime.near
        # An error that a replica sent has already dropped the tenant's stale entries.
        if near is None or not isinstance(error, UnavailableError) or error.reason == CREDENTIAL_MISSING:
            return None
        values = [value for key in keys if (value := near.get_stale(self._scope, key)) is not None]
        if len(values) < len(keys):
            return None
        fault = StaleValueError(f"the near cache served a stale value: {error}", error.reason)
        fault.__cause__ = error
        self._runtime.settings.on_fault(fault)
        return values

    def _create_read(self, key: str) -> Call:
        return Call(self._scope, "get", str.encode(key), self._timeout, key)

    def _decode_read[U](self, key: str, result: bytes | CacheError | None, default: U) -> T | U:
        """Raises an error, unless a stale value can replace it."""
        if isinstance(result, bytes):
            return self._serializer.loads(result)
        if result is None:
            return default
        self._runtime.report_overflows()
        if (stale := self._get_stale_values([key], result)) is None:
            raise result
        return self._serializer.loads(stale[0])

    def _create_call(self, op: str, request: Any, key: str = "", value: bytes = b"") -> Call:
        call = Call(self._scope, op, request, self._timeout, key, value)
        if op in KEY_WRITES:
            for written_key in call.get_keys():
                self._runtime.flights.invalidate_loads(self._scope[0], written_key)
        elif op in REMOVALS:
            self._runtime.flights.invalidate_loads(self._scope[0])
        return call

    def _submit(self, call: Call) -> Awaitable[Any]:
        """An error is returned as the result."""
        if self._runtime.telemetry.is_enabled(call.started):
            return self._submit_with_telemetry(call)
        return self._runtime.submit(call)

    async def _submit_with_telemetry(self, call: Call) -> Any:
        with self._runtime.telemetry.start_operation(get_rpc_name(call.op), call.scope, [call]) as operation:
            result = await self._runtime.submit(call)
            operation.error = result if isinstance(result, CacheError) else None
        return result

    async def _send(self, call: Call) -> Any:
        if isinstance(result := await self._submit(call), CacheError):
            self._runtime.report_overflows()
            raise result
        return result

    async def _call(self, op: str, request: Any, key: str = "", value: bytes = b"") -> Any:
        return await self._send(self._create_call(op, request, key, value))

    async def _send_all(self, rpc_name: str, calls: list[Call]) -> list[Any]:
        """Sends every call even if some fail, so that all the removals of a batch are queued in an outage."""
        if len(calls) <= 1:
            return [await self._send(call) for call in calls]
        results = []
        with self._runtime.telemetry.start_operation(rpc_name, self._scope, calls):
            for start in range(0, len(calls), _BATCH_SLICE):
                batch = calls[start : start + _BATCH_SLICE]
                results += [await pending for pending in [self._runtime.submit(call) for call in batch]]
            if errors := [result for result in results if isinstance(result, CacheError)]:
                self._runtime.report_overflows()
                raise next((error for error in errors if isinstance(error, OutcomeUnknownError)), errors[0])
        return results
