"""The gauges under vLLM's names by which trainers and gateways steer their load."""

import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from lorafleet.cluster.dispatch.pipeline_client import Pipeline
from lorafleet.kernels.layout import PAGE


def gauges(pipelines: Sequence[Pipeline], model: str, names: Mapping[str, str]) -> Iterator[Metric]:
    """`names` has an adapter's name for each adapter key that is in a slot."""
    running, waiting, usage, cache, adapters = families = [
        GaugeMetricFamily(f"vllm:{name}", meaning)
        for name, meaning in (
            ("num_requests_running", "Requests in the batch."),
            ("num_requests_waiting", "Requests in the queue."),
            ("kv_cache_usage_perc", "The share of KV pages that requests hold, up to 1."),
            ("cache_config_info", "The KV cache's size."),
            ("lora_requests_info", "The adapters in slots, at this Unix time."),
        )
    ]
    for pipeline in pipelines:
        counters, engine = pipeline.counters, {"engine": pipeline.id, "model_name": model}
        sizes = {"block_size": PAGE, "num_gpu_blocks": counters.pages}
        sizes["kv_cache_size_tokens"] = PAGE * counters.pages
        held = sorted({names[key] for key in pipeline.residency.slots if key in names})
        slots = {"max_lora": str(counters.slots), "running_lora_adapters": ",".join(held)}
        for family, labels, value in (
            (running, {}, counters.running),
            (waiting, {}, counters.waiting),
            (usage, {}, counters.pages_held / max(counters.pages, 1)),
            (cache, {name: str(size) for name, size in sizes.items()}, 1),
            (adapters, slots | {"waiting_lora_adapters": ""}, time.time()),
        ):
            family.add_sample(family.name, engine | labels, value)
    yield from families
