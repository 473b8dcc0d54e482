"""promtool on the rules that the chart renders: each alert fires when it should, and only then."""

import json

import pytest
import yaml

from support.chart import CHART, of_kind, render
from support.programs import need, run

JOB = 'job="serving/lorafleet"'
A = 'tenant="t",adapter="a",version="1"'
LOADED = f'lorafleet_adapter_loaded_modules{{{A},stage="0",pipeline="p"}}'
WRAPPED = f'lorafleet_adapter_wrapped_modules{{{A},stage="0"}}'
OTHER_STAGE = f'lorafleet_adapter_wrapped_modules{{{A},stage="1"}}'
PARTIAL = f"lorafleet_partial_requests_total{{{A}}}"
FAILURES = 'lorafleet_adapter_load_failures_total{pipeline="p",stage="0"}'
EVICTIONS, HITS = (f'lorafleet_slot_{n}_total{{pipeline="p"}}' for n in ("evictions", "hits"))
BARRED = f'lorafleet_adapter_barred{{{A},code="partial_coverage"}}'
OK, REFUSED, FAILED, CANCELLED = (
    f'lorafleet_requests_total{{{A},outcome="{outcome}"}}'
    for outcome in ("ok", "partial_coverage", "pipeline_down", "cancelled")
)
NEIGHBOUR = OK.replace('tenant="t"', 'tenant="u"')
READY, MINIMUM = "lorafleet_pipelines_ready{}", "lorafleet_pipelines_minimum{}"

# Each case is half an hour of samples, a minute apart, and whether the alert fires at its end.
CASES = {
    "LorafleetAdapterLoadedDiffers": [
        ({LOADED: "0x30", WRAPPED: "45x30"}, True),
        ({LOADED: "45x30", WRAPPED: "45x30", OTHER_STAGE: "0x30"}, False),
        ({WRAPPED: "45x30"}, False),
    ],
    "LorafleetAdapterLoadsFail": [({FAILURES: "0x25 1x4"}, True), ({FAILURES: "0 1x29"}, False)],
    "LorafleetPartialAdapterServes": [
        ({PARTIAL: "1+1x30"}, True),
        ({PARTIAL: "_x27 1x3"}, True),  # its very first call
        ({PARTIAL: "5x30"}, False),
        ({PARTIAL: "5x8 _x18 5x3"}, False),  # back after Redis was away
    ],
    "LorafleetAdaptersBarred": [
        ({BARRED: "_x25 1x5", BARRED.replace('"1"', '"2"'): "1x30"}, True),  # one alert for both
        ({BARRED: "1x25 stale"}, False),  # its coverage was accepted
    ],
    "LorafleetTenantCallsFail": [
        ({REFUSED: "1+1x30", NEIGHBOUR: "0+6000x30"}, True),  # a small tenant beside a large one
        ({OK: "0+90x30", FAILED: "0+5x30", REFUSED: "0+5x30"}, True),
        ({REFUSED: "_x23 50x7"}, True),  # a burst, all before the series' first scrape
        ({OK: "0+99x30", FAILED: "0+1x30"}, False),
        ({OK: "_x23 5000x7", FAILED: "_x23 10x7"}, False),
        ({OK: "0+10x30", CANCELLED: "0+10x30"}, False),
        ({FAILED: "0x22 2x7"}, False),  # too few calls to judge
        ({OK: "0+10x30", FAILED: "0+10x10 100x19"}, False),  # it has recovered
        ({FAILED: "50x8 _x14 50x7"}, False),  # back after Redis was away
    ],
    "LorafleetSlotsThrash": [
        ({EVICTIONS: "0+60x30", HITS: "0+10x30"}, True),
        ({EVICTIONS: "0+60x30", HITS: "0+600x30"}, False),
        ({EVICTIONS: "0+1x30", HITS: "0x30"}, False),
    ],
    "LorafleetPipelineDown": [
        ({READY: "2x20 1x9", MINIMUM: "2x30"}, True),
        ({READY: "2x29 1", MINIMUM: "2x30"}, False),  # being restarted
        ({READY: "4x20 2x9", MINIMUM: "2x30"}, False),  # scaled in
    ],
    "LorafleetRedisAway": [
        ({"lorafleet_redis_up{}": "1x25 0x4"}, True),
        ({"lorafleet_redis_up{}": "0x25 1x4"}, False),
    ],
    "LorafleetUnreachable": [({"up{}": "1x25 0x4"}, True), ({"up{}": "1x29 0"}, False)],
}


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    need("promtool")
    (rendered,) = of_kind(render("two-stages"), "PrometheusRule")
    path = tmp_path_factory.mktemp("rules") / "rules.yaml"
    path.write_text(json.dumps(rendered["spec"]))
    return path


def case(alert, series, fires, job):
    query = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})'
    expected = [{"labels": "{}", "value": 1}] if fires else []
    return {
        "interval": "1m",
        "input_series": [
            {"series": name.replace("{", f"{{{job},"), "values": values}
            for name, values in series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": expected}],
    }


@pytest.mark.parametrize("alert", CASES)
def test_alert_fires_and_stays_quiet(rules, alert, tmp_path):
    tests = [case(alert, series, fires, JOB) for series, fires in CASES[alert]]
    tests.append(case(alert, CASES[alert][0][0], False, 'job="another/release"'))
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yaml")


def test_every_alert_is_tested_both_ways_and_explained():
    (group,) = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())["groups"]
    manual = (CHART.parent / "docs" / "monitoring.md").read_text()
    for rule in group["rules"]:
        assert {fires for _, fires in CASES[rule["alert"]]} == {True, False}
        assert f"`{rule['alert']}`" in manual
