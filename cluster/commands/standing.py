"""Words for how an adapter's versions stand, so that no command says that a barred one serves."""

from typing import Any

from rich.text import Text

from lorafleet.cluster.commands.client import Client
from lorafleet.cluster.commands.output import printable, shares


def traffic(entry: dict[str, Any]) -> str:
    """Describes a name's traffic, as in `@2 90% (barred), @3 10%, pinned`."""
    marks = {str(version["version"]): mark(version) for version in entry["versions"]}
    return shares(entry["traffic"], marks) + (", pinned" if entry["pinned"] else "")


def mark(version: dict[str, Any]) -> str:
    """Returns what to put after a version's traffic: nothing, if it is known to be served."""
    if version.get("refused"):
        return " (barred)"
    return "" if version.get("planned", True) else " (not checked yet)"


def count(versions: list[dict[str, Any]]) -> str:
    refused = sum(bool(version.get("refused")) for version in versions)
    return f"{len(versions)} ({refused} barred)" if refused else str(len(versions))


def barred_lines(client: Client, entry: dict[str, Any], also: int | None = None) -> list[Text]:
    """Returns a line for each barred version that has traffic, and for version `also` if barred."""
    wanted = {also, *map(int, entry["traffic"])}
    return [
        Text(barred(client, entry["name"], version["version"], version["refused"]), "bold red")
        for version in entry["versions"]
        if version.get("refused") and version["version"] in wanted
    ]


def barred(client: Client, name: str, number: int, refused: dict[str, str]) -> str:
    """Says that a version is barred, with the command that mends it if its owner can."""
    line = f"Today's flags bar {name}@{number} ({refused['code']}), so calls to it fail."
    if refused["code"] == "partial_coverage" and not client.deployment["lora_strict_loading"]:
        line += f" To serve it in part: lorafleet adapters set {name}@{number} --accept-coverage"
    return printable(line)
