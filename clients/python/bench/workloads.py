"""What is measured. Both clients run the same loops."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

VALUE = bytes(256)
TASKS = 64
WRITE_SHARE = 0.05
_DRAW_COUNT = 1_000_000
_ADAPTATION_CALLS_PER_TENANT = 400

# The tenant's index, the key, the key behind its tenant's prefix, and whether to write it.
Mix = Iterator[tuple[int, str, str, bool]]


class Cache(Protocol):
    def get(self, key: str, /) -> Any: ...

    def set(self, key: str, value: bytes, /) -> Any: ...


class Instance[C = Cache](NamedTuple):
    """One application's client for each tenant. redis-py keeps tenants apart by a prefix, and tenantcache by views."""

    caches: Sequence[C]
    uses_prefix: bool


@dataclass
class Sample:
    calls_per_second: float
    cpu_micros_per_call: float
    stale_reads: int = 0
    reads: int = 0


class KeySpace:
    """Tenants are equally popular and have the same key names, and a tenant's keys follow Zipf 0.99."""

    def __init__(self, tenant_count: int, key_count: int) -> None:
        self.tenants = range(tenant_count)
        self.names = [f"product:{rank}" for rank in range(key_count // tenant_count)]
        self._keys = [(tenant, name, f"t:{tenant}:{name}") for name in self.names for tenant in self.tenants]
        self.prefixed_keys = [prefixed_key for *_, prefixed_key in self._keys]

    def create_warm_up(self, mix: Mix, instance_count: int) -> Mix:
        """Takes instances that have read every key to the steady state of `mix`, which a short run would not reach.

        It begins with `mix` alone, since a cache may adapt to the workload. In the steady state, the latest event that
        concerns an instance's copy of a key is a write, by any instance, for a share of the keys. It then writes that
        share, so that each contender drops or replaces the copies as it would have.
        """
        yield from itertools.islice(mix, _ADAPTATION_CALLS_PER_TENANT * len(self.tenants))
        share, generator = WRITE_SHARE / (WRITE_SHARE + (1 - WRITE_SHARE) / instance_count), random.Random(2)
        for key in generator.sample(self._keys, round(share * len(self._keys))):
            yield *key, True
            # Keeps every instance reading, and leaves the next write to the next instance.
            yield from itertools.islice(mix, instance_count)

    def create_mix(self, write_share: float) -> Mix:
        generator = random.Random(1)
        weights = [rank**-0.99 for rank in range(1, len(self.names) + 1) for _ in self.tenants]
        keys = generator.choices(self._keys, weights, k=_DRAW_COUNT)
        return itertools.cycle([(*key, generator.random() < write_share) for key in keys])

    def create_hot_reads(self) -> Mix:
        return itertools.cycle([(*key, False) for key in self._keys[:1000]])


class Stopwatch:
    def __init__(self, seconds: float) -> None:
        self._start, self._cpu = time.perf_counter(), time.process_time()
        self._end = self._start + seconds
        self.calls = 0

    def grants(self, calls: int) -> bool:
        running = not self.calls or time.perf_counter() < self._end
        self.calls += calls * running
        return running

    def sample(self) -> Sample:
        wall, cpu = time.perf_counter() - self._start, time.process_time() - self._cpu
        return Sample(self.calls / wall, cpu / self.calls * 1e6)


async def run_concurrent_reads(
    instance: Instance[Callable[[str], Awaitable[Any]]], calls: Mix, seconds: float
) -> Sample:
    (getters, uses_prefix), watch = instance, Stopwatch(seconds)

    async def read_keys() -> None:
        while watch.grants(10):
            for tenant, key, prefixed_key, _ in itertools.islice(calls, 10):
                assert await getters[tenant](prefixed_key if uses_prefix else key) == VALUE

    await asyncio.gather(*(read_keys() for _ in range(TASKS)))
    return watch.sample()


def run_one_instance(instance: Instance, calls: Mix, seconds: float) -> Sample:
    (caches, uses_prefix), watch = instance, Stopwatch(seconds)
    while watch.grants(100):
        for tenant, key, prefixed_key, is_write in itertools.islice(calls, 100):
            if is_write:
                caches[tenant].set(prefixed_key if uses_prefix else key, VALUE)
            else:
                assert caches[tenant].get(prefixed_key if uses_prefix else key) == VALUE
    return watch.sample()


class InstanceGroup:
    """Calls go to the instances in round-robin order. A read is stale if a completed write replaced its value."""

    def __init__(self, instances: Sequence[Instance]) -> None:
        self._rotation = itertools.cycle(instances)
        self._written: dict[str, bytes] = {}

    def make_calls(self, calls: Mix) -> tuple[int, int]:
        """Returns the number of stale reads, and of all reads."""
        rotation, written = self._rotation, self._written
        stale = reads = 0
        for tenant, key, prefixed_key, is_write in calls:
            caches, uses_prefix = next(rotation)
            if is_write:
                value = written[prefixed_key] = time.monotonic_ns().to_bytes(len(VALUE))
                caches[tenant].set(prefixed_key if uses_prefix else key, value)
            else:
                stale += caches[tenant].get(prefixed_key if uses_prefix else key) != written.get(prefixed_key, VALUE)
                reads += 1
        return stale, reads

    def run_mix(self, calls: Mix, seconds: float) -> Sample:
        watch, counts = Stopwatch(seconds), []
        while watch.grants(100):
            counts.append(self.make_calls(itertools.islice(calls, 100)))
        sample = watch.sample()
        sample.stale_reads, sample.reads = map(sum, zip(*counts, strict=True))
        return sample
