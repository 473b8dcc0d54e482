"""Keeps the Python names of earlier releases importing, so that no other module has to.

An old module path gives the very module that holds its code now. Classes so keep their identity,
old pickles load, and a patch through either path takes effect.
"""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lorafleet.registry.compat.table import MOVED, RENAMED

_ROOT = "lorafleet."


class OldNameFinder:
    """An import hook for the paths in `MOVED`. It imports nothing until one is asked for."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make the placeholder that `exec_module` replaces."""

    def exec_module(self, placeholder: ModuleType) -> None:
        old = placeholder.__name__.removeprefix(_ROOT)
        module = importlib.import_module(_ROOT + MOVED[old])
        for name, present in RENAMED.get(old, {}).items():
            class_name, _, member = name.rpartition(".")
            owner = getattr(module, class_name) if class_name else module
            setattr(owner, member, _resolve(owner, present))
        sys.modules[placeholder.__name__] = module


def _resolve(owner: object, name: str) -> Any:
    if ":" in name:
        return pkgutil.resolve_name(_ROOT + name)
    if isinstance(owner, type) and not hasattr(owner, name):  # only its instances have it
        return property(lambda own: getattr(own, name), lambda own, new: setattr(own, name, new))
    return getattr(owner, name)


sys.meta_path.append(OldNameFinder())
