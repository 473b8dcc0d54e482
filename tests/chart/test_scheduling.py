"""Where the real scheduler puts the routers, among nodes that exist only in the API server."""

import pytest

from support.chart import ray_groups, render
from support.cluster import eventually
from support.kubernetes import restricted_namespace
from support.programs import background, need

pytestmark = pytest.mark.long


def node(name, cpus, taints=()):
    room = {"cpu": str(cpus), "memory": "256Gi", "pods": "100"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "spec": {"taints": list(taints)},
        "status": {"capacity": room, "allocatable": room},
    }


@pytest.fixture(scope="module")
def where(server, tmp_path_factory):
    """Two nodes for routers, and one whose taint keeps them off."""
    need("kube-scheduler")
    where = restricted_namespace(server, "spread")
    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    server.create([node("large", 256), node("small", 8), node("gpu", 64, [taint])])
    server.kubectl("taint", "node", "--all", "node.kubernetes.io/not-ready-")
    server.kubectl("create", "serviceaccount", "lorafleet", *where)
    flags = [
        "--kubeconfig",
        server.environment["KUBECONFIG"],
        "--secure-port=0",
        "--leader-elect=false",
    ]
    log = tmp_path_factory.mktemp("scheduler") / "log"
    with background(["kube-scheduler", *flags], log, env=server.environment):
        yield where


def place(server, where, cluster, count, **routers):
    """Makes a Ray cluster's routers, and lists the nodes on which they land."""
    manifests = render("two-stages", routers=routers, modelCache={"enabled": False})
    pod = {"apiVersion": "v1", "kind": "Pod", **ray_groups(manifests)["routers"]["template"]}
    pod["metadata"]["generateName"] = "router-"
    pod["metadata"]["labels"]["ray.io/cluster"] = cluster  # as KubeRay does
    server.create([pod] * count, *where)

    def nodes():
        pods = server.get("pod", "-l", f"ray.io/cluster={cluster}", *where)["items"]
        found = [pod["spec"].get("nodeName") for pod in pods]
        return all(found) and sorted(found)

    return eventually(nodes, 60)


def test_each_clusters_routers_are_spread_over_the_nodes_that_take_them(server, where):
    too_much = {"requests": {"cpu": 16}}
    assert place(server, where, "old", 2, spread="preferred", resources=too_much) == ["large"] * 2
    assert place(server, where, "new", 2) == ["large", "small"]
    assert place(server, where, "many", 4) == ["large", "large", "small", "small"]
