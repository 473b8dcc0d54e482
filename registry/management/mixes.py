"""Makes a mix of a tenant's stored versions, and plans it as an upload of theirs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lorafleet.registry import limits
from lorafleet.registry.adapter.file_names import NOTE
from lorafleet.registry.adapter.left_out import read_note
from lorafleet.registry.adapter.tasks import GENERATES
from lorafleet.registry.errors import Refusal, some
from lorafleet.registry.management.intake import plan_upload, reading_memory
from lorafleet.registry.management.service import Registry
from lorafleet.registry.management.versions import copy_out
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.mixing import Part, write_mix
from lorafleet.registry.planning.plan import Plan
from lorafleet.registry.storage.record import Version
from lorafleet.registry.uploads.sandbox import Sandbox
from lorafleet.registry.uploads.scratch import Scratch

_NAMES_OF_A_PART = 8  # of files that were left out, which is as many as a warning shows


@dataclass(frozen=True)
class Term:
    """A stored version with its weight. The caller holds a lease on its files."""

    reference: str  # NAME@VERSION
    version: Version
    weight: float


async def plan_mix(
    registry: Registry, tenant: str, terms: Sequence[Term], space: Scratch, pack: bool
) -> Plan:
    """Leaves in `space` what `Registry.inspect` would for an upload, or raises a Refusal."""
    planned = [await registry.plan_of(tenant, term.version) for term in terms]
    for term, (plan, _) in zip(terms, planned, strict=True):
        _require_plain(term.reference, plan)
    parts, copies = [], dataclasses.replace(space, limit=None)  # the quota has counted those
    for i, (term, (plan, text)) in enumerate(zip(terms, planned, strict=True)):
        warned = any(warning.code == "files_not_applied" for warning in plan.warnings)
        folder = await copy_out(registry, tenant, term.version, copies, f"part-{i}", warned)
        parts.append(Part(term.reference, term.weight, folder, text == planned[0][1]))
    size = sum(term.version.upload_bytes for term in terms)
    async with registry.turn(tenant):
        return await registry.sandboxes.run(_mix, parts, size, space, registry.deployment, pack)


def _require_plain(reference: str, plan: Plan) -> None:
    if plan.refused:
        raise Refusal(plan.refused.code, f"{reference}: {plan.refused.message}")
    others = sorted({form for module in plan.modules for form in module.forms} - {"lora"})
    if plan.tasks != GENERATES:
        cause = f"is trained to {plan.tasks[0]}"
    elif plan.trigger:
        cause = "is an activated LoRA"
    elif others:
        cause = f"has the forms {some(others)}"
    else:
        return
    raise Refusal("unsupported", f"{reference} {cause}. Only plain LoRA versions can be mixed.")


def _mix(
    sandbox: Sandbox,
    parts: list[Part],
    size: int,
    space: Scratch,
    deployment: Deployment,
    pack: bool,
) -> Plan:
    sandbox.call(
        type(None),
        write_mix,
        *(parts, deployment, space.folder("upload"), space.reserve),
        what="Mixing the versions",
        seconds=limits.READ_SECONDS + limits.READ_SECONDS_PER_GIB * size / limits.GIB,
        memory=reading_memory(3 * size, deployment),  # the factors are held in float32
    )
    _inherit_notes(parts, space.folder("upload"))
    return plan_upload(sandbox, space, deployment, pack)


def _inherit_notes(parts: list[Part], upload: Path) -> None:
    """What was left out of a part is missing from the mix too, which must warn of it as well."""
    note = read_note(upload)
    for part in parts:
        own = read_note(part.folder)
        note.names += [f"{name} of {part.reference}" for name in own.names[:_NAMES_OF_A_PART]]
        note.count += own.count
        note.model_config = note.model_config or own.model_config
        note.vocabularies = own.vocabularies | note.vocabularies
    (upload / NOTE).write_bytes(msgspec.json.encode(note))
