"""Turns the call counters' totals into metrics: what tenants asked for, and how long it took."""

from collections.abc import Container, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from lorafleet.cluster.accounting.call_counters import CLUSTER, OTHER, Row
from lorafleet.cluster.monitoring.pipeline_metrics import add_durations
from lorafleet.registry.storage.tenant_record import name_of

IDLE_SECONDS = 24 * 3600
_LABELS = ["tenant", "adapter", "version"]
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished calls.",
    "cached_tokens": "Those of them that the prefix cache held.",
    "completion_tokens": "Tokens generated for finished calls.",
    "partial_requests": "Calls to an adapter that is applied only in part.",
}
_DURATIONS = {
    "time_to_first_token": "From a call's arrival to its first token.",
    "time_per_output_token": "A call's mean time between tokens.",
    "request_duration": "From a call's arrival to its last token.",
}

Totals = Mapping[Row, Mapping[str, float]]


def outlived(
    totals: Totals, versions: Container[tuple[str, str, int]], tenants: Container[str]
) -> set[Row]:
    """Returns the rows to drop, so that the number of series stays bounded.

    They are those of deleted versions and tenants, and those last used a day before the latest row.
    """
    latest = max((counts["used"] for counts in totals.values()), default=0)

    def exists(tenant: str, adapter: str, version: str) -> bool:
        if adapter in ("", OTHER):
            return tenant in tenants
        return tenant in tenants and (name_of(tenant), adapter, int(version)) in versions

    return {
        row
        for row, counts in totals.items()
        if row != CLUSTER and (not exists(*row) or counts["used"] < latest - IDLE_SECONDS)
    }


def families(totals: Totals) -> Iterator[Metric]:
    """Yields counters for each tenant, adapter and version, and the cluster's histograms."""
    requests = CounterMetricFamily(
        "lorafleet_requests",
        "Calls to a model that ended or were refused.",
        labels=[*_LABELS, "outcome"],
    )
    counters = {
        name: CounterMetricFamily(f"lorafleet_{name}", meaning, labels=_LABELS)
        for name, meaning in _COUNTERS.items()
    }
    for row in totals.keys() - {CLUSTER}:
        labels = [name_of(row[0]), *row[1:]]
        for name, count in totals[row].items():
            if name.startswith("requests "):
                requests.add_metric([*labels, name.removeprefix("requests ")], count)
            elif name in counters:
                counters[name].add_metric(labels, count)
    yield from (requests, *counters.values())

    shared = totals.get(CLUSTER, {})
    for name, meaning in _DURATIONS.items():
        histogram = HistogramMetricFamily(f"lorafleet_{name}_seconds", meaning, labels=[])
        add_durations(histogram, [], shared, name)
        yield histogram
    yield CounterMetricFamily(
        "lorafleet_retries", "Requests moved to another pipeline.", shared.get("retries", 0)
    )
