"""What a tenant pays for calls that a full queue refuses, and for one whose router is killed."""

import contextlib
import json
import time

import httpx
import pytest

from support.cluster import BASE, Cluster, eventually
from support.models import prompt, save_model
from support.tenants import ADMIN_KEY, Line, bearer, code

pytestmark = pytest.mark.long


def test_refused_calls_cost_nothing_and_a_killed_routers_call_is_billed(tmp_path):
    base = save_model("llama", tmp_path / "base", max_position_embeddings=32768)
    flags = ["--admin-key", ADMIN_KEY, "--max-num-seqs", 1, "--max-queued-requests", 1]
    with Cluster(base, tmp_path / "state", *flags, "--device", "cpu") as cluster:
        line = Line(cluster.url)
        _, key = line.new_tenant(quota={"tokens_per_minute": 100_000})
        body = {"model": BASE, "prompt": prompt(20), "max_tokens": 30_000, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"continuous_usage_stats": True}}
        with (
            Line(cluster.url).http as http,
            http.stream("POST", "/v1/completions", json=body, headers=bearer(key)) as response,
        ):
            events = (json.loads(text[6:]) for text in response.iter_lines() if text)
            refused = [line.complete(key, BASE, prompt(10_000), n=4) for _ in range(30)]
            assert {code(each) for each in refused} == {(429, "queue_full")}

            began = time.monotonic()
            made = next(e for e in events if time.monotonic() > began + 1)["usage"]
            time.sleep(1)
            cluster.replicas("Router")[0].kill()

        def usage():
            with contextlib.suppress(httpx.TransportError):
                return line.call(key, "GET", "/v1/usage").json()

        billed = eventually(usage, 180)
        line.http.close()
    assert (billed["requests"], billed["prompt_tokens"]) == (1, 20)
    assert 0 < made["completion_tokens"] <= billed["completion_tokens"] < 30_000
