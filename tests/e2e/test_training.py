"""A training loop on real weights, and what thousands of pushes leave behind. Run with -s."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import oracle
from support.cluster import Cluster, eventually
from support.tenants import Line, OwnRedis, variant

pytestmark = pytest.mark.long
EXAMPLE = Path(__file__).parents[2] / "examples" / "training_loop.py"
GAP = "sampling/sampling_logp_difference/max"
# These have their own bounds: the audit trail, usage, and the change feed's latest 256 or so.
GROWING = re.compile("lorafleet:(audit|usage|changes)")


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    flags = "--device", "cpu", "--kv-cache-tokens", 4096, "--saved-module-slots", 0
    flags += "--logprobs-mode", "processed_logprobs", "--delete-on-unload", "--max-lora-rank", 8
    state = tmp_path_factory.mktemp("state")
    with Cluster("HuggingFaceTB/SmolLM2-135M-Instruct", state, *flags) as cluster:
        yield cluster


def test_trls_trainer_agrees_with_the_server_for_ten_steps(smol, tmp_path):
    command = [sys.executable, "-m", "support.grpo", smol.url, tmp_path]
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=env, text=True)
    steps = [step for step in json.loads(printed.splitlines()[-1]) if GAP in step]
    print(f"TRL's largest difference at each step: {[f'{step[GAP]:.1e}' for step in steps]}")
    on_policy, after_an_update = ([step[GAP] for step in steps[first::3]] for first in (0, 1))
    assert len(steps) == 10 and max(on_policy) <= oracle.TOLERANCE < min(after_an_update)
    (left,) = [card.id for card in smol.openai.models.list() if card.id.startswith("trl-")]
    verified = smol.call("POST", f"/v1/adapters/{left}:verify").json()
    assert verified["max_logit_difference"] > 10 * oracle.TOLERANCE


def test_the_example_loop_agrees_with_the_server_at_every_step(smol):
    printed = subprocess.check_output([sys.executable, EXAMPLE, smol.url], text=True)
    print(printed)
    steps = re.findall(r"policy@(\d+)\+\w{12}: .* gap (\S+)", printed)
    assert len(steps) == 8 and len({version for version, _ in steps}) > 4
    assert max(float(gap) for _, gap in steps) <= oracle.TOLERANCE


def test_two_thousand_pushes_leave_what_twenty_do(base, adapter, tmp_path):
    first, folder = adapter(base, target_modules=["q_proj"]), tmp_path / "pushed"
    folder.mkdir()
    with OwnRedis() as redis:
        flags = "--device", "cpu", "--redis-url", redis.url, "--delete-on-unload"
        with Cluster(base, tmp_path / "state", *flags) as cluster:
            line = Line(cluster.url)

            def push(step):
                assert line.put(None, "one", variant(first, 2 * step), keep_versions=2).is_success
                for file, content in variant(first, 2 * step + 1).items():
                    (folder / file).write_bytes(content)
                load = {"lora_name": f"v{step}", "lora_path": str(folder)}
                assert line.call(None, "POST", "/v1/load_lora_adapter", json=load).is_success
                for name in ("one", f"v{step}"):
                    assert line.complete(None, name).is_success
                if step > 1:
                    unload = {"lora_name": f"v{step - 2}"}
                    assert line.call(
                        None, "POST", "/v1/unload_lora_adapter", json=unload
                    ).is_success

            def measure():
                eventually(lambda: not redis.client.exists("lorafleet:garbage"), 120)
                cluster.metric("lorafleet_redis_up")  # a scrape drops deleted versions' counters
                keys = [key for key in redis.client.keys() if not GROWING.match(key)]  # noqa: SIM118
                size = sum(len(redis.client.dump(key) or "") for key in keys)
                seconds = []
                for _ in range(200):
                    began = time.perf_counter()
                    assert line.complete(None, "one").is_success
                    seconds.append(time.perf_counter() - began)
                stored = [*(cluster.state / "store").rglob("*")]
                return len(stored), len(keys), size, statistics.median(seconds)

            for step in range(2000):
                push(step)
                if step == 19:
                    early = measure()
            late = measure()
            line.http.close()
    print(f"Stored paths, Redis keys, their bytes, seconds a call: {early}, and then {late}")
    assert late[0] == early[0] and late[1] <= early[1] + 2
    assert late[2] <= 1.25 * early[2] and late[3] <= 1.25 * early[3]
