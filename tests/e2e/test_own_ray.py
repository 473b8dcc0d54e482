"""Deploying onto a Ray and a Redis that were there before, and leaving them running."""

import json
import os
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from support import oracle
from support.cluster import Cluster, alive, eventually
from support.models import prompt

pytestmark = pytest.mark.long

HOST = """
import json, os, sys
from pathlib import Path
from lorafleet.cluster.private_ray import connect_ray
from lorafleet.cluster.private_redis import private_redis
from lorafleet.cluster.reaper import reaped

folder = Path(sys.argv[1])
with reaped(), private_redis(folder / "redis", folder / "r.sock") as (url, _):
    with connect_ray(None, folder / "home", folder):
        import ray
        variables = {k: v for k, v in os.environ.items() if k.startswith("RAY_")}
        print(json.dumps([ray.get_runtime_context().gcs_address, url, variables]), flush=True)
        sys.stdin.read()
"""


def test_two_deployments_with_other_targets_share_one_redis_and_store(base, adapter, tmp_path):
    folder, pipes = adapter(base), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as run,
        subprocess.Popen([sys.executable, "-c", HOST, run], **pipes) as host,
    ):
        address, url, variables = json.loads(host.stdout.readline())

        def start(name, *flags):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            shared = ["--ray-address", address, "--redis-url", url, "--store", tmp_path / "store"]
            return Cluster(
                base,
                tmp_path / name,
                *shared,
                "--port",
                port,
                "--dtype",
                "float32",
                *flags,
                env=os.environ | variables,
            )

        with start("old", "--pipeline-parallel-size", 2) as old:
            with start("new", "--lora-target-modules", "qkv_proj") as new:
                old.add("a", folder)
                for cluster in (old, new):
                    oracle.assert_equals_oracle(
                        oracle.load_oracle(base, folder),
                        prompt(20),
                        *cluster.score("a", prompt(20)),
                    )
            assert old.complete("a", [5]).ok
        assert host.poll() is None
        eventually(
            lambda: (
                not any(
                    "ServeReplica" in " ".join(p.cmdline())
                    for p in alive(psutil.Process(host.pid).children(True))
                )
            )
        )
