"""This module handles the two ends of the model: the embedding and the head.

They differ from other sites in that PEFT saves copies of their base weights, they may be tied to
each other, and an adapter may have resized them for added tokens.
"""

import torch

from lorafleet.registry import limits
from lorafleet.registry.adapter.selection import Selection
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import HEAD, PER_LAYER_TABLE
from lorafleet.registry.planning.placement import Placed, Stored

_BLOCK = 1 << 22  # elements compared at once


def same_but_for_a_cast(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether these are the same weights, allowing for one having been rounded to 16 bits."""
    if one.shape != other.shape:
        return False
    blocks = list(zip(one.flatten().split(_BLOCK), other.flatten().split(_BLOCK), strict=True))

    def rounds_to(dtype: torch.dtype, flip: bool) -> bool:
        pairs = (pair[::-1] if flip else pair for pair in blocks)
        return all(torch.equal(a.to(dtype).float(), b.float()) for a, b in pairs)

    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return any(rounds_to(dtype, flip) for dtype in dtypes for flip in (False, True))


def resolve_ends(
    modules: dict[str, Placed],
    selection: Selection,
    deployment: Deployment,
    vocab: int,
    generates: bool = True,
) -> None:
    """Changes `modules` so that the embedding and the head can each be reduced on their own.

    Afterwards each holds all that acts on it, through tying too, and no tensor of the role `copy`.
    An adapter that never `generates` has no head for tying to reach.
    """
    embedding, head = ends = [
        modules.setdefault(path, Placed(deployment.sites[path], path))
        for path in (deployment.spec.embedding, HEAD)
    ]
    if selection.ties_saved and "weight" in embedding.tensors:
        head.tensors.setdefault("weight", embedding.tensors["weight"])
    _resolve_copies(ends, deployment)
    if not generates:
        del modules[ends.pop().site.path]
    else:
        if selection.ties_lora and embedding.rank and not head.rank:
            _mirror_lora(embedding, head, selection)
        if deployment.spec.tied and embedding.token_ids:
            _follow_tokens(embedding, head, selection)
    if vocab != deployment.spec.vocab:
        _check_resized(ends, deployment, vocab)
    if table := modules.get(f"{deployment.spec.prefix}.{PER_LAYER_TABLE}"):
        _check_per_layer_table(table, deployment)
        ends.append(table)
    for end in ends:
        if end.tensors.keys() >= {"tokens", "magnitude"}:
            raise Refusal(
                "unsupported",
                f"PEFT cannot run DoRA and trainable tokens together on {end.site.name}. Train "
                "with one of the two.",
            )
        if not end.tensors:
            del modules[end.site.path]


def is_wide(module: Placed) -> bool:
    """Whether this module is too large for an ordinary slot, and needs a saved-module slot."""
    replaced = module.site.is_end and "weight" in module.tensors
    return replaced or len(module.token_ids) > limits.TOKEN_ROWS


def _resolve_copies(ends: list[Placed], deployment: Deployment) -> None:
    """Drops saved copies that equal the base's weight, and makes a changed one the new weight.

    A weight from modules_to_save takes precedence over a copy, as it does in PEFT.
    """
    copies = {end.site.path: end.tensors.pop("copy") for end in ends if "copy" in end.tensors}
    changed = {
        path: copy
        for path, copy in copies.items()
        if copy.shape[0] != deployment.spec.vocab
        or not same_but_for_a_cast(copy.read(), deployment.base.read(f"{path}.weight"))
    }
    if deployment.spec.tied and changed:
        first, *others = copies.values()
        if others and not same_but_for_a_cast(first.read(), others[0].read()):
            raise Refusal(
                "unsupported",
                f"{first.key} and {others[0].key} differ, but are one weight in this base model. "
                "List both modules in modules_to_save, and save again.",
            )
        changed = dict.fromkeys((deployment.spec.embedding, HEAD), first)
    for end in ends:
        if end.site.path in changed:
            end.tensors.setdefault("weight", changed[end.site.path])


def _check_per_layer_table(table: Placed, deployment: Deployment) -> None:
    """Drops an unchanged copy of Gemma 4's second table, and refuses what no slot has room for."""
    copy, name = table.tensors.pop("copy", None), table.site.weight_name
    changed = copy and not same_but_for_a_cast(copy.read(), deployment.base.read(name))
    if changed or len(table.token_ids) > limits.TOKEN_ROWS:
        raise Refusal(
            "unsupported",
            f"The adapter replaces more than {limits.TOKEN_ROWS} rows of {PER_LAYER_TABLE}, for "
            "which no slot has room. Train a LoRA on that module, or fewer of its tokens.",
        )


def _mirror_lora(embedding: Placed, head: Placed, selection: Selection) -> None:
    """Gives the head the embedding's LoRA, transposed, as ensure_weight_tying does."""
    a, b = embedding.tensors["a"], embedding.tensors["b"]
    if selection.config.use_dora:
        raise Refusal("invalid_adapter", "lm_head lacks its lora_magnitude_vector. Save it again.")
    head.tensors["a"] = Stored(b.key, b.shape[::-1], lambda: b.read().T)
    head.tensors["b"] = Stored(a.key, a.shape[::-1], lambda: a.read().T)
    head.scale = selection.scale(HEAD)


def _follow_tokens(embedding: Placed, head: Placed, selection: Selection) -> None:
    """Gives a tied head the token rows that were trained in the embedding."""
    if selection.tokens(head.saved_as, head.site) != embedding.token_ids:
        return
    if selection.saves(head.saved_as, head.site):
        raise Refusal(
            "unsupported",
            "On a tied base, PEFT cannot run trainable_token_indices together with lm_head in "
            "modules_to_save. Train with one of the two.",
        )
    head.tensors.setdefault("tokens", embedding.tensors["tokens"])
    head.token_ids = embedding.token_ids


def _check_resized(ends: list[Placed], deployment: Deployment, vocab: int) -> None:
    """Refuses a resized vocabulary unless both ends are saved whole, and both are served."""
    sizes = f"The adapter's vocabulary has {vocab} tokens and the base's {deployment.spec.vocab}"
    for end in ends:
        if "weight" not in end.tensors:
            raise Refusal(
                "shape_mismatch",
                f"{sizes}, but its resized {end.site.name} is not in the file. Save with "
                "save_embedding_layers=True.",
            )
        if end.site.path not in deployment.served:
            raise Refusal(
                "shape_mismatch",
                f"{sizes}, which needs both embed_tokens and lm_head in --lora-target-modules.",
            )
