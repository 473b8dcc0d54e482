"""What a start checks on other machines, and how long a stop waits."""

import json
import subprocess
import time

import pytest
import requests
import torch

from support.cluster import BASE, COMMAND, Cluster, eventually
from support.own_ray import OwnRay
from support.programs import background, free_ports
from support.tenants import OwnRedis

pytestmark = pytest.mark.long


def test_a_stage_that_finds_other_weights_stops_the_start_and_the_next_hashes_anew(base, tmp_path):
    with OwnRedis() as redis:
        flags = ["--redis-url", redis.url, "--device", "cpu", "--router-drain-seconds", "1"]
        with Cluster(base, tmp_path, *flags) as cluster:
            assert "Reading the weights" in cluster.log.read_text()
        (key,) = redis.client.keys("lorafleet:checksums:*")
        kept = json.loads(redis.client.get(key))
        kept["weights"]["model.norm.weight"] ^= 1  # as if the head had read another copy
        redis.client.set(key, json.dumps(kept))

        command = [*COMMAND, "serve", base, "--state-dir", tmp_path, "--port", "0", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 2 and "as an earlier start hashed them" in done.stderr
        assert done.stderr.splitlines()[-1].startswith("lorafleet: model.norm.weight in")

        with Cluster(base, tmp_path, *flags) as cluster:
            assert "Reading the weights" in cluster.log.read_text()
            assert cluster.complete(BASE, [5]).status_code == 200


def test_a_router_drains_for_as_long_as_it_is_told(base, tmp_path):
    flags = ["--device", "cpu", "--router-drain-seconds", 3, "--max-num-seqs", 1]
    with Cluster(base, tmp_path, *flags) as cluster:
        running = cluster.complete(BASE, [5], n=128, max_tokens=400, ignore_eos=True, stream=True)
        began = time.monotonic()
        cluster.process.terminate()
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            _ = running.content
        assert 3 < time.monotonic() - began < 20
        assert cluster.process.wait(60) == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="the node's GPU must not work")
def test_a_node_whose_gpu_cannot_work_is_named_before_the_model_is_looked_for(tmp_path):
    with OwnRay() as ray, OwnRedis() as redis:
        flags = ["--ray-address", ray.address, "--redis-url", redis.url, "--device", "cuda"]
        flags += ["--port", *free_ports(1), "--state-dir", tmp_path]
        log = tmp_path / "log"
        with background([*COMMAND, "serve", "/no/such/model", *flags], log, env=ray.env) as start:
            eventually(lambda: "Waiting for a node" in log.read_text(), 120)
            ray.add_node(gpus=1)
            assert start.wait(120) == 2
        assert f"On a node with a GPU: torch {torch.__version__}" in log.read_text().replace(
            "CUDA does not start. ", ""
        )
