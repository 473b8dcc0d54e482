"""Prints a command's results: lines and tables for people, JSON for scripts."""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def printable(text: object) -> str:
    """Escapes control characters, since a terminal would obey those in a server's text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def show(*parts: RenderableType) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not sys.stdout.isatty():
        console.width = 10_000  # a line that grep finds is whole
    for part in parts:
        console.print(part, soft_wrap=not isinstance(part, Table))


def answer(arguments: argparse.Namespace, body: dict[str, Any], *parts: RenderableType) -> int:
    """Prints `body` under --json and `parts` otherwise. It returns the exit status 0."""
    if arguments.json:
        print(json.dumps(body))
    else:
        show(*parts)
    return 0


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> RenderableType:
    """Returns a table of the rows, or the text `empty` if there are none."""
    made = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        made.add_column(heading.upper(), overflow="fold")
    for row in rows:
        made.add_row(*(c if isinstance(c, Text) else Text(printable(c)) for c in row))
    return made if made.row_count else empty


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else "-"


def shares(traffic: dict[str, int], marks: dict[str, str] | None = None) -> str:
    """Describes how traffic is split, as in `@2 90%, @3 10%`, with a version's mark after it."""
    marks = marks or {}
    return ", ".join(f"@{n} {percent(traffic, n)}{marks.get(n, '')}" for n in traffic) or "none"


def percent(traffic: dict[str, int], number: object) -> str:
    """Returns a version's percentage of the traffic, whose weights need not add up to 100."""
    return f"{100 * traffic.get(str(number), 0) / (sum(traffic.values()) or 1):.3g}%"
