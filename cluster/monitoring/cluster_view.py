"""Gathers the operator's view of the cluster, as `GET /admin/cluster` gives it.

It answers whatever is broken. What cannot be read then is null, and never an empty list.
"""

import asyncio
import re
import shutil
import time
from collections.abc import Collection
from typing import Any

import msgspec
from redis import RedisError, ResponseError

from lorafleet.cluster.accounting.refusals import MINUTES
from lorafleet.cluster.common.turns import wait_in_thread
from lorafleet.cluster.dispatch.pipeline_client import Pipeline
from lorafleet.cluster.monitoring.problems import problems
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.errors import SetupError
from lorafleet.registry.management.barred import Standing
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.tenant_record import name_of

MOST_LISTED = 100  # barred versions, and kinds of refusal
STORE_SECONDS = 5.0  # a bucket's first answer waits for its client to be imported

_Names = dict[str, list[str]]  # by adapter key: each NAME@VERSION that has this content


class ClusterView:
    """This is one router's view. It remembers what it needs while Redis or the store is away."""

    def __init__(self, fleet: FleetContext) -> None:
        self._fleet = fleet
        self._names: _Names = {}  # of the adapters in slots, for while Redis is away
        self._store_probe: asyncio.Future[dict[str, Any]] | None = None

    async def read(self) -> dict[str, Any]:
        fleet = self._fleet
        catalogue, store = await asyncio.gather(self._catalogue(), self._store())
        view = {
            "time": time.time(),
            "model": fleet.settings.base_name,
            "pipelines_minimum": fleet.settings.pipelines,
            "pipelines_maximum": fleet.settings.most_pipelines,
            "pipelines": [self._pipeline(one) for one in fleet.pipelines.linked],
            "lost_pipelines": [
                {"id": lost, "time": when}
                for lost, when in fleet.pipelines.lost.items()
                if when > time.time() - 60 * MINUTES
            ],
            "store": store,
            **catalogue,
        }
        found = problems(view)
        if refusals := view["refusals"]:  # the problems go by all of them
            refusals["data"] = refusals["data"][:MOST_LISTED]
        well = all(problem["severity"] != "error" for problem in found)
        return {"healthy": well, "problems": found} | view

    def _pipeline(self, pipeline: Pipeline) -> dict[str, Any]:
        counters, deployment = pipeline.counters, self._fleet.deployment
        prompt_rate, generated_rate = pipeline.throughput.per_second(time.monotonic())
        stages = zip(deployment.stage_layers, counters.stages, strict=True)
        pinned = set(pipeline.residency.pinned)
        return {
            "id": pipeline.id,
            "state": pipeline.state,
            "stages": [
                {
                    "stage": index,
                    "first_layer": max(layers.start, 0),
                    "last_layer": min(layers.stop, deployment.spec.layers) - 1,
                    "shards": self._fleet.settings.tensor_parallel_size,
                    "loads_from_host": sum(loads.host_loads.counts),
                    "loads_from_store": sum(loads.store_loads.counts),
                    "failed_loads": loads.failed_loads,
                }
                for index, (layers, loads) in enumerate(stages)
            ],
            "running": counters.running,
            "waiting": counters.waiting,
            "lanes": counters.lanes,
            "prompt_tokens_per_second": round(prompt_rate, 1),
            "generated_tokens_per_second": round(generated_rate, 1),
            "cache": {
                "pages": counters.pages,
                "pages_held": counters.pages_held,
                "prompt_tokens": counters.prompt_tokens,
                "cached_tokens": counters.cached_tokens,
                "preemptions": counters.preemptions,
            },
            "pool": {
                "slots": counters.slots,
                "slots_in_use": counters.slots_leased,
                "bytes": counters.pool_bytes,
                "bytes_filled": counters.pool_filled,
                "bytes_in_use": counters.pool_leased,
                "hits": counters.slot_hits,
                "evictions": counters.evictions,
                "in_host_cache": len(pipeline.residency.host),
                "adapters": [
                    {
                        "tenant": name_of(key.partition("/")[0]),
                        "digest": f"sha256:{key.partition('/')[2]}",
                        "names": self._names.get(key),
                        "pinned": key in pinned,
                        "modules": modules,
                    }
                    for key, modules in sorted(pipeline.residency.slots.items())
                ],
            },
        }

    async def _catalogue(self) -> dict[str, Any]:
        """Returns the state of Redis, and the parts of the view that are read from it."""
        fleet = self._fleet
        redis = {"reachable": False, "writable": False, "error": None, "seconds": None}
        found: dict[str, Any] = {"redis": redis, "barred": None, "refusals": None}
        try:
            await fleet.mirror.catch_up()
            found["redis"] = await self._redis()
            resident = {key for one in fleet.pipelines.linked for key in one.residency.slots}
            self._names = await self._names_of(resident)
            found["barred"] = await self._barred_versions()
            if found["redis"]["writable"]:
                refused: list[dict[str, Any]] = [
                    msgspec.structs.asdict(one) | {"tenant": name_of(one.tenant)}
                    for one in await fleet.refusals.recent()
                    if fleet.mirror.exists(one.tenant)
                ]
                total = sum(one["count"] for one in refused)
                found["refusals"] = {"minutes": MINUTES, "count": total, "data": refused}
        except RedisError as error:
            found["redis"] = redis | {"error": _sentence(error)}
        return found

    async def _redis(self) -> dict[str, Any]:
        client, began = self._fleet.registry.catalogue.redis, time.monotonic()
        await client.exists(redis_keys.NOTHING)
        state = {"reachable": True, "writable": True, "error": None}
        figures = {"seconds": round(time.monotonic() - began, 4)}
        try:
            await self._fleet.maintainer.renew()  # which is a write
        except ResponseError as error:
            return state | figures | {"writable": False, "error": _sentence(error)}
        return state | figures

    async def _names_of(self, keys: Collection[str]) -> _Names:
        catalogue = self._fleet.registry.catalogue
        batch = catalogue.redis.pipeline(transaction=False)
        for key in keys:
            batch.srandmember(redis_keys.USERS + key, 64)  # there may be thousands
        found: _Names = {}
        for key, names in zip(keys, await batch.execute(), strict=True):
            tenant, _, digest = key.partition("/")
            records = {n: await self._fleet.mirror.record(tenant, n) for n in sorted(names)[:4]}
            numbers = {name: record.find(f"sha256:{digest}") for name, record in records.items()}
            found[key] = [f"{name}@{number}" for name, number in numbers.items() if number]
        return found

    async def _barred_versions(self) -> dict[str, Any]:
        stored = await self._fleet.inventory.versions()
        barred = sorted((one for one in stored if one.objection), key=_without_traffic)
        return {
            "count": len(barred),
            "with_traffic": sum(one.has_traffic for one in barred),
            "unplanned": sum(not one.planned for one in stored),
            "data": [_barred_row(one) for one in barred[:MOST_LISTED]],
        }

    async def _store(self) -> dict[str, Any]:
        """A store that hangs holds one thread, however often the view is asked for."""
        if self._store_probe is None or self._store_probe.done():
            self._store_probe = asyncio.ensure_future(wait_in_thread(self._probe_store))
        location = re.sub(r"://[^/]*@", "://", self._fleet.registry.store.location)
        state = {"location": location, "reachable": False, "seconds": None, "free_bytes": None}
        state["scratch_free_bytes"] = None
        done, _ = await asyncio.wait([self._store_probe], timeout=STORE_SECONDS)
        silent = {"error": f"It has not answered for {STORE_SECONDS:g} s."}
        return state | (done.pop().result() if done else silent)

    def _probe_store(self) -> dict[str, Any]:
        store, began = self._fleet.registry.store, time.monotonic()
        try:
            if store.identity() is None:
                return {"error": "Its store.json is missing, as when a volume is not mounted."}
            free = shutil.disk_usage(store.location).free if store.local else None
            scratch = self._fleet.registry.scratch_root  # which its first job makes
            nearest = next(folder for folder in (scratch, *scratch.parents) if folder.exists())
            room = {"free_bytes": free, "scratch_free_bytes": shutil.disk_usage(nearest).free}
        except (SetupError, OSError) as error:
            return {"error": _sentence(error.__cause__ or error)}
        seconds = round(time.monotonic() - began, 4)
        return {"reachable": True, "error": None, "seconds": seconds} | room


def _without_traffic(version: Standing) -> bool:
    return not version.has_traffic


def _barred_row(version: Standing) -> dict[str, Any]:
    assert version.objection
    return {
        "tenant": name_of(version.tenant),
        "adapter": version.name,
        "version": version.number,
        "has_traffic": version.has_traffic,
        "code": version.objection.code,
    }


def _sentence(error: BaseException) -> str:
    return f"{(str(error) or type(error).__name__)[:300].rstrip('.')}."
