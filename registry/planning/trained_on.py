"""Compares the base that an adapter's config names with the one that is served."""

import re
from collections.abc import Sequence
from typing import Any

from lorafleet.registry.errors import Refusal, brief
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.plan import Notice, Plan

# How repositories say in their names that they are quantised, by our name for the form.
_MARKS = {
    "nf4": r"(unsloth[-_])?bnb[-_]?4bit|nf4",
    "int8": r"(unsloth[-_])?bnb[-_]?8bit|(gptq[-_])?int8|(quantized\.)?w8a(8|16)",
    "awq": r"awq([-_]int4)?",
    "gptq": r"gptq([-_]int4)?",
    "w4a16": r"(quantized\.)?w4a16",
    "mxfp4": r"mxfp4",
    "nvfp4": r"(nv)?fp4",
    "fp8": r"fp8([-_](dynamic|block|static))?",
}
_MARK = re.compile(f"[-_.]({'|'.join(f'(?P<{n}>{m})' for n, m in _MARKS.items())})(?![a-z0-9])")
_SIXTEEN_BITS = re.compile(r"[-_.](bf16|fp16)(?![a-z0-9])")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def named_base(config: dict[str, Any]) -> str:
    name = str(config.get("base_model_name_or_path") or "")
    return name.encode(errors="backslashreplace").decode()[-1024:]


def verdict_on(
    plan: Plan, deployment: Deployment, strict: bool, bases: Sequence[str] | None
) -> Refusal | None:
    """Returns why a registration is refused. With `bases`, even none, another base is too."""
    if bases is None or plan.refused or not is_other_base(plan.base_name, deployment, bases):
        return plan.verdict(strict or deployment.strict)
    return Refusal(
        "other_base",
        f"The config names the base {brief(plan.base_name)}, which is not the one served. Train on "
        "that one, or have the operator add yours to --require-base if it has the same weights.",
    )


def is_other_base(name: str, deployment: Deployment, bases: Sequence[str] = ()) -> bool:
    """Only a hub id is held against an adapter, since a trainer's folder can have any name."""
    known = model_name(name) in map(model_name, (*deployment.names, *bases))
    return not known and bool(_HUB_ID.fullmatch(name))


def base_warnings(config: dict[str, Any], deployment: Deployment) -> list[Notice]:
    name, warnings = named_base(config), []
    if name and model_name(name) not in map(model_name, deployment.names):
        message = (
            f"The config names the base {brief(name)}, which is not this model's name. The "
            "shapes fit; make sure that it is the same model."
        )
        warnings.append(Notice("base_model_name", message))
    if difference := _other_quantization(config, name, deployment):
        warnings.append(Notice("base_quantization", difference))
    return warnings


def model_name(name: str) -> str:
    """Returns a repository's or a folder's last part, without what it says of quantisation."""
    return _SIXTEEN_BITS.sub("", _MARK.sub("", _last_part(name)))


def _other_quantization(config: dict[str, Any], name: str, deployment: Deployment) -> str | None:
    served, marked = deployment.quantization, _MARK.search(_last_part(name))
    trained = next(form for form in _MARKS if marked[form]) if marked else None
    if config.get("unsloth_load_in_4bit") or config.get("unsloth_training_method") == "qlora":
        trained = trained or "nf4"
    own_checkpoint = _last_part(name) in map(_last_part, deployment.names)
    if own_checkpoint and deployment.spec.quantization:
        return None
    # Unsloth's own quantisation leaves chosen modules in 16 bits, so no flag gives its weights.
    chosen = _is_unsloths(name)
    chosen_here = bool(deployment.spec.quantization) and any(map(_is_unsloths, deployment.names))
    alike = not chosen and not (marked and chosen_here)
    if alike and trained == (served and served.removesuffix("_single")):
        return None
    here = f"this base is served in {served or deployment.dtype_name}"
    if trained:
        advice = f"To match its training, ask for {brief(name)} as the model."
        if trained == "int8":
            advice = "lorafleet serves no int8; the nearest weights are those in 16 bits."
        elif trained == "nf4" and not chosen:
            where = " on a 16-bit checkpoint" if deployment.spec.quantization else ""
            advice = f"To match its training, ask for --quantization nf4{where}."
        otherwise = ", quantised otherwise" if served == trained else ""
        return (
            f"The adapter was trained on {trained} weights, and {here}{otherwise}. "
            f"So it meets weights that it never saw. {advice}"
        )
    qlora = " If it was trained with load_in_4bit, those are the right weights."
    return (
        f"Nothing in the config says that the adapter was trained on quantised weights, and {here}."
        f"{qlora * str(served).startswith('nf4')} To match training in 16 bits, ask for a 16-bit "
        "checkpoint without --quantization."
    )


def _is_unsloths(name: str) -> bool:
    marked = _MARK.search(_last_part(name))
    return bool(marked and marked[0][1:].startswith("unsloth"))


def _last_part(name: str) -> str:
    """The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT."""
    parts = re.split(r"[/\\]", name.rstrip("/\\"))
    cached = parts[-2:-1] == ["snapshots"] and len(parts) > 2
    return (parts[-3].rpartition("--")[2] if cached else parts[-1]).lower()
