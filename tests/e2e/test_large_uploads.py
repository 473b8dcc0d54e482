"""Registration's cost against the size of the file, and a router's memory while 2 GB arrive."""

import contextlib
import json
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import save_file

from support.cluster import Cluster
from support.models import deploy, save_model

pytestmark = pytest.mark.long

MB = 10**6


def write_adapter(base, folder, megabytes):
    sites = [site for site in deploy(base).sites.values() if site.kind == "linear"]
    rank = -(-megabytes * MB // (4 * sum(site.inputs + site.outputs for site in sites)))
    tensors = {
        f"base_model.model.{site.path}.lora_{factor}.weight": torch.randn(shape) / 100
        for site in sites
        for factor, shape in (("A", (rank, site.inputs)), ("B", (site.outputs, rank)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def growth(processes):
    """Yields a list that ends up holding each process's peak above its start, in MB."""
    start, peaks, done = (
        [p.memory_info().rss for p in processes],
        [0] * len(processes),
        threading.Event(),
    )

    def watch():
        while not done.wait(0.01):
            peaks[:] = [
                max(peak, (p.memory_info().rss - rss) / MB)
                for p, rss, peak in zip(processes, start, peaks, strict=True)
            ]

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def test_cost_grows_no_faster_than_the_file_and_the_router_stays_flat(tmp_path):
    base = save_model(
        "llama", tmp_path / "base", hidden_size=512, intermediate_size=2048, num_hidden_layers=16
    )
    costs = {}
    with Cluster(
        base, tmp_path / "state", "--max-lora-rank", 4096, "--max-loras", 1, "--dtype", "float32"
    ) as cluster:
        (router,) = cluster.replicas("Router")
        for megabytes in (1, 100, 300, 1000, 2150):  # the first only starts the sandbox
            write_adapter(base, tmp_path, megabytes)
            with growth([router, *psutil.Process(router.pid).children()]) as peaks:
                began = time.monotonic()
                report = cluster.curl(f"a{megabytes}", tmp_path)
                costs[megabytes] = time.monotonic() - began, peaks[0], sum(peaks[1:])
            assert report["coverage"] == "full"
            print(
                "{} MB: {:.1f} s, router +{:.0f} MB, sandbox +{:.0f} MB".format(
                    megabytes, *costs[megabytes]
                )
            )
        assert cluster.complete("a2150", [5], max_tokens=1).ok
    assert costs[1000][0] <= 10 * costs[100][0] * 1.2  # the margin is for the disk's noise
    assert costs[1000][2] <= 10 * max(costs[100][2], 10)
    assert costs[2150][1] <= 32
