"""Applies --lora-target-modules, which chooses the sites that a deployment serves."""

import difflib
import re
from collections.abc import Callable, Sequence

from lorafleet.registry.errors import SetupError, some
from lorafleet.registry.models.sites import Site

ALL = "all"
_RANGE = re.compile(r"([0-9]+)-([0-9]+)")


def split_entries(values: Sequence[str]) -> tuple[str, ...]:
    """Splits at spaces and commas. A `re:` entry runs to the next space, commas included."""
    return tuple(entry for value in values for entry in re.findall(r"re:\S*|[^\s,]+", value))


def select_sites(sites: Sequence[Site], entries: Sequence[str]) -> list[Site]:
    """Returns the sites that any entry names, in the model's order. Every entry must name one."""
    if not entries:
        raise SetupError("--lora-target-modules is empty. Name some modules, or `all`.")
    chosen: set[Site] = set()
    for entry in entries:
        matched = set(filter(_matcher(entry), sites))
        if not matched:
            raise SetupError(_no_match(entry, sites))
        chosen |= matched
    return [site for site in sites if site in chosen]


def _matcher(entry: str) -> Callable[[Site], bool]:
    if entry == ALL:
        return lambda site: True
    if entry.startswith("re:"):
        try:
            pattern = re.compile(entry.removeprefix("re:"))
        except re.error as error:
            raise SetupError(f"--lora-target-modules: {entry!r} is no regex: {error}.") from error
        return lambda site: pattern.fullmatch(site.path) is not None
    return lambda site: any(_is_suffix(entry, name) for name in _names(site))


def _names(site: Site) -> list[str]:
    """Returns the names that select a site. Either half's name selects a fused gate and up."""
    halves = ("gate_proj", "up_proj") if site.halves == 2 else ()
    return [site.path, site.group, *(f"{site.group}.{half}" for half in halves)]


def _is_suffix(entry: str, path: str) -> bool:
    wanted, parts = entry.split("."), path.split(".")
    return len(wanted) <= len(parts) and all(map(_fits, reversed(wanted), reversed(parts)))


def _fits(wanted: str, part: str) -> bool:
    """Whether one component of a path is the wanted name, or lies in a range such as `0-7`."""
    if (span := _RANGE.fullmatch(wanted)) and part.isdigit():
        return int(span[1]) <= int(part) <= int(span[2])
    return wanted == part


def _no_match(entry: str, sites: Sequence[Site]) -> str:
    names = list(dict.fromkeys(p.rpartition(".")[2] for s in sites for p in (s.path, s.group)))
    close = difflib.get_close_matches(entry.rpartition(".")[2], names, cutoff=0.7)
    hint = f" Did you mean {' or '.join(close)}?" if close and close[0] not in entry else ""
    inner = [site for site in sites if site.kind == "linear" and not site.tower]
    return (
        f"--lora-target-modules: {entry!r} matches no module of this model.{hint} It has "
        f"{some(names, 32)}, in layers 0-{inner[-1].layer}; a whole path is {inner[0].path}."
    )
