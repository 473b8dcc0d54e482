"""This module lays a plan out as a map, which the terminal and the console both draw."""

from typing import Any

from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import Site, label
from lorafleet.registry.planning.plan import Module, Plan


def layer_map(plan: Plan, deployment: Deployment) -> dict[str, Any] | None:
    """Returns a row for each kind of module, with a cell for each layer.

    A cell is `#` if applied, `x` if skipped, `.` if absent, and a space if there is no site.
    """
    if not plan.modules:
        return None
    modules, count = {module.path: module for module in plan.modules}, deployment.spec.layers
    kinds: dict[str, list[Site]] = {}
    for site in deployment.sites.values():
        if not site.tower:
            kinds.setdefault(label(site.path), []).append(site)
    rows = []
    for name, sites in kinds.items():
        cells = {min(max(site.layer, 0), count - 1): modules.get(site.path) for site in sites}
        own = [module for module in cells.values() if module]
        if own or sites[0].kind != "norm":  # few adapters touch a norm
            marks = (_mark(cells[layer]) if layer in cells else " " for layer in range(count))
            rows.append({"module": name, "cells": "".join(marks), **_details(own)})
    tower = [module for path, module in modules.items() if deployment.sites[path].tower]
    applied = sum(module.applied for module in tower)
    vision = {"applied": applied, "skipped": len(tower) - applied, **_details(tower)}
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


def _mark(module: Module | None) -> str:
    return "." if module is None else "#" if module.applied else "x"


def _details(modules: list[Module]) -> dict[str, Any]:
    return {
        "ranks": sorted({module.rank for module in modules} - {0}),
        "forms": sorted({form for module in modules for form in module.forms}),
    }
