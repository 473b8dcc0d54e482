"""For each kind of site that a model lists, an adapter that PEFT trains on that kind alone."""

import re

from lorafleet.registry.models.sites import whole_module
from support import oracle
from support.models import deploy


def peft_sites(deployment):
    """The sites as PEFT sees them, with those that are slices of one module as that module."""
    own = [site for site in deployment.sites.values() if not site.sliced]
    return own + [whole_module(slices) for slices in deployment.sliced.values()]


def site_kinds(base):
    kinds = {}
    for site in peft_sites(deploy(base)):
        kinds.setdefault(re.sub(r"\.\d+\.", ".*.", site.path), []).append(site)
    return kinds


def save_on(base, sites, folder, **options):
    paths, first = [site.path for site in sites], sites[0]
    if first.kind == "norm":  # PEFT wants a LoRA somewhere, so one is made and zeroed
        oracle.save_adapter(
            base, folder, target_modules=["lm_head"], modules_to_save=paths, strength=0.3
        )
        return oracle.edit_tensors(
            folder, lambda ts: [t.zero_() for k, t in ts.items() if "lora_B" in k]
        )
    if first.experts or first.name in ("gate", "router"):
        options |= {"target_modules": [], "target_parameters": [site.weight_name for site in sites]}
    return oracle.save_adapter(
        base, folder, **{"target_modules": paths, "r": 5, "strength": 0.15} | options
    )
