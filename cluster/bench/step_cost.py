"""Counts the bytes that a decoding step of the base cannot avoid moving through memory."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lorafleet.kernels.layout import Routes
from lorafleet.kernels.ops import Ops
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import Site
from lorafleet.replicas.model.states import state_bytes


def step_bytes(deployment: Deployment, batch: int, context: float, chosen: float = 0) -> float:
    """Returns the bytes of a step of `batch` requests, each with `context` earlier tokens.

    A weight counts once, but of experts only the `chosen` in a layer, and of an embedding only the
    rows that are looked up. A recurrent state is read and written.
    """

    def size(site: Site) -> float:
        if site.kind == "embedding":
            return batch * site.outputs * itemsize
        return deployment.base.held_bytes(site, itemsize) * (
            chosen / site.experts if site.experts else 1
        )

    itemsize = deployment.dtype.itemsize
    weights = sum(size(site) for site in deployment.sites.values() if not site.tower)
    each_request = cache_bytes(deployment, context) + 2 * state_bytes(deployment.spec.blocks())
    return weights + batch * each_request


def cache_bytes(deployment: Deployment, context: float) -> float:
    """Returns the bytes of one request's KV cache that a step reads.

    A sliding layer reads only its window. A cache that several layers share counts once.
    """
    return deployment.dtype.itemsize * sum(
        min(context, block.window or context) * math.prod(block.cache_shape(1))
        for block in deployment.spec.paged().values()
    )


def count_chosen(ops: Ops, batch: int, decode: Callable[[], object], skip: float = 0) -> float:
    """Returns the mean number of experts that a layer uses in a step of `batch` tokens.

    `decode` must run the steps on `ops` without CUDA graphs, so that each routing can be seen.
    The first `skip` of them, as a fraction, are left out.
    """
    route, seen = ops.route, list[Routes]()

    def watched(*arguments: Any) -> Routes:
        seen.append(route(*arguments))
        return seen[-1]

    ops.route = watched  # type: ignore[assignment]
    try:
        decode()
    finally:
        ops.route = route
    counts = [routes.counts for routes in seen if len(routes.experts) == batch]
    return (torch.stack(counts[int(skip * len(counts)) :]) > 0).sum(1).float().mean().item()
