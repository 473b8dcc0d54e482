"""Renders /metrics for the whole cluster, so that it does not matter which router is scraped.

The figures come from the inventory, the call counters, and the updates that pipelines send.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from redis import RedisError

from lorafleet.cluster.common.turns import in_thread
from lorafleet.cluster.dispatch.pipeline_client import Pipeline
from lorafleet.cluster.monitoring import call_metrics, pipeline_metrics, vllm_metrics
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.management.barred import Standing
from lorafleet.registry.planning.plan import Summary
from lorafleet.registry.storage.tenant_record import name_of

MAX_LISTED = 20_000  # adapter versions with series from their plans, besides those in slots
_VERSION = ["tenant", "adapter", "version"]

Version = tuple[str, str, int, str, Summary | None]  # tenant, name, number, adapter key, plan


@dataclass
class _Families(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


async def exposition(fleet: FleetContext) -> bytes:
    """Returns the body of /metrics.

    Counters are left out while Redis is away, since this router's own could be behind another's,
    and Prometheus would read that as a reset.
    """
    pipelines, settings = fleet.pipelines.ready, fleet.settings
    families = [
        GaugeMetricFamily("lorafleet_pipelines_ready", "Pipelines that answer.", len(pipelines)),
        GaugeMetricFamily(
            "lorafleet_pipelines_minimum", "Pipelines that should answer.", settings.pipelines
        ),
        *pipeline_metrics.gauges(pipelines, settings.pool_by_bytes),
    ]
    stored: list[Standing] = []
    try:
        counters, stored = await _from_redis(fleet, pipelines)
        families += counters
        reached = True
    except RedisError:
        reached = False
    families.append(GaugeMetricFamily("lorafleet_redis_up", "Whether Redis answers.", reached))

    def render() -> bytes:
        resident = {key for pipeline in pipelines for key in pipeline.residency.slots}
        in_slots = _rows(one for one in stored if one.key in resident)[:MAX_LISTED]
        listed = listed_versions(_rows(stored[: MAX_LISTED + 1]), in_slots)
        unlisted = GaugeMetricFamily(
            "lorafleet_adapter_versions_unlisted",
            "Stored versions past the limit on series.",
            len(stored) - len(listed),
        )
        names = {key: name for _, name, _, key, _ in in_slots}
        as_vllm = vllm_metrics.gauges(pipelines, settings.base_name, names)
        everything = _Families([*families, unlisted, _loaded(in_slots, pipelines), *as_vllm])
        barred = _barred_lines(stored) if reached else ()
        lines = itertools.chain(barred, plan_lines(listed, fleet.deployment.stage_layers))
        return generate_latest(everything) + "".join(lines).encode()

    return await in_thread(render)


async def _from_redis(
    fleet: FleetContext, pipelines: list[Pipeline]
) -> tuple[list[Metric], list[Standing]]:
    """Returns the counters and every stored version, and drops counters that are outlived."""
    catalogue, calls = fleet.registry.catalogue, fleet.meters
    async with fleet.mirror.patience():
        totals = await calls.totals()  # first, or a new adapter would be taken for a deleted one
        counters = await pipeline_metrics.counters(catalogue.redis, calls.prefix, pipelines)
        refused = await catalogue.rejections()
    stored = await fleet.inventory.versions()
    named = {name_of(row[0]) for row in totals if row[0]}
    tenants = {tenant.id for name in named if (tenant := await fleet.mirror.tenant(name))}
    called = {adapter for _, adapter, _ in totals}
    versions = {row[:3] for row in _rows(one for one in stored if one.name in called)}
    over = call_metrics.outlived(totals, versions, tenants)
    async with fleet.mirror.patience():
        await calls.drop(over)
    counters += call_metrics.families({r: of for r, of in totals.items() if r not in over})
    rejections = CounterMetricFamily(
        "lorafleet_adapter_rejections", "Registrations refused.", labels=["tenant", "code"]
    )
    for tenant_and_code, count in refused.items():
        rejections.add_metric(tenant_and_code, count)
    return [*counters, rejections], stored


def _rows(versions: Iterable[Standing]) -> list[Version]:
    return [(name_of(one.tenant), one.name, one.number, one.key, one.summary) for one in versions]


def _barred_lines(stored: list[Standing]) -> Iterator[str]:
    """Yields the series of the versions that today's flags bar, those with traffic first."""
    barred = "lorafleet_adapter_barred"
    yield f"# HELP {barred} Versions that today's flags bar.\n# TYPE {barred} gauge\n"
    found = [(one, one.objection.code) for one in stored if one.objection]
    for one, code in sorted(found, key=lambda pair: not pair[0].has_traffic)[:MAX_LISTED]:
        own = f'tenant="{name_of(one.tenant)}",version="{one.number}"'
        yield f'{barred}{{adapter="{one.name}",code="{code}",{own}}} 1.0\n'


def listed_versions(
    versions: list[Version], in_slots: list[Version], limit: int = MAX_LISTED
) -> list[Version]:
    """Returns the versions that get series: the first `limit`, and all that are in slots.

    Those in slots are always listed, so that what was loaded can be compared with its plan.
    """
    if len(versions) <= limit:
        return versions
    return list({version[:3]: version for version in versions[:limit] + in_slots}.values())


def plan_lines(versions: list[Version], stage_layers: list[range]) -> Iterator[str]:
    """Yields the series of what each version's plan applies and skips, in the text format.

    There can be 100,000, too many for prometheus_client to render in time. The names of tenants and
    adapters hold no character that needs escaping.
    """
    planned = [
        (f'adapter="{name}",tenant="{tenant}",version="{number}"', summary)
        for tenant, name, number, _, summary in versions
        if summary  # or else it waits to be planned under today's flags
    ]
    wrapped, skipped = "lorafleet_adapter_wrapped_modules", "lorafleet_adapter_skipped_modules"
    yield f"# HELP {wrapped} Modules that the plan applies.\n# TYPE {wrapped} gauge\n"
    counts: dict[int, list[int]] = {}  # the catalogue gives equal summaries as one object
    for labels, summary in planned:
        if id(summary) not in counts:
            counts[id(summary)] = [summary.count(layers) for layers in stage_layers]
        for stage, count in enumerate(counts[id(summary)]):
            yield f'{wrapped}{{{labels},stage="{stage}"}} {count}\n'
    yield f"# HELP {skipped} Modules that the plan leaves out.\n# TYPE {skipped} gauge\n"
    for labels, summary in planned:
        yield f"{skipped}{{{labels}}} {summary.skipped}\n"


def _loaded(versions: list[Version], pipelines: list[Pipeline]) -> Metric:
    loaded = GaugeMetricFamily(
        "lorafleet_adapter_loaded_modules",
        "Modules that a stage wrote into a slot.",
        labels=[*_VERSION, "pipeline", "stage"],
    )
    for tenant, name, number, key, _ in versions:
        for pipeline in pipelines:
            for stage, count in enumerate(pipeline.residency.slots.get(key, ())):
                loaded.add_metric([tenant, name, str(number), pipeline.id, str(stage)], count)
    return loaded
