"""Cuts a stage's share of an adapter, once it has been checked, down to one shard's part.

B is cut where a site's outputs are divided, and A where its inputs are. In the second case
x · Aᵀ · B is a sum over the shards just as the base's product is, so one all-reduce adds up both.
A gain multiplies each term of that sum, and the first shard alone adds the shift.
"""

import math

import torch
from torch import Tensor

from lorafleet.registry.models.cuts import Cut
from lorafleet.registry.models.shard_view import ShardView, take
from lorafleet.registry.planning.packed import PackedPart, PackedSite, Part, part_bytes, part_dtype
from lorafleet.replicas.lora.host_cache import AdapterShare, own_pages

_Parts = dict[Part, Tensor]


def cut_share(share: AdapterShare, view: ShardView) -> AdapterShare:
    """Returns a shard's part of a share, packed as the whole was."""
    sites: list[PackedSite] = []
    tensors: list[tuple[int, Tensor]] = []
    end = 0
    for stored in share.sites:
        if view.applies(stored.path) is None:  # on the vision tower, which the first shard has
            continue
        start, placed = end, {}
        for part, tensor in _cut(_unpack(share, stored, view.dtype), stored, share, view).items():
            placed[part] = PackedPart(end - start, tuple(tensor.shape))
            tensors.append((end, tensor))
            end += part_bytes(part, placed[part].shape, view.dtype)
        sites.append(PackedSite(stored.path, stored.layer, start, end - start, "", placed))
    data = own_pages(end)
    for at, tensor in tensors:
        data[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return AdapterShare(sites, data, share.vocab, len(share.sites) - len(sites))


def _unpack(share: AdapterShare, stored: PackedSite, dtype: torch.dtype) -> _Parts:
    data, parts = share.data[stored.offset - share.sites[0].offset :], {}
    for part, placed in stored.parts.items():
        values = data[placed.offset :].view(part_dtype(part, dtype))
        parts[part] = values[: math.prod(placed.shape)].view(placed.shape)
    return parts


def _cut(parts: _Parts, stored: PackedSite, share: AdapterShare, view: ShardView) -> _Parts:
    if (cut := view.part.cuts.get(stored.path)) is None:
        return parts
    site = view.sites[stored.path]
    tokens = view.part.tokens_of(share.vocab) if site.is_end else view.part.tokens
    if site.kind == "embedding":
        return _of_embedding(parts, tokens)
    if site.kind == "head":
        return _of_head(parts, tokens)
    return _of_projection(parts, cut, view.part.shard.index == 0)


def _of_projection(parts: _Parts, cut: Cut, first: bool) -> _Parts:
    """This also serves a norm, whose weight follows its outputs."""
    if cut.outputs:
        return {p: t if p == "a" else take(t, -1, cut.outputs) for p, t in parts.items()}
    if cut.inputs and "a" in parts:
        parts["a"] = parts["a"][..., cut.inputs.start : cut.inputs.stop]
    if "shift" in parts and not first:  # it stays as zeros, so that all shards run the same graph
        parts["shift"] = torch.zeros_like(parts["shift"])
    return parts


def _of_embedding(parts: _Parts, tokens: range) -> _Parts:
    # A shard looks up its first token in place of those that it lacks, so it must have one.
    own = slice(tokens.start, tokens.stop) if tokens else slice(1)
    parts = {p: t[own] if p in ("weight", "a", "index") else t for p, t in parts.items()}
    if "rows" in parts:
        trained = parts["index"] >= 0
        parts["rows"] = parts["rows"][parts["index"][trained]]
        parts["index"] = torch.where(trained, trained.cumsum(0) - 1, -1).int()
    return parts


def _of_head(parts: _Parts, tokens: range) -> _Parts:
    own = slice(tokens.start, tokens.stop)
    parts = {p: t[..., own] if p in ("b", "gain", "shift") else t for p, t in parts.items()}
    if "weight" in parts:
        parts["weight"] = parts["weight"][own]
    if "rows" in parts:
        trained = (parts["index"] >= tokens.start) & (parts["index"] < tokens.stop)
        parts["rows"] = parts["rows"][trained]
        parts["index"] = parts["index"][trained] - tokens.start
    return parts
