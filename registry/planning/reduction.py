"""This module reduces every form of adapter to the few tensors that a stage computes with.

At a projection or the head, with W and b the base's own unless `weight` or `rows` replace some:

    y = gain * (W x + b + x aᵀ b) + shift

The embedding is the same with x a one-hot row. A norm has `weight`, and in a vision tower `shift`.
Experts have only `a` and `b`.
"""

import math
from dataclasses import dataclass, field

import torch

from lorafleet.registry.adapter.tensor_keys import Role
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.embedding_and_head import same_but_for_a_cast
from lorafleet.registry.planning.experts import stack
from lorafleet.registry.planning.packed import Part
from lorafleet.registry.planning.placement import Placed

_BLOCK = 1 << 22  # elements of a merged weight that exist at once
_NAMES: dict[Role, str] = {
    "a": "lora",
    "magnitude": "dora",
    "b_bias": "lora_bias",
    "bias": "bias",
    "tokens": "tokens",
    "weight": "saved",
}


def form_names(module: Placed) -> list[str]:
    """Returns the forms that a module uses, such as `lora` and `dora`, as the report names them."""
    return [
        name
        for role, name in _NAMES.items()
        if role in module.tensors or (module.pieces and role == "a")
    ]


@dataclass
class Reduced:
    """These are one site's tensors, in the dtype and layout that a slot holds them in."""

    parts: dict[Part, torch.Tensor] = field(default_factory=dict)
    effect: bool = False  # whether it computes anything other than the base does


def reduce_module(module: Placed, deployment: Deployment, vocab: int) -> Reduced:
    return _Reducer(module, deployment, vocab).reduced


