"""The chart against a real API server: install, upgrade, uninstall and install again."""

import base64
import copy

import pytest

from support.chart import CHART, EXAMPLES, documents, of_kind, ray_groups, render
from support.kubernetes import RAYSERVICE_CRD, restricted_namespace


def made_by_controllers(manifests):
    """The pods, which the server checks further than it does their templates."""
    templates = [group["template"] for group in ray_groups(manifests).values()]
    templates += [redis["spec"]["template"] for redis in of_kind(manifests, "StatefulSet")]
    pods = [{"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(t)} for t in templates]
    for pod in pods:
        pod["metadata"]["name"] = pod["spec"]["containers"][0]["name"]
    return pods


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_installs_and_upgrades_and_keeps_its_keys_and_data(server, example):
    where = restricted_namespace(server, example)
    release = ["lorafleet", CHART, *where, "-f", EXAMPLES[example]]

    def kept():
        items = server.get("secret,pvc", "-l", "app.kubernetes.io/part-of=lorafleet", *where)
        return {
            i["metadata"]["name"]: (i["metadata"]["uid"], i.get("data")) for i in items["items"]
        }

    server.helm("lint", "--strict", CHART, "-f", EXAMPLES[example])
    server.helm("install", *release)
    before = kept()
    assert {"lorafleet-keys", "lorafleet-redis", "lorafleet-models"} <= before.keys()
    assert ("lorafleet-store" in before) == (example != "two-stages")

    server.helm("upgrade", *release, "--set", "settings.max-loras=3,image.tag=next")
    pod = ray_groups([server.get("rayservice", "lorafleet", *where)])["workers"]["template"]
    assert "max-loras: 3\n" in pod["metadata"]["annotations"]["lorafleet/config"]
    assert pod["spec"]["containers"][0]["image"] == "lorafleet:next"
    assert kept() == before

    text = server.helm("get", "manifest", "lorafleet", *where)
    strictly = ["--validate=strict", "--force-conflicts", "--dry-run=server", *where]
    server.kubectl("apply", "--server-side", *strictly, "-f", "-", given=text)
    server.create(made_by_controllers(documents(text)), "--dry-run=server", *where)
    keys = before["lorafleet-keys"][1].values()
    assert len(set(keys)) == 4
    for key in keys:
        assert text.count(key) == 1 and base64.b64decode(key).decode() not in text

    server.helm("uninstall", "lorafleet", *where)
    assert server.get("rayservice,statefulset,service", *where)["items"] == []
    server.helm("install", *release)
    assert kept() == before


def test_every_option_at_once_is_valid(server):
    where = restricted_namespace(server, "options")
    external = {"address": "rediss://redis:6380", "existingSecret": "redis", "username": "me"}
    manifests = render(
        "two-stages",
        keys={"existingSecret": "mine"},
        redis={"external": external},
        modelCache={"enabled": False},
        shards=2,
        workers={"gpus": 4},
        service={"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
        networkPolicy={"clients": [{"namespaceSelector": {"matchLabels": {"tenant": "yes"}}}]},
        podAnnotations={"rotated": "1"},
        extraEnv=[{"name": "NCCL_DEBUG", "value": "INFO"}],
        extraVolumes=[{"name": "more", "emptyDir": {}}],
        extraVolumeMounts=[{"name": "more", "mountPath": "/more"}],
    )
    assert not {"Secret", "StatefulSet", "PersistentVolumeClaim"} & {m["kind"] for m in manifests}
    server.create(manifests, *where)
    server.create(made_by_controllers(manifests), "--dry-run=server", *where)

    (pod, *_) = made_by_controllers(manifests)
    pod["spec"]["securityContext"] = {}
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        server.create([pod], "--dry-run=server", *where)


@pytest.mark.skipif(not RAYSERVICE_CRD, reason="RAYSERVICE_CRD does not name KubeRay's schema")
def test_a_misspelt_field_of_the_rayservice_would_be_caught(server):
    (service,) = of_kind(render("one-gpu"), "RayService")
    service["spec"]["rayClusterConfig"]["authOption"] = {}
    with pytest.raises(AssertionError, match=r"unknown field .*authOption"):
        server.create([service], "--dry-run=server")
