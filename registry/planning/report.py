"""This module presents a plan as the REST API and `lorafleet check --json` show it."""

from typing import Any

from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.layer_map import layer_map
from lorafleet.registry.planning.plan import Plan


def report(
    plan: Plan,
    deployment: Deployment,
    name: str | None,
    version: int | None = None,
    active: bool = False,
) -> dict[str, Any]:
    summary = plan.summary()
    warnings = [{"code": notice.code, "message": notice.message} for notice in plan.warnings]
    if not plan.refused and (shortfall := plan.shortfall()):
        warnings.insert(0, {"code": shortfall.code, "message": shortfall.message})
    return {
        "name": name,
        "version": version,
        "digest": plan.digest,
        "active": active,
        "task": plan.tasks[0],
        "coverage": "none" if plan.refused else "partial" if plan.lost else "full",
        "wrapped_modules": sum(summary.layers.values()),
        "stages": [
            {"stage": stage, "wrapped_modules": summary.count(layers)}
            for stage, layers in enumerate(deployment.stage_layers)
        ],
        "skipped": [
            {"module": module.path, "reason": "not_in_target_modules"}
            for module in plan.modules
            if not module.applied
        ]
        + [{"module": path, "reason": reason} for path, reason in plan.idle.items()],
        "renamed": [{"from": old, "to": new} for old, new in plan.renamed.items()],
        "warnings": warnings,
        "rank": max((module.rank for module in plan.modules), default=0),
        "forms": sorted({form for module in plan.modules for form in module.forms}),
        "labels": list(plan.labels),
        "trigger": list(plan.trigger),
        "mix": plan.mix,
        "slot_bytes": 0 if plan.refused else sum(module.size for module in plan.modules),
        "map": layer_map(plan, deployment),
    }


def refusal_body(refusal: Refusal, adapter_report: dict[str, Any]) -> dict[str, Any]:
    """Returns a refusal as an OpenAI error, with the adapter's report inside it."""
    error = {"message": refusal.message, "type": "invalid_request_error", "param": None}
    return {"error": error | {"code": refusal.code, "report": adapter_report}}
