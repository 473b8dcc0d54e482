"""/metrics, for the whole cluster: from the catalogue, and from every pipeline's stream."""

import asyncio
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from redis import RedisError

from lorafleet.cluster.fleet import Fleet
from lorafleet.registry.store import adapter_key

_VERSION = ["tenant", "adapter", "version"]


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


async def exposition(fleet: Fleet) -> bytes:
    up = GaugeMetricFamily("lorafleet_redis_up", "Whether this router reaches Redis.")
    families: list[Metric] = [
        up,
        GaugeMetricFamily(
            "lorafleet_pipelines_ready", "Pipelines that answer.", len(fleet.pipelines.ready)
        ),
    ]
    try:
        families += await _adapter_families(fleet)
        up.add_metric([], 1)
    except RedisError:
        up.add_metric([], 0)
    registry = CollectorRegistry()
    registry.register(_Families(families))
    return await asyncio.to_thread(generate_latest, registry)


async def _adapter_families(fleet: Fleet) -> list[Metric]:
    catalogue, deployment = fleet.registry.catalogue, fleet.deployment
    wrapped = GaugeMetricFamily(
        "lorafleet_adapter_wrapped_modules",
        "Modules that the plan applies.",
        labels=[*_VERSION, "stage"],
    )
    skipped = GaugeMetricFamily(
        "lorafleet_adapter_skipped_modules", "Modules that the plan leaves out.", labels=_VERSION
    )
    loaded = GaugeMetricFamily(
        "lorafleet_adapter_loaded_modules",
        "Modules that a stage wrote into a slot.",
        labels=[*_VERSION, "pipeline", "stage"],
    )
    rejections = CounterMetricFamily(
        "lorafleet_adapter_rejections", "Registrations refused.", labels=["tenant", "code"]
    )
    for tenant in await catalogue.tenants():
        async for page in catalogue.pages(tenant):
            versions = [
                ([tenant, name, str(number)], adapter_key(tenant, version.digest))
                for name, record in page.items()
                for number, version in record.versions.items()
            ]
            summaries = await catalogue.summaries(
                (key for _, key in versions), deployment.fingerprint
            )
            for (labels, key), summary in zip(versions, summaries, strict=True):
                if summary:  # or else it waits to be planned under today's flags
                    skipped.add_metric(labels, summary.skipped)
                    for stage, layers in enumerate(deployment.stage_layers):
                        wrapped.add_metric([*labels, str(stage)], summary.count(layers))
                for pipeline in fleet.pipelines.ready:
                    for stage, count in enumerate(pipeline.residency.slots.get(key, ())):
                        loaded.add_metric([*labels, pipeline.id, str(stage)], count)
    for tenant_and_code, count in (await catalogue.rejections()).items():
        rejections.add_metric(tenant_and_code, count)
    return [wrapped, skipped, loaded, rejections]
