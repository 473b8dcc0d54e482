"""This module lays a plan out as a map, which the terminal and the console both draw."""

import re
from typing import Any

from lorafleet.registry.models.blocks.feed_forward import Mixture
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import Site, label
from lorafleet.registry.models.spec import ModelSpec
from lorafleet.registry.models.vision import INNER
from lorafleet.registry.planning.plan import Module, Plan

_IN_A_TOWER_LAYER = re.compile(r"\.(?:layers|blocks)\.(\d+)\.(.+)")


def layer_map(plan: Plan, deployment: Deployment) -> dict[str, Any] | None:
    """Returns a row for each kind of module, with a cell for each layer.

    A cell is `#` if applied, `x` if skipped, `.` if absent, and a space if there is no site.
    """
    if not plan.modules:
        return None
    modules, count = {module.path: module for module in plan.modules}, deployment.spec.layers
    kinds: dict[str, list[Site]] = {}
    for site in [*deployment.sites.values(), deployment.score]:
        if not site.tower:
            kinds.setdefault(label(site.path), []).append(site)
    rows = []
    for name, sites in kinds.items():
        cells = {min(max(site.layer, 0), count - 1): modules.get(site.path) for site in sites}
        own = [module for module in cells.values() if module]
        if own or sites[0].kind not in ("norm", "score"):  # few adapters have those
            marks = (_mark(cells[layer]) if layer in cells else " " for layer in range(count))
            rows.append(_row(name, "".join(marks), _part(sites[0], deployment.spec), own))
            rows[-1]["experts"] = sites[0].experts
    tower = [modules[s.path] for s in deployment.sites.values() if s.tower and s.path in modules]
    applied = sum(module.applied for module in tower)
    vision = {"applied": applied, "skipped": len(tower) - applied, **_details(tower)}
    vision["rows"] = _tower_rows(modules, deployment) if tower else []
    return {
        "layers": count,
        "stages": [
            {
                "first_layer": max(layers.start, 0),
                "bytes": sum(module.size for module in plan.applied if module.layer in layers),
            }
            for layers in deployment.stage_layers
        ],
        "rows": rows,
        "vision": vision if deployment.spec.vision else None,
        "dtype": deployment.dtype_name,
        "saved_module_slot": plan.wide,
    }


def _part(site: Site, spec: ModelSpec) -> str:
    """Names the part of the model that a site is in, so that a long map can be read in groups."""
    if not 0 <= site.layer < spec.layers:
        return "input" if site.layer < 0 else "output"
    layer = spec.stack[site.layer]
    if site.in_attention:
        return "recurrent" if layer.mixer.state_shapes() else "attention"
    if site.kind == "norm":
        return "norms"
    mixed = any(isinstance(sublayer.block, Mixture) for sublayer in layer.sublayers)
    return "experts" if mixed or site.experts or ".router." in site.path else "mlp"


def _tower_rows(modules: dict[str, Module], deployment: Deployment) -> list[dict[str, Any]]:
    """Returns rows by the tower's own layers, then the adapter's modules that are outside them."""
    kinds: dict[str, dict[int, Module | None]] = {}
    outside = []
    for site in (site for site in deployment.sites.values() if site.tower):
        module, path = modules.get(site.path), site.path.removesuffix(INNER)
        if within := _IN_A_TOWER_LAYER.search(path):
            if module or site.kind != "norm":
                kinds.setdefault(within[2], {})[int(within[1])] = module
        elif module:
            outside.append(_row(path.removeprefix("model."), _mark(module), "outside", [module]))
    count = max((max(cells) + 1 for cells in kinds.values()), default=0)
    rows = []
    for name, cells in kinds.items():
        marks = "".join(_mark(cells.get(layer)) for layer in range(count))
        rows.append(_row(name, marks, "layers", [module for module in cells.values() if module]))
    return rows + outside


def _row(name: str, cells: str, part: str, modules: list[Module]) -> dict[str, Any]:
    return {"module": name, "cells": cells, "part": part, **_details(modules)}


def _mark(module: Module | None) -> str:
    return "." if module is None else "#" if module.applied else "x"


def _details(modules: list[Module]) -> dict[str, Any]:
    return {
        "ranks": sorted({module.rank for module in modules} - {0}),
        "forms": sorted({form for module in modules for form in module.forms}),
    }
