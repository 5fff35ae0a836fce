"""Measures the SDK beside redis-py, with the load on one core and the servers on another."""

import argparse
import asyncio
import gc
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import redis
import redis.asyncio
from redis.cache import CacheConfig
from redis.utils import HIREDIS_AVAILABLE

from bench.operations import print_operations
from bench.workloads import (
    TASKS,
    VALUE,
    WRITE_SHARE,
    Instance,
    InstanceGroup,
    KeySpace,
    Sample,
    run_concurrent_reads,
    run_one_instance,
)
from tenantcache import AsyncClient, Client
from testbed import Redis, Server

Run = Callable[[float], Sample]

ASYNC_READS = f"asyncio, {TASKS} tasks, reads, near cache off"
SYNC_READS = "sync, reads, near cache off"
NEAR_HIT = "near-cache hit"
NEAR_MIX = "sync, 95% reads, near cache on"
OPERATIONS = "Operations"


class Shape(NamedTuple):
    """A deployment. Only the rows with a near cache use more than one application instance."""

    name: str
    replica_count: int
    tenant_count: int
    instance_count: int
    rows: tuple[str, ...]


FLEET = Shape("Fleet", replica_count=3, tenant_count=100, instance_count=4, rows=(ASYNC_READS, SYNC_READS, NEAR_MIX))
SINGLE = Shape(
    "One instance",
    replica_count=1,
    tenant_count=1,
    instance_count=1,
    rows=(ASYNC_READS, SYNC_READS, NEAR_HIT, NEAR_MIX),
)


class Servers(NamedTuple):
    address: str
    token: str
    redis_port: int