class _Reducer:
    def __init__(self, module: Placed, deployment: Deployment, vocab: int) -> None:
        self.module, self.deployment, self.vocab = module, deployment, vocab
        self.reduced = Reduced()
        held = module.tensors
        if "weight" in held:
            self._replace_weight()
        if "tokens" in held:
            self._replace_rows()
        if module.site.experts:
            self._add_expert_lora()
        elif "a" in held:
            self._add_lora()
        if held.keys() & {"bias", "b_bias"} or ("magnitude" in held and module.site.bias):
            self._add_shift()

    def _replace_weight(self) -> None:
        stored = self.module.tensors["weight"].read()
        self._keep("weight", "weight", stored)
        is_new = self.module.site.kind == "score"  # the base has none
        self.reduced.effect = is_new or not same_but_for_a_cast(stored, self._base("weight"))

    def _replace_rows(self) -> None:
        """Keeps trained token rows with an index of them, or writes them into a saved weight."""
        site = self.module.site
        parts, ids = self.reduced.parts, torch.tensor(self.module.token_ids)
        rows = self._keep("rows", "tokens", self.module.tensors["tokens"].read())
        if not self.reduced.effect:
            stored = self.module.tensors["tokens"].read()
            self.reduced.effect = not same_but_for_a_cast(stored, self._base("weight")[ids])
        if "weight" in parts:
            parts["weight"] = parts["weight"].index_copy(0, ids, parts.pop("rows"))
        elif site.kind == "head":
            parts["index"] = ids.int()
        else:  # the embedding looks a token's row up
            vocab = self.vocab if site.is_end else site.inputs
            parts["index"] = torch.full((vocab,), -1, dtype=torch.int32)
            parts["index"][ids] = torch.arange(len(rows), dtype=torch.int32)

    def _add_lora(self) -> None:
        a, b = self._float("a").flatten(1), self._float("b").flatten(1) * self.module.scale
        embeds = self.module.site.kind == "embedding"
        kept_a = self._keep("a", "a", a.T if embeds else a)  # gathered by token, so token-major
        kept_b = self._keep("b", "b", b.T)
        self.reduced.effect |= _has_live_rank(kept_a.T if embeds else kept_a, kept_b)
        if "magnitude" in self.module.tensors:
            magnitude, norm = self._float("magnitude").flatten(), self._merged_norm(a, b)
            self._keep("gain", "magnitude", magnitude / norm, torch.float32)
            self.reduced.effect |= not _is_rounded(norm, magnitude)

    def _add_expert_lora(self) -> None:
        a, b = stack(self.module)
        a, b = self._keep("a", "a", a), self._keep("b", "b", b)
        halves = a.shape[1] // b.shape[1]
        reads = a.any(2).unflatten(1, (halves, -1))
        writes = b.unflatten(2, (halves, -1)).any(3).transpose(1, 2)
        self.reduced.effect = bool((reads & writes).any())

    def _merged_norm(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Returns DoRA's row norms of W + BA, in blocks, so that the sum never exists whole."""
        weight = self.reduced.parts.get("weight")
        weight = self._base("weight") if weight is None else weight
        weight = weight.T if self.module.site.kind == "embedding" else weight.flatten(1)
        rows = max(1, _BLOCK // a.shape[1])
        blocks = zip(weight.split(rows), b.split(rows), strict=True)
        dtype = self.deployment.dtype
        return torch.cat([torch.addmm(w.to(dtype).float(), bs, a).norm(dim=1) for w, bs in blocks])

    def _add_shift(self) -> None:
        """Folds every change of bias into `shift`.

        The base's product already includes its bias, so the shift takes gain * bias out again.
        """
        held, shift = self.module.tensors, torch.zeros(())
        if "b_bias" in held:
            shift = self._float("b_bias") * self.module.scale
            self.reduced.effect |= bool(shift.any())
        if "bias" in held or "magnitude" in held:
            base = self._base("bias")
            bias = self._float("bias") if "bias" in held else base.to(self.deployment.dtype).float()
            self.reduced.effect |= "bias" in held and not same_but_for_a_cast(bias, base)
            gain = self.reduced.parts.get("gain", 1.0)
            shift = shift + bias - gain * base.to(self.deployment.dtype).float()
        role: Role = next(r for r in _SHIFTS if r in held)
        self._keep("shift", role, shift, torch.float32)

    def _base(self, name: str) -> torch.Tensor:
        return self.deployment.base.read(f"{self.module.site.path}.{name}")

    def _float(self, role: Role) -> torch.Tensor:
        return self.module.tensors[role].read().float()

    def _keep(
        self, part: Part, role: Role, values: torch.Tensor, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Casts and keeps a tensor, and refuses it if it is not finite in the served dtype."""
        served = values.to(self.deployment.dtype).contiguous()
        if not _is_finite(served):
            candidates = [m.tensors[role] for m in self.module.pieces.values() or [self.module]]
            stored = next((c for c in candidates if not _is_finite(c.read())), candidates[0])
            cause = "holds NaN or infinity: training diverged. Send an earlier checkpoint."
            if _is_finite(stored.read()):
                cause = (
                    f"overflows {self.deployment.dtype_name} once it is scaled and cast. Check "
                    "lora_alpha and the size of its values."
                )
            raise Refusal("non_finite", f"{stored.key} {cause}")
        self.reduced.parts[part] = kept = values.to(dtype).contiguous() if dtype else served
        return kept


_SHIFTS: tuple[Role, ...] = ("bias", "b_bias", "magnitude")


def _has_live_rank(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether some row is not all zeros in both factors. Their first column nearly always tells."""
    return any((a[:, :end].any(1) & b[:, :end].any(1)).any() for end in (1, None))


def _is_finite(values: torch.Tensor) -> bool:
    return all(map(math.isfinite, values.aminmax()))  # NaN spreads to both


def _is_rounded(norm: torch.Tensor, magnitude: torch.Tensor) -> bool:
    """Whether a DoRA magnitude is still its initial value: the norm, in the trainer's dtype."""
    return torch.allclose(magnitude, norm, rtol=1e-5, atol=0) or any(
        torch.equal(magnitude.to(dtype).float(), magnitude)
        and torch.allclose(magnitude, norm, rtol=torch.finfo(dtype).eps, atol=0)
        for dtype in (torch.bfloat16, torch.float16)
    )
