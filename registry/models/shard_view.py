"""A deployment as one shard sees it: a narrower model, whose weights are cut as they are read.

The decoder, the slot pool and the memory budget are built from this view, so they need not know
that they hold only a part.
"""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lorafleet.registry.models.cuts import Cut, Shard, Spans
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.quantization.quantized import Quantized
from lorafleet.registry.models.shards import ShardSpec, divide
from lorafleet.registry.models.sites import Site
from lorafleet.registry.models.weights import BaseWeights

_CPU = torch.device("cpu")


def shard_view(deployment: Deployment, shard: Shard) -> Deployment:
    """Returns a shard's part of a deployment. A lone shard's is the deployment itself."""
    if shard.count == 1:
        return deployment
    part = divide(deployment.spec, shard)
    flags: dict[str, Any] = {f.name: getattr(deployment, f.name) for f in fields(Deployment)}
    flags |= {"spec": part.spec, "extra_vocab": deployment.extra_vocab * shard.is_last}
    return ShardView(**flags, whole=deployment, part=part)


@dataclass(frozen=True)
class ShardView(Deployment):
    """Its spec, sites and weights are one shard's. Adapters are still planned under `whole`."""

    whole: Deployment = field(kw_only=True)
    part: ShardSpec = field(kw_only=True)

    @cached_property
    def sites(self) -> dict[str, Site]:
        return self.part.sites

    @cached_property
    def served(self) -> dict[str, Site]:
        return {path: site for path, site in self.sites.items() if path in self.whole.served}

    @cached_property
    def base(self) -> BaseWeights:
        return _CutWeights(self.whole, self.part)

    @cached_property
    def base_identity(self) -> str:
        return self.whole.base_identity

    @cached_property
    def fingerprint(self) -> str:
        return self.whole.fingerprint


class _CutWeights(BaseWeights):
    """Reads each tensor whole, so that it is quantised as without shards, and keeps a part."""

    def __init__(self, whole: Deployment, part: ShardSpec) -> None:
        super().__init__(part.spec, whole.files, whole.quantize)
        self._whole, self._part = whole.base, part
        self._site_of = {
            name: site
            for site in part.sites.values()
            for name in (site.weight_name, site.bias_name)
        }
        self._plain = not (whole.quantization or whole.random_weights)

    def read(self, name: str, device: torch.device = _CPU) -> Tensor:
        # Where the device has nothing to compute, only the part goes to it.
        return self._cut(name, self._whole.read(name, _CPU if self._plain else device)).to(device)

    def read_held(self, name: str, device: torch.device = _CPU) -> Tensor | Quantized:
        if self._plain:
            return self.read(name, device)
        if isinstance(held := self._whole.read_held(name, device), Tensor):
            return self._cut(name, held)
        cut = self._part.cuts.get(self._site_of[name].path, Cut())
        if cut.outputs:
            return held.by_rows(lambda rows: take(rows, -2, cut.outputs))
        return held.by_columns(cut.inputs) if cut.inputs else held

    def held_bytes(self, site: Site, itemsize: int) -> float:
        return self._whole.held_bytes(site, itemsize)

    def _cut(self, name: str, whole: Tensor) -> Tensor:
        site = self._site_of.get(name)
        if (cut := self._part.cuts.get(site.path if site else name)) is None:
            return whole
        if cut.outputs:
            return take(whole, 1 if site and site.experts else 0, cut.outputs)
        assert site is not None
        if name == site.bias_name:
            return torch.zeros_like(whole) if self._part.shard.index else whole
        axis = 0 if site.kind == "embedding" else -1
        return take(whole, axis, (cut.inputs,)) if cut.inputs else whole


def take(tensor: Tensor, axis: int, spans: Spans) -> Tensor:
    """Returns a copy of some pieces of an axis, which keeps none of the rest in memory."""
    return torch.cat([tensor.narrow(axis, span.start, len(span)) for span in spans], axis)
