"""This module writes a mix: one PEFT folder whose LoRA is the weighted sum of several others.

The factors are joined along the rank, as PEFT's `cat` does, so the sum is exact. The result is
planned and stored as any upload is, and needs nothing of its parts afterwards.
"""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file

from lorafleet.registry import limits
from lorafleet.registry.adapter.config import CONFIG, parse_config
from lorafleet.registry.adapter.file_names import NOTE, WEIGHTS
from lorafleet.registry.adapter.left_out import LeftOut
from lorafleet.registry.adapter.selection import Selection
from lorafleet.registry.adapter.tensors import open_tensors
from lorafleet.registry.adapter.tokenizer_files import TEXT_FILES
from lorafleet.registry.documents import read_object
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.embedding_and_head import resolve_ends
from lorafleet.registry.planning.placement import Placed, Placement
from lorafleet.registry.planning.shapes import check_shapes
from lorafleet.registry.planning.slices import divide_modules
from lorafleet.registry.planning.trained_on import base_warnings, is_other_base, named_base

_UPRIGHT = "0.20.0"  # a PEFT release whose factors for fused experts lie as these do


@dataclass(frozen=True)
class Part:
    """One plain LoRA version in a mix, with its files at hand."""

    reference: str  # NAME@VERSION
    weight: float
    folder: Path
    same_text: bool  # whether its text settings are the first part's


def write_mix(
    parts: Sequence[Part], deployment: Deployment, output: Path, reserve: Callable[[int], None]
) -> None:
    """Fills `output` with the mix's files. `reserve` is asked for disk space before it is used."""
    documents = [read_object(part.folder / CONFIG, limits.CONFIG_BYTES) for part in parts]
    terms: dict[str, list[Placed]] = defaultdict(list)
    parameters: set[str] = set()  # the paths that PEFT adapts as parameters, and not as modules
    placed = [_place(*pair, deployment, parameters) for pair in zip(parts, documents, strict=True)]
    if any(module.site.sliced for modules in placed for module in modules.values()):
        for modules in placed:
            divide_modules(modules, deployment)
    for modules in placed:
        for path, module in modules.items():
            terms[path].append(module)
    ranks = {path: sum(term.rank for term in own) for path, own in terms.items()}
    _check(terms, ranks, deployment)

    tensors: dict[str, torch.Tensor] = {}
    for own in terms.values():
        tensors |= dict(zip(_keys(own[0], terms), _joined(own), strict=True))
    reserve(sum(tensor.nbytes for tensor in tensors.values()))
    save_file(tensors, output / WEIGHTS[0])
    # If any part was trained on another base, then so was the mix.
    named = max(documents, key=lambda document: _foreignness(document, deployment))
    config = _config(ranks, parameters) | {"base_model_name_or_path": named_base(named)}
    (output / CONFIG).write_text(json.dumps(config, indent=2))
    for file in filter(Path.exists, (parts[0].folder / name for name in TEXT_FILES)):
        reserve(file.stat().st_size)
        shutil.copy(file, output)
    note = LeftOut(mix={part.reference: part.weight for part in parts})
    note.other_text = [part.reference for part in parts if not part.same_text]
    (output / NOTE).write_bytes(msgspec.json.encode(note))


def _foreignness(document: dict[str, Any], deployment: Deployment) -> tuple[bool, int]:
    """Ranks a base that can be refused above those that are only warned of."""
    return is_other_base(named_base(document), deployment), len(base_warnings(document, deployment))


def _place(
    part: Part, document: dict[str, Any], deployment: Deployment, parameters: set[str]
) -> dict[str, Placed]:
    """Returns a part's modules with its weight in their scales, and adds to `parameters`."""
    selection = Selection(parse_config(document), deployment.spec)
    modules = Placement(open_tensors(part.folder), selection, deployment).modules
    resolve_ends(modules, selection, deployment, check_shapes(modules, selection, deployment))
    for path, module in modules.items():
        module.scale *= part.weight
        if module.site.experts:
            parameters.add(path)
        elif selection.adapts_parameter(f"{module.saved_as}.weight"):
            parameters.add(f"{path}.weight")
    return modules


def _check(terms: dict[str, list[Placed]], ranks: dict[str, int], deployment: Deployment) -> None:
    if both := {own[0].within[0] for own in terms.values() if own[0].within} & terms.keys():
        raise Refusal(
            "unsupported",
            f"One version has {min(both)} fused, and another expert by expert. Mix versions that "
            "were saved in one layout.",
        )
    if ranks[highest := max(ranks, key=ranks.__getitem__)] > deployment.max_rank:
        added = " + ".join(str(term.rank) for term in terms[highest])
        raise Refusal(
            "rank_too_high",
            f"On {highest} the mix has rank {added} = {ranks[highest]}, and this deployment serves "
            f"up to {deployment.max_rank}. Mix fewer, or ask for a higher --max-lora-rank.",
        )


def _joined(terms: list[Placed]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns A and B in float32, with the scales in B.

    In fused factors, A has each expert's rows together, and B has the experts' columns interleaved.
    """
    experts = terms[0].site.experts or 1
    a = [term.tensors["a"].read().float().unflatten(0, (experts, -1)) for term in terms]
    b = [term.tensors["b"].read().float() * term.scale for term in terms]
    return torch.cat(a, 1).flatten(0, 1).contiguous(), torch.cat(b, 1).contiguous()


def _keys(module: Placed, paths: Container[str]) -> list[str]:
    """Returns the keys of A and B. Of two fused parameters, PEFT wraps the first one deeper."""
    path, site = module.site.path, module.site
    if site.experts:
        experts = path.rpartition(".")[0]
        deeper = site.name != "down_proj" and f"{experts}.down_proj" in paths
        path = f"{experts}.base_layer" if deeper else experts
    ending = "lora_embedding_{}" if site.kind == "embedding" else "lora_{}.weight"
    return [f"base_model.model.{path}.{ending.format(factor)}" for factor in "AB"]


def _config(ranks: dict[str, int], parameters: set[str]) -> dict[str, Any]:
    """Returns a config that names exactly these modules, each with a scale of 1."""
    usual = Counter(ranks.values()).most_common(1)[0][0]
    others: dict[int, list[str]] = defaultdict(list)
    for path, rank in ranks.items():
        if rank != usual:
            others[rank].append(f"{path}.weight" if f"{path}.weight" in parameters else path)
    modules = [path for path in ranks if not {path, f"{path}.weight"} & parameters]
    pattern = {_pattern(others[rank]): rank for rank in sorted(others)}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "peft_version": _UPRIGHT,
        "r": usual,
        "lora_alpha": usual,
        "target_modules": _pattern(modules) if modules else [],
        "target_parameters": sorted(parameters) or None,
        "rank_pattern": pattern,
        "alpha_pattern": pattern,
    }


def _pattern(paths: Iterable[str]) -> str:
    """Returns a short regex for exactly these paths, since experts make tens of thousands."""
    rows = {tuple(path.split(".")) for path in paths}
    for place in reversed(range(max(map(len, rows)))):
        numbers: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in [row for row in rows if len(row) > place and row[place].isdigit()]:
            rows.remove(row)
            numbers[row[:place] + row[place + 1 :]].append(int(row[place]))
        for rest, own in numbers.items():
            rows.add((*rest[:place], f"(?:{'|'.join(map(str, sorted(own)))})", *rest[place:]))
    return "|".join(sorted(r"\.".join(row) for row in rows))
