"""Draws a verdict in the terminal, with a row for each kind of module and a column a layer."""

import textwrap
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from lorafleet.cluster.commands.output import printable
from lorafleet.registry.errors import some

_MARKS = {"#": ("█", "green"), "x": ("x", "bold red"), ".": ("·", "dim"), " ": (" ", "")}
_BORDER = "│"


def picture(report: dict[str, Any], refusal: dict[str, Any] | None = None) -> Text:
    """Draws an adapter's report. `refusal`, if it was refused, has a code and a message."""
    coverage, drawn = report["coverage"], report["map"]
    lines = [
        Text(printable(f"Refused: {refusal['code']}"), "bold red")
        if refusal
        else Text(
            printable(f"Accepted: {coverage} coverage"),
            "bold green" if coverage == "full" else "bold yellow",
        )
    ]
    if drawn:
        lines += [Text(), *_map(drawn), Text()]
    if drawn and not refusal:
        for stage, share in zip(report["stages"], drawn["stages"], strict=True):
            held = f"{stage['wrapped_modules']} modules, {decimal(share['bytes'])}"
            lines.append(Text(f"Stage {stage['stage']}: {held}"))
        kind = "a saved-module slot" if drawn["saved_module_slot"] else "a slot"
        total = f"{decimal(report['slot_bytes'])} in {kind}, as {drawn['dtype']}"
        lines.append(Text(f"In all: {report['wrapped_modules']} modules, {total}"))
    notes = (
        [refusal["message"]]
        if refusal
        else [f"Warning: {w['message']}" for w in report["warnings"]]
    )
    notes[:0] = [] if refusal else _purpose(report)
    if renamed := report["renamed"]:
        notes.append(
            f"Renamed {len(renamed)} keys, such as {renamed[0]['from']} to {renamed[0]['to']}."
        )
    for note in map(printable, notes):
        lines.append(Text(textwrap.fill(note, 100, break_long_words=False, break_on_hyphens=False)))
    return Text("\n").join(lines)


def _purpose(report: dict[str, Any]) -> list[str]:
    """Says how an adapter is called, or was made, where that is not as usual."""
    notes = []
    if labels := report.get("labels"):
        notes.append(f"It is a classifier, for /classify. Its labels: {some(labels)}.")
    if report.get("task") == "embed":
        notes.append("It is an embedder, for /v1/embeddings.")
    if trigger := report.get("trigger"):
        notes.append(f"It acts from its trigger on, which each prompt must hold: tokens {trigger}.")
    if mix := report.get("mix"):
        notes.append(f"It is a mix of {', '.join(f'{w:g} x {name}' for name, w in mix.items())}.")
    return notes


def _map(drawn: dict[str, Any]) -> list[Text]:
    borders = {stage["first_layer"] for stage in drawn["stages"][1:]}
    width = max(len(row["module"]) for row in drawn["rows"]) + 2
    ruler = ""
    for layer in range(0, drawn["layers"], 5):
        ruler = ruler.ljust(layer + sum(layer >= border for border in borders)) + str(layer)
    lines = [Text("layer".ljust(width) + ruler, "dim")]
    for row in drawn["rows"]:
        line = Text(printable(row["module"]).ljust(width))
        for layer, cell in enumerate(row["cells"]):
            line.append(_BORDER * (layer in borders)).append(*_MARKS[cell])
        line.append(_details(row)).rstrip()
        lines.append(line)
    if vision := drawn["vision"]:
        counts = f"{vision['applied']} applied, {vision['skipped']} skipped{_details(vision)}"
        lines.append(Text("vision".ljust(width) + counts.rstrip()))
    legend = Text.assemble(
        " " * width, _MARKS["#"], " applied   ", _MARKS["x"], " skipped   ", _MARKS["."], " absent"
    )
    return [*lines, legend + f"   {_BORDER} stage border" * bool(borders)]


def _details(row: dict[str, Any]) -> str:
    ranks = row["ranks"]
    rank = [f"rank {ranks[0]}" + f"-{ranks[-1]}" * (len(ranks) > 1)] if ranks else []
    return "  " + ", ".join(rank + [form for form in row["forms"] if form != "lora"])
