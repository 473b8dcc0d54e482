"""This module checks that placed tensors fit the model, their config and the rank limit."""

from collections.abc import Iterator

from lorafleet.registry.adapter.selection import Selection
from lorafleet.registry.adapter.tensor_keys import Role
from lorafleet.registry.errors import Refusal, foremost
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import Site
from lorafleet.registry.planning.experts import orient_fused
from lorafleet.registry.planning.placement import Placed

_OTHER_BASE = "Check the base model."


def check_shapes(modules: dict[str, Placed], selection: Selection, deployment: Deployment) -> int:
    """Refuses tensors of the wrong shape, and returns the size of the adapter's vocabulary.

    That size is the base's, unless a saved embedding or head has another number of rows.
    """
    base = deployment.spec.vocab
    whole = [
        stored.shape[0]
        for module in modules.values()
        for role, stored in module.tensors.items()
        if module.site.is_end and role in ("weight", "copy") and len(stored.shape) == 2
    ]
    vocab = next((rows for rows in whole if rows != base), base)
    refusals = [r for module in modules.values() for r in _misfits(module, selection, vocab, base)]
    if vocab > base and deployment.spec.traits.per_layer_width:
        message = (
            f"The adapter's vocabulary has {vocab} tokens and the base's {base}, whose per-layer "
            "embeddings have no rows for more. Train some of its unused tokens instead."
        )
        refusals.insert(0, Refusal("shape_mismatch", message))
    elif vocab > base + deployment.extra_vocab:
        message = (
            f"The adapter's vocabulary has {vocab} tokens and the base's {base}. At most "
            f"{deployment.extra_vocab} may be added (--lora-extra-vocab-size)."
        )
        refusals.insert(0, Refusal("shape_mismatch", message))
    if refusals:
        raise foremost(refusals)
    return vocab


def check_ranks(modules: dict[str, Placed], deployment: Deployment) -> None:
    highest = max(modules.values(), key=lambda module: module.rank, default=None)
    if highest and highest.rank > deployment.max_rank:
        raise Refusal(
            "rank_too_high",
            f"{highest.site.path} has rank {highest.rank}, and this deployment serves up to "
            f"{deployment.max_rank}. Train at a lower rank, or ask for a higher --max-lora-rank.",
        )


def _misfits(module: Placed, selection: Selection, vocab: int, base: int) -> Iterator[Refusal]:
    """Yields a refusal for each tensor or token id of one module that does not fit."""
    site = module.site
    inputs = vocab if site.kind == "embedding" and site.is_end else site.inputs
    outputs = vocab if site.kind == "head" else site.outputs
    hidden = outputs if site.kind == "embedding" else inputs
    rank = selection.rank(module.saved_as) if "a" in module.tensors else 0
    if site.experts and rank:
        orient_fused(module, rank, selection.config.peft_version)
        rank *= site.experts
    kernel = (1,) * (len(site.patch) - 1)
    weight = (vocab, hidden) if site.is_end else site.weight_shape
    if site.kind == "score":
        weight = (labels := (*module.tensors["weight"].shape, 1)[0], hidden)
        if labels > site.outputs:
            message = f"The classifier has {labels} labels, and at most {site.outputs} are served."
            yield Refusal("too_large", message)
    expected: dict[Role, tuple[int, ...]] = {
        "a": (rank, *(site.patch or (inputs,))),
        "b": (outputs, rank, *kernel),
        "b_bias": (outputs,),
        "magnitude": (1, outputs, *kernel) if site.patch else (outputs,),
        "bias": (outputs,),
        "weight": weight,
        "copy": weight,
        "tokens": (len(module.token_ids), hidden),
    }
    resized = "If tokens were added, save with save_embedding_layers=True."
    for role, stored in module.tensors.items():
        if stored.shape != expected[role]:
            hint = _cause(role, stored.shape, expected[role], site)
            hint += f" {resized}" if site.is_end and vocab == base and hint == _OTHER_BASE else ""
            yield Refusal(
                "shape_mismatch",
                f"{stored.key} has shape {list(stored.shape)}, where this model and the config "
                f"call for {list(expected[role])}. {hint}",
            )
    if module.token_ids and max(module.token_ids) >= vocab:
        yield Refusal(
            "shape_mismatch",
            f"trainable_token_indices holds {max(module.token_ids)}, but the vocabulary has "
            f"{vocab} tokens. {resized}",
        )
    if len(set(module.token_ids)) < len(module.token_ids):
        yield Refusal(
            "unsupported",
            "trainable_token_indices lists a token twice, so it is undefined which row counts. "
            "Train with each token listed once.",
        )


def _cause(role: Role, found: tuple[int, ...], expected: tuple[int, ...], site: Site) -> str:
    """Tells from the axes that differ whether the config, the layout or the base is at fault."""
    if found == expected[::-1]:
        return "It is transposed. Convert the adapter to PEFT's layout."
    if len(found) == len(expected):
        axes = [axis for axis, size in enumerate(found) if size != expected[axis]]
        if (role, axes) in (("a", [0]), ("b", [1])) and not site.experts:
            return (
                f"Its rank is {found[axes[0]]}, which r and rank_pattern do not give it. Send the "
                "config that was saved with these weights."
            )
        if (role, axes) == ("tokens", [0]):
            return "trainable_token_indices lists another number of tokens."
    return "Check the base model and the rank." if site.experts else _OTHER_BASE
