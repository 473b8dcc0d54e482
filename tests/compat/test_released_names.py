"""A program that was written against a release's Python names still imports and calls them."""

import importlib
import inspect
import json
import operator
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from lorafleet.registry.compat.table import MOVED, RENAMED

RELEASES = sorted(Path(__file__).parent.glob("*/names.json"))
ROOT = Path(__file__).parents[2]


def calls(positional, keyword, required):
    """The ways in which a caller could have passed the arguments: all, or as few as would do."""
    yield positional, keyword
    yield [], required
    yield [], positional + keyword


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_every_released_name_takes_the_arguments_that_it_took(release):
    broken = []
    for path, names in json.loads(release.read_text()).items():
        for name, parameters in names.items():
            try:
                thing = operator.attrgetter(name)(importlib.import_module(path))
                for by_place, by_name in calls(**parameters) if parameters else ():
                    signature = inspect.signature(thing)
                    bound = signature.bind(*by_place, **{n: n for n in by_name}).arguments
                    assert all(bound.get(n, n) == n for n in by_place), "the order has changed"
            except (ImportError, AttributeError, TypeError, AssertionError) as error:
                broken.append(f"{path}.{name}: {error}")
    assert RELEASES and broken == []


def test_an_old_path_gives_the_very_module_that_holds_the_code():
    for old, new in MOVED.items():
        module = importlib.import_module(f"lorafleet.{old}")
        assert module is importlib.import_module(f"lorafleet.{new}")
        assert module.__name__ == module.__spec__.name == f"lorafleet.{new}"
    assert RENAMED.keys() <= MOVED.keys()


@pytest.mark.parametrize(
    "statement",
    [
        "from lorafleet.cluster.tally import Tally",
        "from lorafleet.registry import limits, record; record.Record",
        "import lorafleet.replicas.fairness; lorafleet.replicas.fairness.Accounts()",
        "from lorafleet.registry.catalogue import Catalogue; Catalogue.claim_fingerprint",
    ],
)
def test_an_old_import_works_as_a_programs_first(statement):
    subprocess.run([sys.executable, "-c", statement], check=True)


def test_a_pickle_that_names_an_old_class_loads():
    from lorafleet.registry.storage.change_feed import AuditedAction

    assert pickle.loads(b"clorafleet.registry.changes\nDeed\n.") is AuditedAction


def test_no_old_path_is_taken_again_or_used_by_the_source():
    folders = [ROOT / top for top in ("cluster", "registry", "replicas")]
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    for old in MOVED:
        path = ROOT.joinpath(*old.split("."))
        assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()
        assert f"from lorafleet.{old} import" not in source
