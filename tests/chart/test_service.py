"""The Service across upgrades on a real API server, with the test in the operator's place."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support.chart import CHART, EXAMPLES
from support.kubernetes import restricted_namespace

RELEASED = Path(__file__).parents[1] / "compat" / "d7a0810" / "lorafleet-0.1.0.tgz"
INTERNAL = {"networking.gke.io/load-balancer-type": "Internal"}
BALANCED = {"type": "LoadBalancer", "port": 80, "annotations": INTERNAL}


class Release:
    def __init__(self, server, namespace):
        self.server, self.where = server, restricted_namespace(server, namespace)

    def helm(self, verb, *flags, chart=CHART, **service):
        values = ["-f", EXAMPLES["one-gpu"], "--set-json", f"service={json.dumps(service)}"]
        return self.server.helm(verb, "lorafleet", chart, *self.where, *values, *flags)

    def service(self):
        return self.server.get("service", "lorafleet", *self.where)

    def shown(self):
        """The Service's type, port, own annotations and Ray cluster."""
        found = self.service()
        annotations = found["metadata"].get("annotations", {}).items()
        own = {name: value for name, value in annotations if "helm.sh" not in name}
        spec = found["spec"]
        return spec["type"], spec["ports"][0]["port"], own, spec["selector"]["ray.io/cluster"]

    def switch(self, cluster):
        """Does what KubeRay 1.7's reconcileServices does once a new Ray cluster is ready."""
        wanted = self.server.get("rayservice", "lorafleet", *self.where)["spec"]["serveService"]
        wanted["spec"]["selector"] = {"ray.io/cluster": cluster, "ray.io/serve": "true"}
        wanted["metadata"]["labels"]["ray.io/originated-from-cr-name"] = "lorafleet"
        verb, service = "create", {"apiVersion": "v1", "kind": "Service", **wanted}
        for old in self.server.get("service", *self.where)["items"]:
            if old["metadata"]["name"] == wanted["metadata"]["name"]:
                spec = wanted["spec"] | {"clusterIP": old["spec"]["clusterIP"]}
                verb, service = "replace", old | {"spec": spec}
        flags = ["--field-manager", "kuberay-operator", "-f", "-", *self.where]
        self.server.kubectl(verb, *flags, given=json.dumps(service))


def address(service):
    return service["metadata"]["uid"], service["spec"]["clusterIP"]


@pytest.mark.long
def test_an_upgrade_changes_the_service_at_once_and_kuberay_only_moves_it(server):
    release = Release(server, "service")
    notes = release.helm("install")
    assert (
        "wait pod -l app.kubernetes.io/instance=lorafleet,app.kubernetes.io/component=router"
        in notes
    )
    assert "wait rayservice" not in notes
    before = address(release.service())
    release.switch("first")

    release.helm("upgrade", **BALANCED)
    assert release.shown() == ("LoadBalancer", 80, INTERNAL, "first")
    release.switch("second")
    assert release.shown() == ("LoadBalancer", 80, INTERNAL, "second")
    release.helm("upgrade", "--reset-values")
    assert release.shown() == ("ClusterIP", 8000, {}, "second")
    assert address(release.service()) == before

    server.kubectl("delete", "service", "lorafleet", *release.where)
    release.switch("second")
    release.helm("upgrade", annotations={"a": "b"})
    assert release.shown() == ("ClusterIP", 8000, {"a": "b"}, "second")


@pytest.mark.long
def test_the_released_chart_upgrades_and_its_service_is_handed_over(server):
    release = Release(server, "released")
    first = {"annotations": {"a": "b"}}
    release.helm("install", chart=RELEASED, **first)
    release.switch("first")
    before = address(release.service())
    assert "hand it over" in release.helm("upgrade", "--reuse-values")
    release.switch("second")

    for change in ({"type": "LoadBalancer"}, {"port": 80}, {"annotations": INTERNAL}):
        with pytest.raises(AssertionError, match="Hand it over to Helm") as refused:
            release.helm("upgrade", **change)
    (command,) = re.findall(r"^kubectl (.*)$", str(refused.value), re.M)
    server.kubectl(*shlex.split(command))
    assert "hand it over" not in release.helm("upgrade", **first)
    assert release.shown() == ("ClusterIP", 8000, {"a": "b"}, "second")
    release.helm("upgrade", **BALANCED)
    assert release.shown() == ("LoadBalancer", 80, INTERNAL, "second")
    assert address(release.service()) == before
