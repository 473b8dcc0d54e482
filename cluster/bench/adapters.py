"""Makes seeded random adapters for the benchmark, and writes them as PEFT would save them."""

import functools
import json
import math
import random
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import SCORE, Site, whole_module
from lorafleet.registry.models.targets import ALL, select_sites
from lorafleet.registry.planning.footprint import Footprints
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.storage.store import Store, adapter_key, packed_folder
from lorafleet.replicas.messages import AdapterRef

_SCALE = 2


@functools.cache
def _numbers() -> Tensor:
    """Returns the random numbers that factors are cut from, as drawing billions is too slow."""
    return (torch.randn(1 << 24, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()


@dataclass(frozen=True)
class RandomAdapter:
    """A LoRA adapter on every projection that `modules` names, experts included.

    It leaves a mixture's router and the image side alone. Its weights follow from the seed, so none
    are kept. With `labels` it is a classifier, whose LoRA is the same as without.
    """

    seed: int
    rank: int = 16
    modules: tuple[str, ...] = (ALL,)
    labels: int = 0

    @property
    def name(self) -> str:
        kind = ["classifier"] if self.labels else []
        return "-".join([*kind, *self.modules, f"r{self.rank}", str(self.seed)])

    def sites(self, deployment: Deployment) -> list[Site]:
        """Returns what it changes, as PEFT sees that: a sliced module is one site."""
        named = select_sites([*deployment.sites.values()], self.modules)
        modules = (whole_module(deployment.sliced[s.group]) if s.sliced else s for s in named)
        return [site for site in dict.fromkeys(modules) if _is_projection(site)]

    def factors(self, site: Site) -> tuple[Tensor, Tensor]:
        """Returns the site's A and B, with experts stacked along the rank as in PEFT."""
        draw, stacked = random.Random(f"{self.seed} {site.path}"), self.rank * (site.experts or 1)

        def run(*shape: int) -> Tensor:
            count, numbers = math.prod(shape), _numbers()
            if count >= len(numbers):
                numbers = numbers.repeat(count // len(numbers) + 1)
            return numbers[draw.randrange(len(numbers) - count) :][:count].view(shape).clone()

        return run(stacked, site.inputs), run(site.outputs, stacked)

    def score(self, hidden: int) -> Tensor:
        """Returns the weight of a classifier's head."""
        return _numbers()[self.seed :][: self.labels * hidden].view(self.labels, hidden).clone()

    def change(self, site: Site, device: torch.device) -> Tensor:
        """Returns what merging the adapter adds to the site's weight, as transformers holds it."""
        a, b = (factor.to(device).float() for factor in self.factors(site))
        if not site.experts:
            return _SCALE * b @ a
        a, b = a.unflatten(0, (site.experts, -1)), b.unflatten(1, (-1, site.experts))
        return _SCALE * torch.einsum("ore,eri->eio" if site.interleaved else "ore,eri->eoi", b, a)

    def write(self, deployment: Deployment, parent: Path) -> Path:
        """Saves the adapter in a folder under `parent`, unless it is there, and returns that."""
        if (folder := parent / self.name).exists():
            return folder
        sites, tensors = self.sites(deployment), {}
        last = {site.group: site for site in sites}  # PEFT wraps a later parameter round an earlier
        for site in sites:
            wrapped = site.group + ".base_layer" * (site is not last[site.group])
            module = wrapped if site.experts else site.path
            for letter, factor in zip("AB", self.factors(site), strict=True):
                tensors[f"base_model.model.{module}.lora_{letter}.weight"] = factor
        config = {
            "peft_type": "LORA",
            "peft_version": "0.22.0",  # which tells how a square parameter's factors lie
            "r": self.rank,
            "lora_alpha": _SCALE * self.rank,
            "target_modules": sorted({site.name for site in sites if not site.experts}),
            "target_parameters": [site.path for site in sites if site.experts] or None,
        }
        if self.labels:
            tensors[f"base_model.model.{SCORE}.weight"] = self.score(deployment.spec.hidden)
            config |= {"task_type": "SEQ_CLS", "modules_to_save": [SCORE]}
        folder.mkdir(parents=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return folder


def _is_projection(site: Site) -> bool:
    named_so = "_proj" in site.name or site.name.endswith("_gate")
    return site.kind in ("linear", "experts") and named_so and not site.tower


def stock(
    deployment: Deployment, store: Store, contents: Sequence[RandomAdapter], count: int
) -> dict[AdapterRef, RandomAdapter]:
    """Stores `count` packed adapters, and returns the content of each.

    The contents repeat, as hard links, but under different tenants, so no two use the same slot or
    cache entry.
    """

    def pack(first: int) -> dict[int, AdapterRef]:
        with tempfile.TemporaryDirectory(dir=store.location) as scratch:
            packed, links = Path(scratch, "packed"), Path(scratch, "links")
            packed.mkdir()
            plan = make_plan(contents[first].write(deployment, Path(scratch)), deployment, packed)
            if not (plan.is_full and plan.digest):
                raise SetupError(f"The random adapter does not fit this model: {plan.refused}")
            refs, sizes = {}, Footprints(deployment).sizes(plan)
            for i in range(first, count, len(contents)):
                key = adapter_key(f"tenant-{i}", plan.digest)
                shutil.copytree(packed, links, copy_function=_link, dirs_exist_ok=True)
                store.put(links, packed_folder(key, deployment.fingerprint))
                shutil.rmtree(links)
                refs[i] = AdapterRef(key, (len(plan.applied),), sizes=sizes)
            return refs

    Path(store.location).mkdir(exist_ok=True)
    with ThreadPoolExecutor(len(contents)) as threads:
        refs = {i: r for own in threads.map(pack, range(len(contents))) for i, r in own.items()}
    return {refs[i]: contents[i % len(contents)] for i in range(count)}


def _link(source: str, target: str) -> None:
    Path(target).hardlink_to(source)
