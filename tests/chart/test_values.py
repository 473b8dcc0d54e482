"""What the chart makes of its values, and what it refuses."""

import json
import re
import tomllib

import pytest
import yaml

from lorafleet.cluster.config.settings import Settings, load_settings
from support.chart import CHART, EXAMPLES, of_kind, ray_groups, render

ONE_NODE = {"volume": {"accessMode": "ReadWriteOnce"}}
SECRET = {"redis_url": "redis://redis", "admin_key": "admin"}


def settings_of(manifests, tmp_path):
    annotations = ray_groups(manifests)["head"]["template"]["metadata"]["annotations"]
    (tmp_path / "config.yaml").write_text(annotations["lorafleet/config"])
    return load_settings(SECRET, tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"store": {"url": "", **ONE_NODE}}, "store.volume.accessMode"),
        ({"modelCache": ONE_NODE}, "modelCache.volume.accessMode"),
        ({"store": {"url": "/a/folder"}}, "store.url"),
        ({"model": ""}, "model"),
        ({"stages": 0}, "stages"),
        ({"shards": 4}, "set workers.gpus to 4"),
        ({"shards": 2, "workers": {"gpus": 3}}, "set workers.gpus to 2"),
        ({"routers": {"spread": True}}, "routers.spread"),
        ({"maxPipelines": 1}, "maxPipelines cannot be less"),
        ({"pipeline": 2}, "pipeline"),
        ({"settings": {"api-key": "secret"}}, "api-key"),
        ({"settings": {"max-lora": 2}}, "max-lora"),
        ({"extraEnv": [{"name": "LORAFLEET_ADMIN_KEY", "value": "secret"}]}, "extraEnv"),
        ({"redis": {"external": {"address": "redis:6379"}}}, "redis.external.existingSecret"),
        ({"redis": {"external": {"address": "redis://:secret@redis:1"}}}, "redis.external.address"),
        ({"ingress": {"host": ""}}, "ingress.host"),
        ({"upgradeStrategy": "Rolling"}, "upgradeStrategy"),
    ],
)
def test_what_cannot_work_is_refused_by_name(values, named):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{named}"):
        render("two-stages", **values)


@pytest.mark.parametrize(
    ("stages", "pipelines", "most", "gpus", "pods"),
    [(2, 2, 4, 1, (4, 8)), (2, 1, 0, 2, (1, 1)), (3, 1, 3, 4, (1, 3)), (2, 3, 3, 0, (6, 6))],
)
def test_workers_are_sized_from_stages_and_pipelines(stages, pipelines, most, gpus, pods):
    shape = {"stages": stages, "pipelines": pipelines, "maxPipelines": most}
    manifests = render("two-stages", **shape, workers={"gpus": gpus})
    groups, (service,) = ray_groups(manifests), of_kind(manifests, "RayService")
    assert (groups["workers"]["minReplicas"], groups["workers"]["maxReplicas"]) == pods
    assert ("enableInTreeAutoscaling" in service["spec"]["rayClusterConfig"]) == (most > pipelines)
    limits = [
        g["template"]["spec"]["containers"][0]["resources"]["limits"] for g in groups.values()
    ]
    assert [limit.get("nvidia.com/gpu", 0) for limit in limits] == [0, 0, gpus]


@pytest.mark.parametrize(
    ("stages", "shards", "gpus", "pods", "offered"),
    [(1, 4, 4, 2, ("4", "4")), (3, 2, 4, 3, ("4", "4")), (2, 2, 0, 4, ("4", "0"))],
)
def test_a_worker_holds_whole_stages_of_shards(stages, shards, gpus, pods, offered, tmp_path):
    manifests = render("two-stages", stages=stages, shards=shards, workers={"gpus": gpus})
    workers = ray_groups(manifests)["workers"]
    assert (workers["minReplicas"], workers["maxReplicas"]) == (pods, 2 * pods)
    assert (workers["resources"]["CPU"], workers["resources"]["GPU"]) == offered
    assert settings_of(manifests, tmp_path).tensor_parallel_size == shards