@contextmanager
def start_servers(replica_count: int, cores: list[int]) -> Iterator[Servers]:
    """The servers inherit the second core, and this process then moves to the first."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.sched_setaffinity(0, {cores[1]})
        store = stack.enter_context(Redis(directory))
        replicas = [stack.enter_context(Server(directory, store)) for _ in range(replica_count)]
        os.sched_setaffinity(0, {cores[0]})
        yield Servers(",".join(replica.address for replica in replicas), replicas[0].token(), store.port)


def create_contests(
    stack: ExitStack, servers: Servers, shape: Shape, key_count: int, rows: Collection[str]
) -> Iterator[tuple[str, Run, Run]]:
    keys = KeySpace(shape.tenant_count, key_count)
    plain = stack.enter_context(redis.Redis(port=servers.redis_port, host="127.0.0.1"))
    plain.mset(dict.fromkeys(keys.prefixed_keys, VALUE))

    def connect_ours(instance_count: int, *, near_cache: bool) -> list[Instance]:
        """Writes the keys anew, since caches keep them for a minute, and all would expire in the same short run."""
        instances: list[Instance] = []
        for index in range(instance_count):
            client = stack.enter_context(Client(servers.address, token=servers.token, near_cache=near_cache))
            views = [client.for_tenant(tenant) for tenant in keys.tenants]
            for view in views:
                if index == 0:
                    view.with_timeout(120).set_many(dict.fromkeys(keys.names, VALUE), ttl=3600)
                # Fills the replica's L1 too, so that a row does not depend on the rows that ran before it.
                view.with_timeout(120).get_many(keys.names)
            instances.append(Instance(views, uses_prefix=False))
        return instances

    def connect_theirs() -> Instance:
        # Capacity for every key, as ours has. Its default of 10,000 entries would make it slower.
        config = CacheConfig(max_size=2 * key_count)
        client = stack.enter_context(
            redis.Redis(port=servers.redis_port, host="127.0.0.1", protocol=3, cache_config=config)
        )
        for prefixed_key in keys.prefixed_keys:
            client.get(prefixed_key)
        return Instance([client] * shape.tenant_count, uses_prefix=True)

    def prepare_group(instances: list[Instance]) -> Run:
        group = InstanceGroup(instances)
        group.make_calls(keys.create_warm_up(mostly_reads, len(instances)))
        return partial(group.run_mix, mostly_reads)

    reads, mostly_reads = keys.create_mix(0), keys.create_mix(WRITE_SHARE)
    # Keeps the collector from walking the benchmark's own million tuples.
    gc.freeze()

    (far,) = connect_ours(1, near_cache=False)
    if ASYNC_READS in rows:
        with asyncio.Runner() as runner:
            our_async = AsyncClient(servers.address, token=servers.token)
            their_async = redis.asyncio.Redis(port=servers.redis_port, host="127.0.0.1")
            our_getters = [our_async.for_tenant(tenant).get for tenant in keys.tenants]
            their_getters = [their_async.get] * shape.tenant_count
            yield (
                ASYNC_READS,
                lambda seconds: runner.run(run_concurrent_reads(Instance(our_getters, False), reads, seconds)),
                lambda seconds: runner.run(run_concurrent_reads(Instance(their_getters, True), reads, seconds)),
            )
            runner.run(our_async.close())
            runner.run(their_async.aclose())

    if SYNC_READS in rows:
        their_far = Instance([plain] * shape.tenant_count, uses_prefix=True)
        yield SYNC_READS, partial(run_one_instance, far, reads), partial(run_one_instance, their_far, reads)

    # Theirs first, since it takes longer to fill, and its entries do not expire.
    if shape.instance_count > 1 and NEAR_MIX in rows:
        their_run = prepare_group([connect_theirs() for _ in range(shape.instance_count)])
        yield NEAR_MIX, prepare_group(connect_ours(shape.instance_count, near_cache=True)), their_run
    elif NEAR_HIT in rows or NEAR_MIX in rows:
        theirs, (ours,) = connect_theirs(), connect_ours(1, near_cache=True)
        for name, calls in ((NEAR_HIT, keys.create_hot_reads()), (NEAR_MIX, mostly_reads)):
            if name in rows:
                yield name, partial(run_one_instance, ours, calls), partial(run_one_instance, theirs, calls)


def measure_row(name: str, runs: list[Run], rounds: int, seconds: float) -> str:
    """The first round warms up."""
    ours, theirs = zip(*[[run(seconds) for run in runs] for _ in range(rounds + 1)], strict=True)
    rates = [statistics.median(sample.calls_per_second for sample in side[1:]) for side in (ours, theirs)]
    cpu = [statistics.median(sample.cpu_micros_per_call for sample in side[1:]) for side in (ours, theirs)]
    stale = [
        f"{sum(sample.stale_reads for sample in side):,} of {reads:,}"
        for side in (ours, theirs)
        if (reads := sum(sample.reads for sample in side))
    ]
    cells = [f"{rates[0]:,.0f}", f"{rates[1]:,.0f}", f"{rates[0] / rates[1]:.2f}", f"{cpu[0]:.1f} / {cpu[1]:.1f}"]
    return f"| {name} | {' | '.join(cells)} | {' / '.join(stale)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="interleaved runs of each client (default 5)")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a run (default 0.3)")
    parser.add_argument("--keys", type=int, default=100_000, help="the keys of all tenants together (default 100000)")
    parser.add_argument("--row", default="", help=f"run only the rows whose name contains this text, or {OPERATIONS}")
    options = parser.parse_args()
    if options.rounds < 1 or options.keys < FLEET.tenant_count:
        parser.error(
            f"--rounds must be at least 1 and --keys {FLEET.tenant_count}, not {options.rounds} and {options.keys}"
        )
    rows_by_shape = {
        shape: rows
        for shape in (FLEET, SINGLE)
        if (rows := [row for row in shape.rows if options.row in f"{shape.name}: {row}"])
    }
    if not rows_by_shape and options.row not in OPERATIONS:
        parser.error(f"no row's name contains --row {options.row!r}")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not HIREDIS_AVAILABLE:
        sys.exit("The benchmark needs two cores, and hiredis.")
    if rows_by_shape:
        print("| Python | tenantcache, calls/s | redis-py, calls/s | Ratio | Client CPU, µs a call | Stale reads |")
        print("|---|--:|--:|--:|--:|--:|")
    for shape, rows in rows_by_shape.items():
        with start_servers(shape.replica_count, cores) as servers, ExitStack() as stack:
            for name, *runs in create_contests(stack, servers, shape, options.keys, rows):
                print(measure_row(f"{shape.name}: {name}", runs, options.rounds, options.seconds), flush=True)
    if options.row in OPERATIONS:
        with (
            start_servers(FLEET.replica_count, cores) as servers,
            Client(servers.address, token=servers.token) as client,
        ):
            views = [client.for_tenant(tenant) for tenant in range(FLEET.tenant_count)]
            print_operations(views, options.rounds, options.seconds / 3)


if __name__ == "__main__":
    main()
