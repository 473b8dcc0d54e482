"""A plan as a picture for the terminal: a row for each kind of module, a column for each layer."""

import textwrap
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from lorafleet.registry.deployment import Deployment
from lorafleet.registry.errors import Refusal
from lorafleet.registry.plan import Module, Plan
from lorafleet.registry.sites import Site, label

_APPLIED, _SKIPPED, _ABSENT, _BORDER = ("█", "green"), ("x", "bold red"), ("·", "dim"), "│"


def picture(
    plan: Plan, deployment: Deployment, verdict: Refusal | None, report: dict[str, Any]
) -> Text:
    lines = (
        [Text(f"Refused: {verdict.code}", "bold red")]
        if verdict
        else [
            Text(
                f"Accepted: {report['coverage']} coverage",
                "bold yellow" if plan.lost else "bold green",
            )
        ]
    )
    if plan.modules:
        lines += [Text(), *_map(plan, deployment), Text()]
    if not verdict:
        for stage, layers in zip(report["stages"], deployment.stage_layers, strict=True):
            size = decimal(sum(m.size for m in plan.applied if m.layer in layers))
            lines.append(
                Text(f"Stage {stage['stage']}: {stage['wrapped_modules']} modules, {size}")
            )
        kind = "a saved-module slot" if plan.wide else "a slot"
        total = f"{decimal(report['slot_bytes'])} in {kind}, as {deployment.dtype_name}"
        lines.append(Text(f"In all: {report['wrapped_modules']} modules, {total}"))
    notes = (
        [verdict.message] if verdict else [f"Warning: {w['message']}" for w in report["warnings"]]
    )
    if plan.renamed:
        old, new = next(iter(plan.renamed.items()))
        notes.append(f"Renamed {len(plan.renamed)} keys, such as {old} to {new}.")
    for note in notes:
        printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in note)
        lines.append(
            Text(textwrap.fill(printable, 100, break_long_words=False, break_on_hyphens=False))
        )
    return Text("\n").join(lines)


def _map(plan: Plan, deployment: Deployment) -> list[Text]:
    modules, count = {module.path: module for module in plan.modules}, deployment.spec.layers
    rows: dict[str, list[Site]] = {}
    for site in deployment.sites.values():
        if not site.tower:
            rows.setdefault(label(site.path), []).append(site)
    # Few adapters touch a norm, so those rows appear only when one does.
    rows = {
        n: s for n, s in rows.items() if s[0].kind != "norm" or any(x.path in modules for x in s)
    }
    borders = {layers.start for layers in deployment.stage_layers[1:]}
    width = max(map(len, rows)) + 2

    def column(layer: int) -> int:
        return layer + sum(layer >= border for border in borders)

    ruler = ""
    for layer in range(0, count, 5):
        ruler = ruler.ljust(column(layer)) + str(layer)
    lines = [Text("layer".ljust(width) + ruler, "dim")]
    for name, sites in rows.items():
        cells = {min(max(site.layer, 0), count - 1): modules.get(site.path) for site in sites}
        line = Text(name.ljust(width))
        for layer in range(count):
            if layer in borders:
                line.append(_BORDER)
            module = cells.get(layer)
            mark = _ABSENT if module is None else _APPLIED if module.applied else _SKIPPED
            line.append(*(mark if layer in cells else (" ", "")))
        line.append(_details([module for module in cells.values() if module]))
        line.rstrip()
        lines.append(line)
    if deployment.spec.vision:
        own = [module for path, module in modules.items() if deployment.sites[path].tower]
        applied = sum(module.applied for module in own)
        counts = f"{applied} applied, {len(own) - applied} skipped{_details(own)}".rstrip()
        lines.append(Text("vision".ljust(width) + counts))
    legend = Text.assemble(
        " " * width, _APPLIED, " applied   ", _SKIPPED, " skipped   ", _ABSENT, " absent"
    )
    return [*lines, legend + f"   {_BORDER} stage border" * bool(borders)]


def _details(modules: list[Module]) -> str:
    ranks = sorted({module.rank for module in modules} - {0})
    forms = sorted({form for module in modules for form in module.forms} - {"lora"})
    rank = [f"rank {ranks[0]}" + f"-{ranks[-1]}" * (len(ranks) > 1)] if ranks else []
    return "  " + ", ".join(rank + forms)