def test_rays_autoscaler_reads_the_groups_as_meant():
    from ray.autoscaler._private.kuberay import autoscaling_config

    (service,) = of_kind(render("two-stages"), "RayService")
    cluster = {
        "metadata": {"name": "a", "namespace": "b"},
        "spec": service["spec"]["rayClusterConfig"],
    }
    kinds = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)[
        "available_node_types"
    ]
    offered = {name: {k for k, v in kind["resources"].items() if v} for name, kind in kinds.items()}
    assert offered == {
        "headgroup": {"memory"},
        "routers": {"memory", "router"},
        "workers": {"memory", "CPU", "GPU"},
    }
    assert (kinds["workers"]["min_workers"], kinds["workers"]["max_workers"]) == (4, 8)


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_values_and_their_config_file_serve_the_same(example, tmp_path):
    chart = settings_of(render(example), tmp_path)
    plain = load_settings(SECRET, CHART.parent / "configs" / f"{example}.yaml")
    names = ("model", "device", "max_loras", "max_lora_rank", "most_pipelines", "adapter_root")
    for name in (*names, "tensor_parallel_size"):
        assert getattr(chart, name) == getattr(plain, name)


def test_settings_arrive_as_they_were_written(tmp_path):
    template = "{{ messages[0].content }}: '$(HOME)'\n# é\n"
    given = {"chat-template": template, "max-image-pixels": 1 << 24, "revision": "0123"}
    given["served-model-name"] = ["first", "second"]
    settings = settings_of(render("one-gpu", settings=given), tmp_path)
    assert {name: getattr(settings, name.replace("-", "_")) for name in given} == given


@pytest.mark.parametrize(("routers", "workers"), [(60, 300), (61, 301), (900, 3600)])
def test_replicas_drain_for_as_long_as_their_pods(routers, workers, tmp_path):
    drains = {"routers": {"drainSeconds": routers}, "workers": {"drainSeconds": workers}}
    settings = settings_of(render("two-stages", **drains), tmp_path)
    assert (settings.router_drain_seconds, settings.pipeline_drain_seconds) == (routers, workers)


def test_schema_knows_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    allowed = schema["properties"]["settings"]["propertyNames"]["enum"]
    secret = {"api_key", "admin_key", "metrics_key", "redis_url", "allow_anonymous"}
    from_values = {"model", "device", "store", "routers", "pipelines", "max_pipelines"}
    from_values |= {"pipeline_parallel_size", "tensor_parallel_size"}
    from_values |= {"router_drain_seconds", "pipeline_drain_seconds"}
    fixed = {"host", "port", "state_dir", "ray_address"}
    expected = Settings.model_fields.keys() - secret - from_values - fixed
    assert {name.replace("-", "_") for name in allowed} == expected


def test_only_the_api_is_open_to_other_pods():
    manifests = render("two-stages")
    pods = [group["template"] for group in ray_groups(manifests).values()]
    pods.append(of_kind(manifests, "StatefulSet")[0]["spec"]["template"])
    release = {"app.kubernetes.io/part-of": "lorafleet", "app.kubernetes.io/instance": "lorafleet"}
    own = [{"podSelector": {"matchLabels": release}}]

    def open_ports(labels):
        rules = [
            rule
            for policy in of_kind(manifests, "NetworkPolicy")
            if policy["spec"]["podSelector"]["matchLabels"].items() <= labels.items()
            for rule in policy["spec"]["ingress"]
        ]
        assert {"from": own} in rules
        others = [rule for rule in rules if rule != {"from": own}]
        return [(port["port"], "from" in rule) for rule in others for port in rule["ports"]]

    found = [open_ports(pod["metadata"]["labels"]) for pod in pods]
    assert found == [[(8265, True)], [(8000, False)], [], []]  # head, routers, workers, Redis


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    (path,) = re.findall(
        r"^ENV LD_LIBRARY_PATH=(\S+)", (CHART.parent / "Dockerfile").read_text(), re.M
    )
    assert "/usr/local/nvidia/lib64" in path.split(":")


def test_chart_names_this_release_and_its_ray():
    project = tomllib.loads((CHART.parent / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
    (service,) = of_kind(render("one-gpu"), "RayService")
    minor = service["spec"]["rayClusterConfig"]["rayVersion"].rpartition(".")[0]
    assert f"ray[serve]=={minor}.*" in project["dependencies"]
