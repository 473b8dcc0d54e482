"""This module finds the name by which a config refers to a projection of Gemma 4's tower.

Such a projection is a wrapper around a linear module. PEFT can adapt only the inner module, so its
configs name that. Unsloth lets a config name the wrapper, and then adapts the inner module by the
wrapper's rank and alpha. Both save the factors under the inner module's path.
"""

from dataclasses import replace

from lorafleet.registry.adapter.selection import Selection
from lorafleet.registry.adapter.tensor_keys import TensorKey
from lorafleet.registry.models.sites import Site
from lorafleet.registry.models.vision import INNER


def as_configured(key: TensorKey, site: Site, selection: Selection) -> TensorKey:
    """Returns the key under the wrapper's name, if the config targets the wrapper alone."""
    wrapper = key.saved_as.removesuffix(INNER)
    if wrapper == key.saved_as or selection.adapts(key.saved_as, site):
        return key
    return replace(key, saved_as=wrapper) if selection.adapts(wrapper, site) else key
