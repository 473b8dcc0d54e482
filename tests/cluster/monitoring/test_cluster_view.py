"""`GET /admin/cluster` and `lorafleet status`, on a real router, Redis and pipeline."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from lorafleet.cluster.client import Client
from lorafleet.cluster.dispatch.pipeline_client import Pipeline
from lorafleet.cluster.dispatch.protocol import PipelineUpdate
from lorafleet.cluster.dispatch.throughput import Throughput
from lorafleet.cluster.monitoring import cluster_view
from lorafleet.cluster.monitoring.problems import problems
from lorafleet.registry.limits import DISK_FLOOR
from lorafleet.replicas.counters import Counters
from support.client import command
from support.cluster import BASE, eventually
from support.loop import tenant_on
from support.operated import (
    files_of,
    operated,
    pipeline_down,
    problems_of,
    store,
    store_under_wider_flags,
    view_of,
)
from support.tenants import ADMIN_KEY, code


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    with operated(model("llama"), tmp_path_factory.mktemp("state")) as running:
        yield running


@pytest.fixture
def status(site, capsys, monkeypatch):
    monkeypatch.setenv("LORAFLEET_ADMIN_KEY", ADMIN_KEY)
    return lambda *flags: command(capsys, "status", "--url", site.url, *flags)


def residents(site, tenant):
    adapters = view_of(site)["pipelines"][0]["pool"]["adapters"]
    return [one for one in adapters if one["tenant"] == tenant.name]


def test_a_well_cluster_shows_its_stages_its_pool_and_its_tokens(site, adapter, status):
    tenant, folder = tenant_on(site), adapter(site.base, layers_to_transform=[1, 2, 3])
    store(site, tenant.name, [(name, files_of(folder)) for name in ("a", "same")])
    assert tenant.call("PATCH", "/v1/adapters/a", json={"pinned": True}).ok
    assert tenant.complete("a", [5] * 20, max_tokens=30, ignore_eos=True).ok
    digest = tenant.call("GET", "/v1/adapters/a").json()["digest"]
    held = {"digest": digest, "names": ["a@1", "same@1"], "pinned": True, "modules": [2, 4]}
    eventually(lambda: residents(site, tenant) == [{"tenant": tenant.name} | held])
    eventually(lambda: view_of(site)["pipelines"][0]["generated_tokens_per_second"] > 0)

    with Client(site.url, ADMIN_KEY) as client:
        view = client.status()
    (pipeline,) = view.pipelines
    assert view.healthy and view.redis.writable and view.store.free_bytes > 0
    assert [(s.first_layer, s.last_layer, s.shards) for s in pipeline.stages] == [
        (0, 1, 1),
        (2, 3, 1),
    ]
    assert (pipeline.state, pipeline.lanes, pipeline.pool.slots) == ("ready", 4, 4)
    assert pipeline.cache.prompt_tokens == site.engine.scheduler.counters().prompt_tokens >= 20
    printed = status()
    assert printed.status == 0 and f"{tenant.name}: a@1, same@1, pinned" in printed.lines
    assert status("--json").json.keys() == view_of(site).keys()


def test_only_the_admin_key_sees_it(site, status, monkeypatch):
    tenant = tenant_on(site)
    for key in (None, tenant.key, "watcher"):
        assert code(site.line.call(key, "GET", "/admin/cluster")) == (401, "invalid_api_key")
    assert site.line.call(ADMIN_KEY, "GET", "/admin/cluster?tenant=a").status_code == 400
    monkeypatch.setenv("LORAFLEET_ADMIN_KEY", tenant.key)
    refused = status()
    assert (refused.status, refused.out) == (2, "") and "LORAFLEET_ADMIN_KEY" in refused.err


def test_refusals_are_counted_by_kind_so_a_flood_hides_none_and_no_prompt_shows(site, adapter):
    quiet, noisy = tenant_on(site), tenant_on(site)
    assert quiet.put("nowhere", adapter(site.base, target_modules=["down_proj"])).status_code == 422
    assert quiet.complete(BASE, "secret words", logit_bias={"secret": 1}).status_code == 400
    assert quiet.call("GET", "/v1/adapters/absent").status_code == 404
    for number in range(2 * cluster_view.MOST_LISTED):
        assert noisy.complete(f"absent-{number}", "a").status_code == 404
    view = view_of(site)
    found = {
        (one["tenant"], one["route"], one["code"], one["adapter"], one["count"])
        for one in view["refusals"]["data"]
        if one["tenant"] in (quiet.name, noisy.name)
    }
    assert found == {
        (quiet.name, "PUT /v1/adapters/{name}", "applies_nowhere", "nowhere", 1),
        (quiet.name, "POST /v1/completions", "invalid_request", None, 1),
        (noisy.name, "POST /v1/completions", "model_not_found", None, 200),
    }
    assert view["healthy"] and "secret" not in str(view)


def test_a_barred_version_is_an_error_while_it_has_traffic(site, adapter, status):
    tenant = tenant_on(site)
    store(site, tenant.name, [("a", files_of(adapter(site.base)))])
    assert view_of(site)["barred"]["count"] == 0
    wider = adapter(site.base, target_modules=["q_proj", "down_proj"])
    store_under_wider_flags(site, tenant.name, "a", wider)
    printed = status()
    assert printed.status == 1 and f"{tenant.name} a@2 partial_coverage yes" in printed.lines
    assert printed.lines[0].startswith("Error: Today's flags bar 1 version with traffic")
    assert tenant.call("POST", "/v1/adapters/a:rollback").ok
    assert problems_of(site)["versions_barred"]["severity"] == "warning"
    assert tenant.call("DELETE", "/v1/adapters/a@2").ok
    assert "versions_barred" not in problems_of(site)


@pytest.mark.long
def test_a_full_batch_with_a_queue_is_a_warning(site):
    tenant = tenant_on(site)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(tenant.complete, BASE, [5], n=8, max_tokens=40, ignore_eos=True)
        found = eventually(lambda: problems_of(site).get("batch_full"))
    assert call.result().ok and found["severity"] == "warning"
    assert "--max-num-seqs" in found["message"]


def test_a_store_that_is_gone_or_hangs_is_an_error_and_holds_one_thread(site, monkeypatch):
    mark = Path(site.store.location, "store.json")
    aside = mark.rename(mark.with_suffix(".aside"))
    assert "not mounted" in problems_of(site)["store_away"]["message"]
    aside.rename(mark)
    asked, back = [], threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(cluster_view, "STORE_SECONDS", 0.2)
        patch.setattr(site.store, "identity", lambda: asked.append(1) or back.wait())
        assert all("has not answered" in view_of(site)["store"]["error"] for _ in range(3))
        back.set()
    assert len(asked) == 1
    eventually(lambda: view_of(site)["store"]["reachable"])


def test_with_redis_frozen_or_full_it_answers_and_claims_nothing_it_cannot_know(
    site, adapter, status
):
    tenant = tenant_on(site)
    store(site, tenant.name, [("a", files_of(adapter(site.base)))])
    assert tenant.complete("a", [5], max_tokens=1).ok
    eventually(lambda: residents(site, tenant))
    with site.redis.frozen():
        began, view = time.monotonic(), view_of(site)
        assert time.monotonic() - began < 3
        assert (view["healthy"], view["barred"], view["refusals"]) == (False, None, None)
        assert view["problems"][0]["code"] == "redis_away"
        assert residents(site, tenant)[0]["names"] == ["a@1"]
        printed = status()
        assert printed.status == 1 and "Barred versions: not known" in printed.lines
    eventually(lambda: view_of(site)["healthy"])
    site.redis.client.config_set("maxmemory", 1)
    assert "maxmemory" in problems_of(site)["redis_read_only"]["message"]
    site.redis.client.config_set("maxmemory", 0)
    eventually(lambda: view_of(site)["healthy"])


def test_a_lost_pipeline_is_an_error_until_another_answers(site, status):
    with pipeline_down(site):
        printed = status()
        assert printed.status == 1 and printed.lines[0].startswith("Error: No pipeline is running")
    assert view_of(site)["healthy"] and "only" in problems_of(site)["pipeline_lost"]["message"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"state": "stalled"}, ["pipeline_stalled"]),
        ({"state": "silent"}, ["pipeline_silent"]),
        ({"state": "draining"}, ["pipeline_down"]),
        ({"waiting": 3}, []),
        ({"waiting": 3, "cache": {"pages": 100, "pages_held": 95}}, ["cache_full"]),
        ({"waiting": 3, "running": 2, "pool": {"slots": 2, "slots_in_use": 2}}, ["pool_full"]),
        (
            {
                "waiting": 3,
                "pool": {"slots": 99, "slots_in_use": 2, "bytes": 10, "bytes_in_use": 9},
            },
            ["pool_full"],
        ),
    ],
)
def test_what_is_wrong_with_one_of_two_pipelines(site, change, expected):
    view = view_of(site) | {"pipelines_minimum": 2, "lost_pipelines": []}
    view["pipelines"].append(view["pipelines"][0] | change)
    assert [one["code"] for one in problems(view) if "store" not in one["code"]] == expected


def test_a_pipelines_state_follows_its_updates():
    pipeline, states = Pipeline("p"), []
    for news in ({}, {"draining": True}, {"stalled": True}, {}):
        pipeline.hear(PipelineUpdate(16, 0, **news))
        states.append(pipeline.state)
    pipeline.trusted_until -= 3
    assert [*states, pipeline.state] == ["ready", "draining", "stalled", "ready", "silent"]


def test_tokens_a_second_are_of_the_last_ten_seconds_and_end_with_the_beats():
    rates = Throughput()
    for second in range(31):
        rates.add(
            second, Counters(prompt_tokens=min(second, 5) * 900, generated_tokens=40 * second)
        )
    assert rates.per_second(30) == (0, 40)
    assert rates.per_second(35) == (0, 20) and rates.per_second(41) == (0, 0)


def test_a_disk_on_which_uploads_fail_is_an_error(site, adapter, status, monkeypatch):
    tenant, folder = tenant_on(site), adapter(site.base)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=DISK_FLOOR - 1))
    assert code(tenant.put("a", folder)) == (507, "no_space")
    assert problems_of(site)["disk_full"]["severity"] == "error" and status().status == 1


def test_a_read_is_listed_only_if_the_server_was_at_fault(site, adapter):
    tenant = tenant_on(site)
    store(site, tenant.name, [("a", files_of(adapter(site.base)))])
    for weights in Path(site.store.location, "adapters", tenant.name).rglob("*.safetensors"):
        weights.unlink()
    found = [tenant.call("GET", f"/v1/adapters/{name}:download").status_code for name in "ba"]
    assert found == [404, 500]
    eventually(lambda: "adapter_damaged" in problems_of(site))
    listed = view_of(site)["refusals"]["data"]
    assert [one["code"] for one in listed if one["tenant"] == tenant.name] == ["adapter_damaged"]


def test_a_tenant_inherits_no_refusals_with_its_name(site):
    first = tenant_on(site)
    assert code(first.complete("absent", [5])) == (404, "model_not_found")
    assert site.line.admin("DELETE", f"/{first.name}").is_success
    assert code(tenant_on(site, name=first.name).complete(BASE, [])) == (400, "invalid_request")

    def listed():
        rows = view_of(site)["refusals"]["data"]
        return [one["code"] for one in rows if one["tenant"] == first.name]

    eventually(lambda: "invalid_request" in listed())
    assert listed() == ["invalid_request"]
