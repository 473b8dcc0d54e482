"""Keeps what a run has measured, beside the targets in the model folder's targets.yaml."""

import json
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lorafleet.registry.errors import SetupError


class Target(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The bounds that a figure should meet, and vLLM's value for it if that was measured."""

    at_most: float | None = None
    at_least: float | None = None
    vllm: float | None = None

    def is_met(self, value: float) -> bool:
        too_high = self.at_most is not None and not value <= self.at_most
        return not too_high and (self.at_least is None or value >= self.at_least)

    @property
    def bounds(self) -> str:
        signs = ("≥", self.at_least), ("≤", self.at_most)
        return ", ".join(f"{sign} {bound:g}" for sign, bound in signs if bound is not None)


def read_targets(folder: Path, device: str) -> dict[str, Target]:
    """Returns the targets for this card: the section whose heading occurs in the card's name."""
    if not (path := folder / "targets.yaml").exists():
        return {}
    try:
        sections = msgspec.yaml.decode(path.read_bytes(), type=dict[str, dict[str, Target]])
    except msgspec.MsgspecError as error:
        raise SetupError(f"{path}: {error}") from error
    return next((targets for card, targets in sections.items() if card in device), {})


class Figures:
    """The figures of a run, by name.

    The --json file is written at every figure, and a later run on the same setup adds to it.
    """

    def __init__(
        self, setup: dict[str, str], targets: dict[str, Target], path: Path | None, console: Console
    ) -> None:
        self.setup, self.targets, self._path, self._console = setup, targets, path, console
        self.values: dict[str, float] = {}
        if path and path.exists():
            earlier, self.values, _ = read_figures(path)
            if earlier != setup:
                raise SetupError(f"{path} holds figures of {earlier}, and this run is {setup}.")
        self._save()

    def add(self, name: str, value: float) -> float:
        self.values[name] = round(value, 3)
        self._console.print(f"{name}: {self.values[name]:g}", markup=False, highlight=False)
        self._save()
        return value

    @property
    def missed(self) -> list[str]:
        return [name for name, value in self.values.items() if not self._of(name).is_met(value)]

    def table(self) -> Table:
        table = Table("Figure", "Value", "Target", "vLLM", title=Text(self.setup["device"]))
        for name, value in self.values.items():
            target = self._of(name)
            verdict = target.bounds + ("" if target.is_met(value) else " missed")
            table.add_row(name, f"{value:g}", verdict, f"{target.vllm:g}" if target.vllm else "")
        return table

    def _of(self, name: str) -> Target:
        return self.targets.get(name, Target())

    def _save(self) -> None:
        figures = {
            name: {"value": value} | msgspec.to_builtins(self._of(name))
            for name, value in self.values.items()
        }
        if self._path:
            document = {"setup": self.setup, "figures": figures, "missed": self.missed}
            self._path.write_text(json.dumps(document, indent=1))


def read_figures(path: Path) -> tuple[dict[str, str], dict[str, float], dict[str, Target]]:
    """Returns the setup, the values and the targets in a --json file."""
    try:
        document: Any = json.loads(path.read_bytes())
        values = {name: figure.pop("value") for name, figure in document["figures"].items()}
        return document["setup"], values, msgspec.convert(document["figures"], dict[str, Target])
    except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise SetupError(f"{path} is not a file of `lorafleet bench`: {error}") from error
