"""Says in words what is wrong with a cluster, and what to do. Each check reads the view alone.

An `error` makes calls or changes fail now. A `warning` makes them slow, or did so lately.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from lorafleet.registry.errors import some
from lorafleet.registry.limits import DISK_FLOOR

View = dict[str, Any]
_Found = Iterator[tuple[str, str, str]]  # severity, code and message

_LATELY_SECONDS = 120
_FULL_CACHE = 0.9
_FULL_POOL = 0.8
# Errors for which no tenant is to blame, each with what the operator can do.
_OUR_FAULTS = {
    "overloaded": "The queue was full. Add pipelines, or raise --max-queued-requests.",
    "queue_timeout": "They waited too long for their turn. Add pipelines.",
    "adapter_unavailable": "An adapter could not be loaded. The stage's log names the cause.",
    "adapter_damaged": "Stored files fail their checksum. Their owner must upload them again.",
    "store_unavailable": "The store did not answer. The router's log names the cause.",
    "no_space": "A disk, or Redis's memory, is full.",
    "internal_error": "The router's log has the cause.",
}


def problems(view: View) -> list[dict[str, str]]:
    """Returns what is wrong, the errors first."""
    found = sorted((one for check in _CHECKS for one in check(view)), key=lambda one: one[0])
    return [dict(zip(("severity", "code", "message"), one, strict=True)) for one in found]


def _missing_pipelines(view: View) -> _Found:
    there = sum(pipeline["state"] != "draining" for pipeline in view["pipelines"])
    wanted = view["pipelines_minimum"]
    advice = "Ray starts a lost one again. If that takes minutes, see the stages' logs."
    if not there:
        yield "error", "no_pipeline", f"No pipeline is running, so every call fails. {advice}"
    elif there < wanted:
        yield "error", "pipeline_down", f"Only {there} of {wanted} pipelines answer. {advice}"
    elif lost := [one["id"] for one in view["lost_pipelines"]]:
        message = f"{_count(len(lost), 'pipeline')} stopped answering lately: {some(lost, 3)}."
        yield "warning", "pipeline_lost", f"{message} Enough answer now. See the stages' logs."


def _stuck_pipelines(view: View) -> _Found:
    signs = {"silent": "has stopped reporting", "stalled": "is stuck in one step"}
    for pipeline in view["pipelines"]:
        if sign := signs.get(pipeline["state"]):
            message = f"Pipeline {pipeline['id']} {sign}. New calls go to another if there is one."
            yield "error", f"pipeline_{pipeline['state']}", message


def _queues(view: View) -> _Found:
    for pipeline in view["pipelines"]:
        pool, cache = pipeline["pool"], pipeline["cache"]
        if not pipeline["waiting"]:
            continue
        if pipeline["running"] >= pipeline["lanes"]:
            code, why = "batch_full", "its batch is full. Raise --max-num-seqs"
        elif cache["pages_held"] >= _FULL_CACHE * cache["pages"]:
            code, why = "cache_full", "its KV cache is full. Give the cache more memory"
        elif pool["slots_in_use"] >= pool["slots"] and pipeline["running"]:
            code, why = "pool_full", "every adapter slot is in use. Raise --max-loras"
        elif pool["bytes_in_use"] > _FULL_POOL * pool["bytes"]:
            code, why = "pool_full", "adapters that are in use fill its pool. Raise --lora-pool-gb"
        else:
            continue  # they have only just come, or their adapters are loading
        queue = f"Pipeline {pipeline['id']} has {_count(pipeline['waiting'], 'request')} waiting"
        yield "warning", code, f"{queue}, and {why}, or add pipelines."


def _redis(view: View) -> _Found:
    redis = view["redis"]
    if not redis["reachable"]:
        effect = "Changes fail now, and calls to adapters a minute after it went."
        yield "error", "redis_away", f"Redis is out of reach. {effect} Bring it back with its data."
    elif not redis["writable"]:
        yield (
            "error",
            "redis_read_only",
            f"Redis takes no writes, so changes fail. {redis['error']}",
        )


def _store(view: View) -> _Found:
    store = view["store"]
    if not store["reachable"]:
        effect = "Uploads fail, and so do calls to adapters that are not in memory."
        yield "error", "store_away", f"The store is out of reach. {effect} {store['error']}"
    elif (free := store.get("scratch_free_bytes")) is not None and free < DISK_FLOOR:
        left = f"The disk of --state-dir has {free / 1e9:.1f} GB left"
        advice = f"They need {DISK_FLOOR / 1e9:.1f} GB beside their own size."
        yield "error", "disk_full", f"{left}, so uploads and downloads fail. {advice}"
    elif store["free_bytes"] is not None and store["free_bytes"] < 2 * DISK_FLOOR:
        left = f"The store's disk has {store['free_bytes'] / 1e9:.1f} GB left"
        yield "warning", "store_nearly_full", f"{left}. Delete versions, or give it more room."


def _barred(view: View) -> _Found:
    if not (barred := view["barred"]):
        return
    advice = "Go back to the earlier flags, or have owners accept partial coverage or roll back."
    if serving := barred["with_traffic"]:
        message = f"Today's flags bar {_count(serving, 'version')} with traffic, so calls fail."
        yield "error", "versions_barred", f"{message} {advice}"
    elif barred["count"]:
        message = f"Today's flags bar {_count(barred['count'], 'version')} without traffic."
        yield "warning", "versions_barred", f"{message} Nobody can roll back to a barred version."
    if unplanned := barred["unplanned"]:
        message = f"It is not known yet whether today's flags bar {_count(unplanned, 'version')}."
        yield "warning", "versions_unplanned", f"{message} If that lasts, see the routers' logs."


def _failed_requests(view: View) -> _Found:
    refusals = view["refusals"]
    counts: Counter[str] = Counter()
    for one in refusals["data"] if refusals else ():
        if one["code"] in _OUR_FAULTS and one["time"] > view["time"] - _LATELY_SECONDS:
            counts[one["code"]] += one["count"]
    for code, count in counts.items():
        failed = f"{_count(count, 'request')} lately failed with {code}."
        yield "warning", code, f"{failed} {_OUR_FAULTS[code]}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


_CHECKS: tuple[Callable[[View], _Found], ...] = (
    *(_redis, _store, _missing_pipelines, _stuck_pipelines),
    *(_barred, _queues, _failed_requests),
)
