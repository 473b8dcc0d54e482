"""This module makes the plan of an adapter's files.

`lorafleet check`, registration and replanning all call it, so that their verdicts cannot differ.
"""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from lorafleet.registry import limits
from lorafleet.registry.adapter.config import CONFIG, canonical, parse_config, refuse_other_formats
from lorafleet.registry.adapter.file_names import NOTE
from lorafleet.registry.adapter.left_out import files_not_applied, read_note
from lorafleet.registry.adapter.selection import Selection
from lorafleet.registry.adapter.tasks import read_tasks
from lorafleet.registry.adapter.tensors import WEIGHTS, open_tensors
from lorafleet.registry.adapter.tokenizer_files import (
    TEXT,
    TextSettings,
    check_tokens_fit,
    read_text_files,
)
from lorafleet.registry.documents import read_object
from lorafleet.registry.errors import Refusal, foremost, some
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import SCORE, Site
from lorafleet.registry.planning import packed
from lorafleet.registry.planning.activated import check_trigger
from lorafleet.registry.planning.embedding_and_head import is_wide, resolve_ends
from lorafleet.registry.planning.experts import gather_pieces
from lorafleet.registry.planning.no_effect import IDLE_MIX, ZERO_ALPHA, scale_of, why_no_effect
from lorafleet.registry.planning.placement import Placed, Placement
from lorafleet.registry.planning.plan import PLAN, Module, Notice, Plan, Refused, kinds
from lorafleet.registry.planning.pooled import lost_head, plan_pooling
from lorafleet.registry.planning.reduction import form_names, reduce_module
from lorafleet.registry.planning.shapes import check_ranks, check_shapes
from lorafleet.registry.planning.slices import divide_modules
from lorafleet.registry.planning.trained_on import base_warnings, named_base

Sink = Callable[[Site, dict[packed.Part, torch.Tensor]], None]

_WHY_IDLE = {
    "audio_tower": "are on the audio tower, and lorafleet takes no audio",
    "shared_kv": "are never computed, since their layers read an earlier layer's keys and values",
}


def make_plan(
    upload: Path,
    deployment: Deployment,
    output: Path | None = None,
    reserve: Callable[[int], None] = lambda size: None,
) -> Plan:
    """Plans the files in `upload`. With `output`, it writes the packed form and the plan there.

    A refusal is returned inside the plan. `reserve` is asked for disk space before it is used.
    """
    plan = Plan(upload_bytes=sum(file.stat().st_size for file in _own_files(upload)))
    try:
        if output is None:
            _fill(plan, upload, deployment, lambda site, parts: None)
        else:
            _pack(plan, upload, deployment, output, reserve)
    except Refusal as refusal:
        if refusal.code == "no_space":  # it says nothing of the adapter, so no plan may keep it
            raise
        plan.refused = Refused(refusal.code, refusal.message)
    if output is not None:
        if plan.refused:
            (output / packed.WEIGHTS).unlink()
        (output / PLAN).write_bytes(msgspec.json.encode(plan))
    return plan


def _pack(
    plan: Plan, upload: Path, deployment: Deployment, output: Path, reserve: Callable[[int], None]
) -> None:
    with packed.PackedWriter(output, reserve) as writer:
        text = _fill(plan, upload, deployment, writer.add)
    assert plan.digest is not None
    manifest = packed.Manifest(plan.digest, deployment.fingerprint, plan.vocab, writer.sites)
    (output / packed.MANIFEST).write_bytes(msgspec.json.encode(manifest))
    (output / TEXT).write_bytes(msgspec.json.encode(text))


