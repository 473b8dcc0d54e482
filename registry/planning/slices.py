"""Divides an adapter's module among its sites, where the model has several sites in one module.

Qwen3.5's `in_proj_qkv` is three sites, because Tinker trains q, k and v with factors of their own.
Joined into one they would have three times the rank, while PEFT's one pair divides at no loss.
"""

from dataclasses import replace

from lorafleet.registry.adapter.tensor_keys import Role
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.placement import Placed, Stored


def divide_modules(modules: dict[str, Placed], deployment: Deployment) -> None:
    """Gives each site the whole of A, and its own rows of the tensors that follow the outputs."""
    for path in modules.keys() & deployment.sliced.keys():
        whole = modules.pop(path)
        for site, rows in deployment.sliced[path].items():
            if site.path in modules:
                raise Refusal(
                    "invalid_adapter",
                    f"{site.path} is in the file twice: alone, and within {whole.site.name}. Save "
                    "one adapter alone.",
                )
            tensors: dict[Role, Stored] = {
                role: stored if role == "a" else _rows(stored, rows)
                for role, stored in whole.tensors.items()
            }
            modules[site.path] = replace(whole, site=site, tensors=tensors)


def _rows(stored: Stored, rows: slice) -> Stored:
    shape = (rows.stop - rows.start, *stored.shape[1:])
    return Stored(stored.key, shape, lambda: stored.read()[rows])
