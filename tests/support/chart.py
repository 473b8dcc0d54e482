"""The Helm chart, and what it renders."""

import json
from pathlib import Path

import yaml

from support.programs import need, run

CHART = Path(__file__).parents[2] / "helm"
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}


def documents(text):
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def render(example, **values):
    need("helm")
    command = ["helm", "template", "lorafleet", CHART, "-n", "serving", "-f", EXAMPLES[example]]
    return documents(run(*command, "-f", "-", input=json.dumps(values)))


def of_kind(manifests, kind):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


def ray_groups(manifests):
    (service,) = of_kind(manifests, "RayService")
    cluster = service["spec"]["rayClusterConfig"]
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"], **workers}
