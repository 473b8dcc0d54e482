"""Plans of adapters, by the same steps as a registration but in this process."""

import tempfile
from pathlib import Path

from lorafleet.registry.errors import Refusal
from lorafleet.registry.management.intake import refused_plan
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.uploads.scratch import scratch
from lorafleet.registry.uploads.sources import fetch, resolve


def plan_of(source, deployment, roots=None):
    with tempfile.TemporaryDirectory() as root, scratch(Path(root), floor=0) as space:
        try:
            fetch(resolve(str(source), roots), space)
        except Refusal as refusal:
            return refused_plan(refusal)
        return make_plan(space.folder("upload"), deployment, space.folder("packed"))


def assert_refused(plan, code, *words):
    assert plan.refused and plan.refused.code == code, plan.refused
    for word in words:
        assert word in plan.refused.message
