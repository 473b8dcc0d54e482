"""The Serve config and the variables that the chart renders, on a local Ray of five nodes."""

import contextlib
import functools
import json
import re
import tempfile
from pathlib import Path

import pytest

from support import oracle
from support.chart import render
from support.cluster import BASE, Client, eventually
from support.kuberay import PATIENCE, LocalKubeRay
from support.models import prompt
from support.programs import kill_family, need

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    return oracle.save_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def service(base, trained):
    need("redis-server", "redis-cli")
    manifests = render(
        "cpu-trial",
        model=str(base),
        stages=2,
        maxPipelines=2,
        routers={"replicas": 2},
        workers={"cpuThreads": 1},
        settings={"served-model-name": BASE, "lora-modules": [f"first={trained}"]},
    )
    with running(manifests) as local:
        yield local


@contextlib.contextmanager
def running(manifests):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        local = LocalKubeRay(manifests, Path(folder), stack)
        local.start()
        assert not local.pods["routers-0"].passes("readinessProbe")
        eventually(local.application, 300)
        wait_for_probes(local)
        yield local


def soon(condition):
    return eventually(condition, PATIENCE)


def on_every_router(condition):
    """The routers share a port, and each call may reach any. So it must hold many times running."""
    soon(lambda: all(condition() for _ in range(30)))


def wait_for_probes(service):
    """As for the kubelet, one probe that fails or is late does not count."""
    for name, pod in service.pods.items():
        wait = on_every_router if name.startswith("routers") else soon
        wait(functools.partial(pod.passes, "readinessProbe"))
        soon(functools.partial(pod.passes, "livenessProbe"))


def client(service, key="api-key"):
    """Each has a connection of its own, which may reach either router."""
    return Client(f"http://127.0.0.1:{service.port}", service.keys[key])


def assert_serves(service, name, base, folder):
    served = client(service).score(name, prompt(20))
    oracle.assert_equals_oracle(oracle.load_oracle(base, folder), prompt(20), *served)


def replicas(service):
    deployments = soon(service.application)["deployments"].values()
    return {(r["node_id"], r["pid"]) for deployment in deployments for r in deployment["replicas"]}


def test_a_worker_pod_holds_the_shards_of_a_stage(base, trained):
    need("redis-server", "redis-cli")
    settings = {"served-model-name": BASE, "lora-modules": [f"first={trained}"]}
    manifests = render(
        "cpu-trial", model=str(base), shards=2, workers={"cpuThreads": 1}, settings=settings
    )
    with running(manifests) as local:
        assert_serves(local, "first", base, trained)
        nodes = [node for node, _ in replicas(local)]
        assert (len(nodes), len(set(nodes))) == (3, 2)  # a router, and two shards together


def test_it_serves_adapters_with_one_replica_in_each_pod(service, base, trained, adapter):
    assert_serves(service, "first", base, trained)
    uploaded = adapter(base, seed=1)
    client(service).add("second", uploaded)
    assert_serves(service, "second", base, uploaded)
    assert len({node for node, _ in replicas(service)}) == 4
    assert client(service, "metrics-key").complete("first", [5]).status_code == 401


def test_every_pod_logs_json_to_the_file_that_stands_for_its_output(service):
    reply = client(service).complete("first", [5])
    soon(lambda: reply.headers["X-Request-Id"] in service.log.read_text())
    *whole, _ = service.log.read_text().split("\n")
    loggers = {json.loads(line)["logger"] for line in whole}
    assert {"lorafleet.cluster.launch.preflight", "lorafleet.replicas.execution.stage"} <= loggers
    assert not any(key in service.log.read_text() for key in service.keys.values())


def test_workers_outlive_the_head(service, base, trained, adapter):
    before = replicas(service)
    kill_family(service.pods["head"].process)
    assert not service.pods["head"].passes("livenessProbe")
    uploaded = adapter(base, seed=2)
    client(service).add("headless", uploaded)
    assert_serves(service, "headless", base, uploaded)
    on_every_router(lambda: service.pods["routers-0"].passes("readinessProbe"))

    service.start_head()
    assert replicas(service) == before
    wait_for_probes(service)
    assert_serves(service, "first", base, trained)


def test_a_deleted_worker_finishes_its_requests_and_its_successor_serves(service, base, trained):
    def measured_pipelines():
        text = client(service, "metrics-key").call("GET", "/metrics").text
        return set(re.findall(r'pipeline="(.+?)"', text))

    (old,) = measured_pipelines()
    options = {"max_tokens": 400, "ignore_eos": True, "stream_options": {"include_usage": True}}
    events = client(service).complete("first", [5], stream=True, **options).iter_lines(1)
    assert next(events)
    service.pods["workers-1"].process.terminate()
    *_, last, done = filter(None, events)
    assert done == b"data: [DONE]"
    assert json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"] == 400
    service.pods.pop("workers-1").process.wait(60)  # well before workers.drainSeconds
    on_every_router(lambda: not service.pods["routers-0"].passes("readinessProbe"))

    service.start_worker("workers-2")
    wait_for_probes(service)
    assert_serves(service, "first", base, trained)
    (new,) = measured_pipelines()
    assert new != old


def test_adapters_and_metrics_outlive_a_restart_of_redis(service, base, trained):
    scraper = client(service, "metrics-key")
    kill_family(service.pods["redis"].process)
    assert scraper.metric("lorafleet_redis_up") == [0]
    assert scraper.metric("lorafleet_pipelines_ready") == [1]

    service.start_redis()
    on_every_router(lambda: client(service, "metrics-key").metric("lorafleet_redis_up") == [1])
    assert scraper.metric("lorafleet_requests_total", adapter="first") >= [1]
    assert_serves(service, "first", base, trained)
