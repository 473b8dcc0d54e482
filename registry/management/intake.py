"""Fetches and plans an adapter in a sandbox, under the stated limits."""

import dataclasses
import math

from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.plan import Plan, Refused
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.uploads.sandbox import Sandbox
from lorafleet.registry.uploads.scratch import Scratch
from lorafleet.registry.uploads.sources import Source, UploadedFiles, fetch


def refused_plan(refusal: Refusal) -> Plan:
    return Plan(refused=Refused(refusal.code, refusal.message))


def warm_up(sandbox: Sandbox) -> None:
    """Starts a sandbox, and has it import this module, and so what fetching and planning need."""
    sandbox.call(
        type(None), _imported, what="Starting", seconds=limits.READ_SECONDS, memory=limits.GIB
    )


def _imported() -> None:
    """Does nothing. To unpickle it, the sandbox must import this module."""


def take_in(
    sandbox: Sandbox,
    source: Source | UploadedFiles,
    scratch: Scratch,
    deployment: Deployment,
    pack: bool,
) -> Plan:
    """Fetches an adapter and plans it. A refusal comes back as a refused plan.

    It leaves the files in the scratch folder `upload`, and with `pack` the packed form in `packed`.
    """
    seconds = limits.FETCH_SECONDS
    if isinstance(source, UploadedFiles):
        size = sum(part.stat().st_size for part in scratch.folder("parts").iterdir())
        seconds = limits.READ_SECONDS + limits.READ_SECONDS_PER_GIB * size / limits.GIB
    try:
        sandbox.call(
            type(None),
            fetch,
            source,
            scratch,
            what="Fetching and unpacking the adapter",
            seconds=seconds,
            memory=limits.FETCH_MEMORY,
        )
        return plan_upload(sandbox, scratch, deployment, pack)
    except Refusal as refusal:
        return refused_plan(refusal)


def plan_upload(sandbox: Sandbox, scratch: Scratch, deployment: Deployment, pack: bool) -> Plan:
    """Plans the files in the scratch folder `upload`, under limits that grow with their size.

    It raises a Refusal only for a limit of time, memory or disk, which may not recur. A fault of
    the adapter itself is in the plan.
    """
    upload = scratch.folder("upload")
    size = sum(file.stat().st_size for file in upload.iterdir())
    base = [math.prod(shape) for shape in deployment.base.shapes.values()]
    return sandbox.call(
        Plan,
        make_plan,
        upload,
        deployment,
        scratch.folder("packed") if pack else None,
        dataclasses.replace(scratch, limit=None).reserve,  # no quota counts packed forms
        what="Reading the adapter",
        seconds=limits.READ_SECONDS
        + limits.READ_SECONDS_PER_GIB * (size + 2 * sum(base)) / limits.GIB,
        memory=reading_memory(size, deployment),
    )


def reading_memory(size: int, deployment: Deployment) -> int:
    """Returns the most that reading so many bytes may take, with four base weights in float32."""
    return 2 * limits.GIB + 2 * size + 16 * max(map(math.prod, deployment.base.shapes.values()))
