"""Keeps the Python names of earlier releases importing, so that no other module has to.

An old module path gives the very module that holds its code now. Classes so keep their identity,
old pickles load, and a patch through either path takes effect.
"""

import importlib
import pkgutil
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lorafleet.registry.compat.table import MOVED, RENAMED

_ROOT = "lorafleet."
_PRESENT = {_ROOT + old: _ROOT + new for old, new in MOVED.items()}


class OldNameFinder(Loader):
    """An import hook for the paths in `MOVED`. It imports nothing until one is asked for."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _PRESENT else None

    def exec_module(self, placeholder: ModuleType) -> None:
        """Puts the present module in the placeholder's stead, and gives it its old names.

        Old members go on every class that has been imported so far, since a program can inherit a
        class or be handed an instance without importing its module.
        """
        asked = importlib.import_module(_PRESENT[placeholder.__name__])
        for old, names in RENAMED.items():
            module = sys.modules.get(_ROOT + MOVED[old])
            for name, present in names.items():
                class_name, _, member = name.rpartition(".")
                if module and class_name:
                    owner = getattr(module, names.get(class_name, class_name))
                    setattr(owner, member, _resolve(owner, present))
                elif _ROOT + old == placeholder.__name__:
                    setattr(asked, name, _resolve(asked, present))
        sys.modules[placeholder.__name__] = asked


def _resolve(owner: object, name: str) -> Any:
    if ":" in name:
        return pkgutil.resolve_name(_ROOT + name)
    if isinstance(owner, type) and not hasattr(owner, name):  # only its instances have it
        return property(lambda own: getattr(own, name), lambda own, new: setattr(own, name, new))
    return getattr(owner, name)


sys.meta_path.append(OldNameFinder())
