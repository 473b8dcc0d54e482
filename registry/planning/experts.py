"""This module turns a LoRA on experts into one pair of stacked factors for each parameter.

An adapter may have been saved for the fused parameters, or expert by expert. Both become:

a  [experts, rank, inputs], or twice the rank where gate and up each have an A of their own
b  [experts, rank, outputs]
"""

import re

import torch

from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.checkpoint import side_by_side
from lorafleet.registry.models.checkpoint_names import BOTH
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.placement import Placed, Stored

_LAST_TRANSPOSED = (0, 19, 0)


def orient_fused(module: Placed, rank: int, peft_version: str) -> None:
    """Turns round the factors of early PEFT, which took a fused parameter's inputs for outputs."""
    site, a, b = module.site, module.tensors["a"], module.tensors["b"]
    if site.interleaved:  # its parameter has the inputs first, so every release took it rightly
        return
    transposed = (a.shape, b.shape) == (
        (site.experts * rank, site.outputs),
        (site.inputs, site.experts * rank),
    )
    if transposed and site.inputs == site.outputs:
        transposed = _saves_transposed(peft_version, site.path)
    if transposed:
        count = site.experts

        def read_a() -> torch.Tensor:
            return b.read().reshape(-1, rank, count).permute(2, 1, 0).flatten(0, 1)

        def read_b() -> torch.Tensor:
            return a.read().reshape(count, rank, -1).permute(2, 1, 0).flatten(1)

        module.tensors["a"] = Stored(b.key, b.shape[::-1], read_a)
        module.tensors["b"] = Stored(a.key, a.shape[::-1], read_b)


def _saves_transposed(peft_version: str, path: str) -> bool:
    """Tells the orientation from peft_version, for a square parameter whose shapes cannot tell."""
    if found := re.fullmatch(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(\.dev\d*)?", peft_version):
        version = tuple(map(int, found.groups()[:3]))
        # A development build of the next release may be from before the change, or after.
        if not (found[4] and version == (0, 19, 1)):
            return version <= _LAST_TRANSPOSED
    raise Refusal(
        "unsupported",
        f"{path} is square, and PEFT up to 0.19.0 saved its factors transposed, so the shapes do "
        "not tell which they are. Set peft_version in the config to the release that trained it.",
    )


def gather_pieces(modules: dict[str, Placed], deployment: Deployment) -> None:
    """Replaces the modules of single experts by one module for the parameter that they make up."""
    for path, piece in list(modules.items()):
        if piece.within:
            parameter, place = piece.within
            whole = modules.setdefault(parameter, Placed(deployment.sites[parameter], parameter))
            expert, half = place
            clashing = (0, 1, BOTH) if half == BOTH else (half, BOTH)
            if whole.tensors or any((expert, other) in whole.pieces for other in clashing):
                raise Refusal(
                    "invalid_adapter",
                    f"{parameter} is in the file twice, in two layouts. Save one adapter alone.",
                )
            whole.pieces[place] = modules.pop(path)


def stack(module: Placed) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the stacked factors in float32, with the scale in b. Absent experts are zero."""
    site, rank = module.site, module.rank
    if not module.pieces:
        a, b = (module.tensors[role].read().float() for role in ("a", "b"))
        b = b.reshape(site.outputs, rank, site.experts).permute(2, 1, 0)
        if site.interleaved and site.halves == 2:
            b = side_by_side(b, 2)
        return a.reshape(site.experts, rank, site.inputs), b * module.scale
    a = torch.zeros(site.experts, site.halves, rank, site.inputs)
    b = torch.zeros(site.experts, rank, site.halves, site.outputs // site.halves)
    for (expert, half), piece in module.pieces.items():
        own_a, own_b = piece.tensors["a"].read(), piece.tensors["b"].read().float().T * piece.scale
        if half == BOTH:
            own_b = side_by_side(own_b, 1) if site.interleaved else own_b
            a[expert, :, : piece.rank], b[expert, : piece.rank] = own_a, own_b.unflatten(1, (2, -1))
        else:
            a[expert, half, : piece.rank], b[expert, : piece.rank, half] = own_a, own_b
    return a.flatten(1, 2), b.flatten(2)