def _fill(plan: Plan, upload: Path, deployment: Deployment, sink: Sink) -> TextSettings:
    """Takes the adapter through each step of planning, and gives `sink` every applied site."""
    document = read_object(upload / CONFIG, limits.CONFIG_BYTES)
    refuse_other_formats(document)
    plan.digest = upload_digest(upload, document)

    # Each file is judged before any verdict, since a later file's fault may take precedence.
    refusals: list[Refusal] = []

    def attempt(step: Callable[..., Any], *arguments: object) -> Any:
        try:
            return step(*arguments)
        except Refusal as refusal:
            refusals.append(refusal)

    config = attempt(parse_config, document)
    tensors = attempt(open_tensors, upload)
    if config is not None and tensors is not None:
        plan.tasks = read_tasks(upload, config, tensors.shapes, deployment.spec)
        selection = attempt(Selection, config, deployment.spec)
        placement = selection and attempt(Placement, tensors, selection, deployment, plan.tasks)
    generates = "generate" in plan.tasks
    text: TextSettings = attempt(read_text_files, upload, deployment, generates)
    if refusals:
        raise foremost(refusals)

    modules, plan.renamed, plan.idle = placement.modules, placement.renamed, {**placement.idle}
    plan.vocab = check_shapes(modules, selection, deployment)
    gather_pieces(modules, deployment)
    divide_modules(modules, deployment)
    resolve_ends(modules, selection, deployment, plan.vocab, generates)
    plan.trigger = check_trigger(modules, config, plan.tasks, plan.vocab)
    plan_pooling(upload, plan.tasks, modules, text, deployment)
    plan.labels, plan.mix = text.pooling.labels, read_note(upload).mix
    plan.wide = any(is_wide(m) for path, m in modules.items() if path in deployment.served)
    if plan.wide and not deployment.saved_module_slots:
        raise Refusal(
            "unsupported",
            "The adapter replaces the embedding or the head, and this deployment has no room for "
            "that. Ask for --saved-module-slots 1, or train a LoRA on those modules.",
        )
    check_tokens_fit(text, plan.vocab)
    check_ranks(modules, deployment)

    for site in [*deployment.sites.values(), deployment.score]:
        if module := modules.get(path := site.path):
            reduced = reduce_module(module, deployment, plan.vocab)
            applied = deployment.applies(path) is not None
            size = sum(packed.part_bytes(p, t.shape, t.dtype) for p, t in reduced.parts.items())
            forms = form_names(module)
            plan.modules.append(
                Module(
                    path, site.layer, module.rank, forms, reduced.effect, applied, size * applied
                )
            )
            if applied:
                sink(site, reduced.parts)
    plan.warnings = _warnings(modules, placement, selection, deployment, generates)
    plan.warnings += lost_head(document, plan.tasks)
    plan.warnings += base_warnings(document, deployment)
    plan.base_name = named_base(document)
    if text.unapplied:
        message = f"These settings are not applied: {some(text.unapplied, 32)}."
        plan.warnings.append(Notice("settings_not_applied", message))
    if left_out := files_not_applied(upload, deployment):
        plan.warnings.append(Notice("files_not_applied", left_out))
    if not plan.has_effect:
        plan.why_no_effect = IDLE_MIX if plan.mix else why_no_effect(modules, config, deployment)
    elif not config.lora_alpha and any(m.rank and not scale_of(m) for m in modules.values()):
        plan.warnings.append(Notice("zero_alpha", ZERO_ALPHA))
    _refuse_if_nowhere(plan, deployment)
    return text


def upload_digest(upload: Path, config: dict[str, Any]) -> str:
    """Returns the digest that identifies a version: a hash of its files' names and contents.

    The config counts in its canonical form, so that saving the same adapter again gives the same
    digest.
    """
    hashes = {CONFIG: hashlib.sha256(canonical(config)).hexdigest()}
    for path in _own_files(upload):
        if path.name != CONFIG:
            with path.open("rb") as file:
                hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    if WEIGHTS[0] in hashes:
        hashes.pop(WEIGHTS[1], None)  # it is not read
    listing = "".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items()))
    return f"sha256:{hashlib.sha256(listing.encode()).hexdigest()}"


def _own_files(upload: Path) -> list[Path]:
    return [path for path in upload.iterdir() if path.name != NOTE]


def _refuse_if_nowhere(plan: Plan, deployment: Deployment) -> None:
    """Refuses an adapter if nothing applies, or if all that has an effect is left out."""
    applied = plan.applied
    acting = [module for module in applied if module.effect and module.path != SCORE]
    if applied and (acting or not plan.lost):  # a head is of no use without what it was trained on
        return
    if plan.idle and not plan.modules:
        raise Refusal("applies_nowhere", f"The adapter would apply nowhere. {_idle(plan.idle)}")
    if not plan.modules:
        raise Refusal(
            "applies_nowhere",
            "The adapter would apply nowhere. It holds no tensors that act on the model, as when "
            "its state dict is filtered twice or not gathered. Save it with save_pretrained alone.",
        )
    own = kinds(plan.lost or [module.path for module in plan.modules])
    raise Refusal(
        "applies_nowhere",
        f"The adapter would apply nowhere. It changes {own}; this deployment serves "
        f"{kinds([*deployment.served])}. Train on those modules, or ask for other "
        "--lora-target-modules.",
    )


def _warnings(
    modules: dict[str, Placed],
    placement: Placement,
    selection: Selection,
    deployment: Deployment,
    generates: bool,
) -> list[Notice]:
    warnings = []
    absent = (site for path, site in deployment.sites.items() if path not in modules)
    missing = [s.path for s in absent if (generates or s.kind != "head") and selection.expects(s)]
    if missing:
        message = f"The config names {kinds(missing)}, for which the file has no tensors."
        warnings.append(Notice("missing_tensors", f"{message} They act as in the base model."))
    if placement.idle:
        message = f"{_idle(placement.idle)} Answers to text and images are as trained."
        warnings.append(Notice("modules_not_used", message))
    if placement.training_only:
        message = f"{len(placement.training_only)} tensors serve only training, and are not used."
        warnings.append(Notice("training_tensors", message))
    return warnings


def _idle(reasons: Mapping[str, str]) -> str:
    """Returns a sentence for each reason for which some of an adapter's modules are not used."""
    return " ".join(
        f"{len(paths)} of its modules {why}: {kinds(paths)}."
        for reason, why in _WHY_IDLE.items()
        if (paths := [path for path in reasons if reasons[path] == reason])
    )
