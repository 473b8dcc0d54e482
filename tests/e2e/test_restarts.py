"""Starting, being killed, and starting again on the same state folder under other flags."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time

import pytest
import requests

from support import oracle
from support.cluster import BASE, COMMAND, Cluster, alive, eventually
from support.models import LAYERS, prompt, save_model

PROMPT = prompt(24)


def start_fails(base, state, *flags):
    command = [*COMMAND, "serve", base, "--state-dir", state, "--port", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2, done.stderr
    return done.stderr.splitlines()[-1]


def answers(cluster, model):
    with contextlib.suppress(requests.ConnectionError):
        return cluster.complete(model, PROMPT).ok


@pytest.mark.long
def test_adapters_outlive_kill_9_and_follow_the_flags_there_and_back(base, adapter, tmp_path):
    folders = {
        "down": adapter(base, target_modules=["down_proj"]),
        "both": adapter(base, target_modules=["down_proj", "q_proj"]),
    }
    stream = [adapter(base, target_modules=["down_proj"], seed=seed) for seed in range(1, 25)]

    def start(*flags):
        return Cluster(base, tmp_path, "--device", "cpu", *flags)

    def assert_all_served(cluster):
        for name, folder in folders.items():
            oracle.assert_equals_oracle(
                oracle.load_oracle(base, folder), PROMPT, *cluster.score(name, PROMPT)
            )

    def upload_until_killed(cluster):
        with contextlib.suppress(requests.RequestException):
            for i, folder in enumerate(stream):
                if cluster.put(f"late-{i}", folder).status_code == 201:
                    folders[f"late-{i}"] = folder

    with start() as cluster:
        for name, folder in folders.items():
            cluster.add(name, folder)
        assert "Another lorafleet" in start_fails(base, tmp_path)
        uploads = threading.Thread(target=upload_until_killed, args=(cluster,))
        uploads.start()
        eventually(lambda: len(folders) > 4)
        cluster.kill()  # everything, in the middle of an upload
        uploads.join()
    (tmp_path / "scratch" / "left-over").mkdir()

    with start("--lora-target-modules", "qkv_proj") as cluster:
        assert not (tmp_path / "scratch" / "left-over").exists()
        before_banner = cluster.log.read_text().partition("lorafleet serves")[0]
        assert "both@1 of default (partial_coverage)" in before_banner
        for name, code in (("down", "applies_nowhere"), ("both", "partial_coverage")):
            error = (response := cluster.complete(name, PROMPT)).json()["error"]
            assert (response.status_code, error["code"], len(error["report"]["skipped"])) == (
                409,
                code,
                LAYERS,
            )
        assert not cluster.put("both", folders["both"]).json()["active"]
        assert cluster.put("both", folders["both"], activate="true").json()["active"]
        assert cluster.complete("both", PROMPT).headers["X-Lorafleet-Coverage"] == "partial"
        assert cluster.metric("lorafleet_adapter_skipped_modules", adapter="both") == [LAYERS]

        fresh = adapter(base, target_modules=["down_proj"], seed=99)
        eventually(lambda: len(cluster.metric("lorafleet_adapter_skipped_modules")) >= len(folders))
        refused = cluster.put("fresh", fresh)
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "applies_nowhere")
        assert not any(
            refused.json()["error"]["report"]["digest"][7:] in str(path)
            for path in cluster.stored()
        )
        family = cluster.family()
        cluster.process.kill()  # the launcher alone
        eventually(lambda: not alive(family), 10)

    with start("--pipeline-parallel-size", 2) as cluster:
        assert_all_served(cluster)
        assert "X-Lorafleet-Coverage" not in cluster.complete("both", PROMPT).headers

        # A stage that dies ends its streams with an error, and its gang comes back.
        running = cluster.complete(BASE, [5], max_tokens=500, ignore_eos=True, stream=True)
        cluster.replicas("StageReplica")[-1].kill()
        assert b'"code":"pipeline_down"' in running.content
        eventually(lambda: cluster.complete("down", PROMPT).ok, 90)

        # So do the private Redis and the router, and nothing is left held for its streams.
        (redis,) = [p for p in alive(cluster.family()) if p.name().endswith("-server")]
        redis.kill()
        eventually(lambda: cluster.put("again", folders["down"]).ok)
        running = cluster.complete("down", [5], max_tokens=500, ignore_eos=True, stream=True)
        cluster.replicas("Router")[0].kill()
        with pytest.raises(requests.RequestException):
            running.content  # noqa: B018
        eventually(lambda: answers(cluster, "again"), 90)
        cluster.assert_nothing_held()

        # SIGINT lets a running request finish.
        running, family = (
            cluster.complete(BASE, [5], max_tokens=300, ignore_eos=True, stream=True),
            cluster.family(),
        )
        os.kill(cluster.process.pid, signal.SIGINT)
        assert b'"finish_reason":"length"' in running.content
        assert cluster.process.wait(60) == 0
        eventually(lambda: not alive(family), 10)

    other = save_model("qwen2", tmp_path / "other", seed=1)
    assert "--allow-base-change" in start_fails(other, tmp_path)
    (tmp_path / "redis").rename(tmp_path / "redis-lost")
    assert "do not belong together" in start_fails(base, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gcs_server", "raylet"])
def test_launcher_ends_when_its_ray_dies(base, tmp_path, name):
    with Cluster(base, tmp_path, "--device", "cpu") as cluster:
        family = cluster.family()
        next(process for process in alive(family) if process.name() == name).kill()
        assert cluster.process.wait(30) == 1
        assert f"The private Ray has stopped: its {name}" in cluster.log.read_text()
        eventually(lambda: not alive(family), 10)


@pytest.mark.long
def test_frozen_pipeline_of_one_stage_is_replaced(base, tmp_path):
    with Cluster(base, tmp_path, "--device", "cpu") as cluster:
        (stage,) = cluster.replicas("StageReplica")
        stage.suspend()
        began = time.monotonic()
        assert cluster.complete(BASE, PROMPT).json()["error"]["code"] == "pipeline_down"
        eventually(lambda: answers(cluster, BASE) and not alive([stage]), 60, 0.5)
        assert time.monotonic() - began < 60


def test_refused_lora_module_and_taken_port_stop_the_start(base, adapter, tmp_path):
    flags = [
        "--lora-modules",
        f"a={adapter(base)}",
        "--lora-target-modules",
        "q_proj",
        "--lora-strict-loading",
    ]
    assert "a is refused (partial_coverage)" in start_fails(base, tmp_path, *flags)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "Cannot listen" in start_fails(base, tmp_path, "--port", str(taken.getsockname()[1]))
