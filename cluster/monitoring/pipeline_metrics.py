"""Turns each pipeline's own figures into metrics. Its series end when the pipeline does."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from msgspec.structs import replace
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from lorafleet.cluster.accounting.call_counters import flatten_durations
from lorafleet.cluster.dispatch.pipeline_client import Pipeline
from lorafleet.registry.storage import redis_keys
from lorafleet.replicas.counters import BOUNDS, Counters

_EXPIRY_SECONDS = 60
# By the field of Counters: the metric's name, and what it counts.
_GAUGES = {
    "running": ("requests_running", "Requests in the batch."),
    "waiting": ("requests_waiting", "Requests in the queue."),
    "slots": ("slots", "Adapter slots in each stage."),
    "slots_filled": ("slots_filled", "Slots that hold an adapter."),
    "slots_leased": ("slots_leased", "Slots that a request is using."),
    "slots_pinned": ("slots_pinned", "Slots that hold a pinned adapter."),
    "pool_bytes": ("pool_bytes", "Bytes for adapters, in the stage whose pool is fullest."),
    "pool_filled": ("pool_filled_bytes", "Of those, the bytes that adapters take."),
    "pool_leased": ("pool_leased_bytes", "Of those, the bytes of adapters that requests use."),
    "leases": ("slot_leases", "Requests that hold a slot."),
    "pages": ("kv_pages", "Pages in each stage's KV cache."),
    "pages_held": ("kv_pages_held", "KV pages that requests hold."),
}
_COUNTERS = {
    "steps": ("engine_steps", "Steps run."),
    "prompt_tokens": ("engine_prompt_tokens", "Prompt tokens admitted."),
    "cached_tokens": ("engine_cached_tokens", "Prompt tokens found in the prefix cache."),
    "generated_tokens": ("engine_generated_tokens", "Tokens generated."),
    "draft_tokens": ("engine_draft_tokens", "Draft tokens verified."),
    "accepted_drafts": ("engine_accepted_draft_tokens", "Draft tokens that were right."),
    "preemptions": ("preemptions", "Requests put back in the queue, for KV pages or for fairness."),
    "slot_hits": ("slot_hits", "Requests whose adapter had a slot already."),
    "slot_loads": ("slot_loads", "Adapters loaded into a slot."),
    "evictions": ("slot_evictions", "Adapters that lost their slot to another."),
    "refusals": ("queue_refusals", "Requests refused for a full queue."),
}
_WAITS = {
    "queue_wait": "From a request's arrival at the pipeline to its first step.",
    "slot_wait": "From a request's arrival at the pipeline to its adapter being in a slot.",
}


def gauges(pipelines: Sequence[Pipeline], by_bytes: bool = False) -> Iterator[Metric]:
    shown = [(p.id, _with_likely_slots(p.counters) if by_bytes else p.counters) for p in pipelines]
    for field, (name, meaning) in _GAUGES.items():
        family = GaugeMetricFamily(f"lorafleet_{name}", meaning, labels=["pipeline"])
        for pipeline, counters in shown:
            family.add_metric([pipeline], getattr(counters, field))
        yield family


def _with_likely_slots(counters: Counters) -> Counters:
    """Counts as slots the adapters of the present mean size that a pool by bytes would hold.

    Alerts divide by `slots` to see how full a pool is, and its table's rows would hide that.
    """
    if not counters.pool_filled:
        return counters
    likely = counters.slots_filled * counters.pool_bytes // counters.pool_filled
    return replace(counters, slots=min(counters.slots, likely))


async def counters(redis: Any, prefix: str, pipelines: Sequence[Pipeline]) -> list[Metric]:
    """Returns the pipelines' counters and histograms, which never go back between scrapes.

    Routers hear from a pipeline at different moments, so Redis keeps the highest value that any of
    them has shown.
    """
    batch = redis.pipeline()
    for pipeline in pipelines:
        key = prefix + redis_keys.PIPELINE_COUNTERS + pipeline.id
        batch.zadd(key, _flatten(pipeline.counters), gt=True).expire(key, _EXPIRY_SECONDS)
        batch.zrange(key, 0, -1, withscores=True)
    highest = [dict(pairs) for pairs in (await batch.execute())[2::3]]
    return list(_families(dict(zip((p.id for p in pipelines), highest, strict=True))))


def add_durations(
    family: HistogramMetricFamily, labels: list[str], counts: Mapping[str, float], name: str
) -> None:
    """Adds to a histogram the buckets that `flatten_durations` stored under `name`."""
    bounds = [*map(floatToGoString, BOUNDS), "+Inf"]
    below = accumulate(counts.get(f"{name} {bucket}", 0) for bucket in range(len(bounds)))
    family.add_metric(labels, [*zip(bounds, below, strict=True)], counts.get(f"{name} seconds", 0))


def _flatten(counters: Counters) -> dict[str, float]:
    flat = {field: getattr(counters, field) for field in _COUNTERS}
    for field in _WAITS:
        flat |= flatten_durations(field, getattr(counters, field))
    for index, stage in enumerate(counters.stages):
        flat |= flatten_durations(f"{index} host", stage.host_loads)
        flat |= flatten_durations(f"{index} store", stage.store_loads)
        flat[f"{index} failed"] = stage.failed_loads
    return flat | {"stages": len(counters.stages)}


def _families(pipelines: dict[str, dict[str, float]]) -> Iterator[Metric]:
    for field, (name, meaning) in _COUNTERS.items():
        counter = CounterMetricFamily(f"lorafleet_{name}", meaning, labels=["pipeline"])
        for pipeline, counts in pipelines.items():
            counter.add_metric([pipeline], counts[field])
        yield counter
    for field, meaning in _WAITS.items():
        waits = HistogramMetricFamily(f"lorafleet_{field}_seconds", meaning, labels=["pipeline"])
        for pipeline, counts in pipelines.items():
            add_durations(waits, [pipeline], counts, field)
        yield waits
    loads = HistogramMetricFamily(
        "lorafleet_adapter_load_seconds",
        "Filling a slot, from the stage's host cache or from the store.",
        labels=["pipeline", "stage", "source"],
    )
    failures = CounterMetricFamily(
        "lorafleet_adapter_load_failures", "Loads that failed.", labels=["pipeline", "stage"]
    )
    for pipeline, counts in pipelines.items():
        for stage in map(str, range(int(counts["stages"]))):
            failures.add_metric([pipeline, stage], counts[f"{stage} failed"])
            for source in ("host", "store"):
                add_durations(loads, [pipeline, stage, source], counts, f"{stage} {source}")
    yield from (loads, failures)
