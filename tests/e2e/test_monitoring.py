"""Metrics and logs of a running cluster with two routers and two pipelines."""

import json
import math
import re

from prometheus_client.parser import text_string_to_metric_families

from support.chart import CHART
from support.cluster import BASE, eventually
from support.programs import need, run
from support.prometheus import prometheus


def scrape(line):
    response = line.call("watcher", "GET", "/metrics")
    assert response.status_code == 200
    return response.text


def samples(line, **labels):
    return {
        (family.type, sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(scrape(line))
        for sample in family.samples
        if labels.items() <= sample.labels.items()
    }


def total(line, name, **labels):
    return sum(value for series, value in samples(line, **labels).items() if series[1] == name)


def test_prometheus_scrapes_it_and_every_panel_has_data(
    guarded, lines, base, adapter, files, tmp_path
):
    need("prometheus", "promtool")
    line, (tenant, key) = lines[0], lines[0].new_tenant()
    partial = adapter(base, target_modules=["q_proj", "down_proj"])
    parts = {path.name: path.read_bytes() for path in partial.glob("adapter_*")}
    assert line.put(key, "partial", parts).json()["coverage"] == "partial"
    assert line.put(key, "strict", parts, strict=True).status_code == 422
    panels = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
    empty = {
        target["expr"].replace("$job", "lorafleet").replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel.get("targets", ())
    }
    assert len(empty) > 30
    address, loads = guarded.url.removeprefix("http://"), iter(range(1000))

    with prometheus(tmp_path, address, "watcher", CHART / "files" / "alerts.yaml") as query:

        def all_have_data():
            assert line.put(key, "changing", files(next(loads))).status_code == 201
            for model in (BASE, "partial", "changing"):
                assert line.complete(key, model, max_tokens=3).status_code == 200
            for expression in [*empty]:
                if any(map(math.isfinite, query(expression))):
                    empty.remove(expression)
            return not empty

        eventually(lambda: query("up == 1"), 60)
        try:
            eventually(all_have_data, 30)
        finally:
            assert not empty
        assert eventually(lambda: query(f'ALERTS{{tenant="{tenant}",alertstate="firing"}}')) == [1]
        assert not query(f'ALERTS{{tenant="{tenant}",adapter!="partial"}}')

    text = scrape(line)
    run("promtool", "check", "metrics", input=text.replace("vllm:", "vllm_"))  # vLLM's own style
    manual = (CHART.parent / "docs" / "monitoring.md").read_text()
    assert [n for n in re.findall(r"# TYPE lorafleet_(\w+)", text) if f"`{n}`" not in manual] == []
    assert line.admin("DELETE", f"/{tenant}").status_code == 204
    eventually(lambda: not samples(line, tenant=tenant))


def test_both_routers_count_every_call_and_no_counter_falls(lines, files):
    (tenant, key), highest = lines[0].new_tenant(), {}
    assert lines[0].put(key, "a", files(1)).status_code == 201
    for turn in range(10):
        assert lines[turn % 2].complete(key, "a", max_tokens=4).status_code == 200
        for line in lines:
            for series, value in samples(line).items():
                assert series[0] == "gauge" or value >= highest.get(series, 0), series
                highest[series] = value
    for line in lines:
        assert total(line, "lorafleet_requests_total", tenant=tenant, outcome="ok") == 10
        assert total(line, "lorafleet_prompt_tokens_total", tenant=tenant, adapter="a") == 30
        assert total(line, "lorafleet_completion_tokens_total", tenant=tenant, version="1") == 40

    lines[0].complete(key, "a", max_tokens=10**6)
    lines[0].complete(key, "a", [[5]] * 9, n=128)
    for outcome in ("context_length_exceeded", "too_many_choices"):
        assert total(lines[0], "lorafleet_requests_total", tenant=tenant, outcome=outcome) == 1
    assert total(lines[0], "lorafleet_requests_total", tenant=tenant) == 12

    assert lines[0].call(key, "DELETE", "/v1/adapters/a").status_code == 204
    assert not samples(lines[1], tenant=tenant, adapter="a")


def test_calls_made_while_redis_is_frozen_are_counted_afterwards(guarded, lines):
    line, (tenant, key) = lines[0], lines[0].new_tenant()
    assert line.complete(key, BASE).status_code == 200
    with guarded.redis.frozen():
        assert line.complete(key, BASE).status_code == 200
        found = samples(line)
    assert found["gauge", "lorafleet_redis_up"] == 0
    assert found["gauge", "lorafleet_pipelines_ready"] == 2
    assert {series[0] for series in found} == {"gauge"}
    eventually(lambda: total(lines[1], "lorafleet_requests_total", tenant=tenant) == 2)


def test_a_call_is_logged_as_json_without_its_text_or_key(guarded, lines):
    line, (tenant, key) = lines[0], lines[0].new_tenant()
    replies = [
        line.complete(key, BASE, "confidential", stream=True, max_tokens=2),
        line.complete(key, BASE, "confidential", temperature="confidential"),
        line.complete(f"{key}x", BASE, "confidential"),
    ]

    def logged(reply):
        wanted = reply.headers["X-Request-Id"]
        (text,) = eventually(lambda: re.findall(f".*{wanted}.*", guarded.log.read_text()))
        return json.loads(text)

    streamed, *refused = map(logged, replies)
    assert (streamed["tenant"], streamed["completion_tokens"]) == (tenant, 2)
    assert [entry["status"] for entry in (streamed, *refused)] == [200, 400, 401]
    assert not re.search(f"confidential|{key}|watcher|keeper", guarded.log.read_text())
