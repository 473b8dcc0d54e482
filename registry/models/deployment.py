"""Holds what decides an adapter's verdict: the base model, and the flags that limit adapters."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from lorafleet.registry import limits
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.sites import SCORE, Site, list_sites, sliced_modules, stage_layers
from lorafleet.registry.models.spec import DTYPES, ModelSpec
from lorafleet.registry.models.targets import ALL, select_sites
from lorafleet.registry.models.weights import (
    TOKENIZER_FILES,
    BaseWeights,
    ModelFiles,
    RandomWeights,
)

# Raise this with any change to the packed form or to what a plan decides: plans and packed files
# are then made again from the uploads.
PACK_FORMAT = 4


@dataclass(frozen=True)
class Deployment:
    """A base model with the flags under which it is served.

    The planner and the stages work from the same one, so they agree on the sites.
    """

    files: ModelFiles
    spec: ModelSpec
    dtype_name: str
    targets: tuple[str, ...] = (ALL,)
    max_rank: int = 64
    stages: int = 1
    strict: bool = False
    random_weights: bool = False
    extra_vocab: int = 256
    saved_module_slots: int = 1
    tokenizer_files: ModelFiles | None = None  # the model's own, unless given
    names: tuple[str, ...] = ()  # what the base is called, to compare with an adapter's config
    quantize: str | None = None  # how a 16-bit checkpoint is quantised as it loads

    def __post_init__(self) -> None:
        if self.stages > self.spec.layers:
            raise SetupError(
                f"--pipeline-parallel-size {self.stages} is more than the model's "
                f"{self.spec.layers} layers."
            )
        if bound := _uncuttable(self.spec, self.stages):
            sizes = [n for n in range(1, self.spec.layers + 1) if not _uncuttable(self.spec, n)]
            raise SetupError(
                f"{bound} --pipeline-parallel-size {self.stages} would cut between them. It can "
                f"be {', '.join(map(str, sizes))}."
            )
        _ = self.served  # an entry that matches nothing stops the start here

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @cached_property
    def sites(self) -> dict[str, Site]:
        """Every site of the model, by path."""
        return {site.path: site for site in list_sites(self.spec)}

    @cached_property
    def served(self) -> dict[str, Site]:
        """The sites inside --lora-target-modules, by path."""
        return {site.path: site for site in select_sites([*self.sites.values()], self.targets)}

    @cached_property
    def score(self) -> Site:
        """The site of a classifier's head. The base has no weight there, and no flag bars it."""
        return Site(SCORE, "score", self.spec.layers, self.spec.hidden, limits.LABELS, SCORE)

    def applies(self, path: str) -> Site | None:
        """Returns the site at a path, if a slot has room for tensors there."""
        return self.score if path == SCORE else self.served.get(path)

    @cached_property
    def sliced(self) -> dict[str, dict[Site, slice]]:
        """The modules that hold several sites, by path, with each site's rows."""
        return sliced_modules(self.sites.values())

    @cached_property
    def stage_layers(self) -> list[range]:
        return stage_layers(self.spec.layers, self.stages)

    @cached_property
    def base(self) -> BaseWeights:
        return (RandomWeights if self.random_weights else BaseWeights)(
            self.spec, self.files, self.quantize
        )

    @property
    def quantization(self) -> str | None:
        """The name of the form in which the weights are served, unless that is 16 or 32 bits."""
        return self.spec.quantization.name if self.spec.quantization else self.quantize

    @property
    def rounds_activations(self) -> bool:
        """Whether FP8 weights are multiplied with FP8 activations, on a card that can."""
        scheme = self.spec.quantization
        return scheme.rounds_activations if scheme else self.quantize == "fp8"

    @property
    def tokenizer_folder(self) -> Path:
        return (self.tokenizer_files or self.files).folder()

    @cached_property
    def base_identity(self) -> str:
        """A hash of all the base's weights. It is slow to compute, and is kept when pickled."""
        return self.base.identity()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that a plan and a packed file depend on, other than the adapter."""
        sites = [(site.path, site.inputs, site.outputs) for site in self.served.values()]
        bounds = (self.max_rank, self.extra_vocab, self.saved_module_slots > 0)
        facts = (PACK_FORMAT, self.base_identity, self.spec.tied, self.dtype_name, bounds, sites)
        digest = hashlib.sha256(repr(facts).encode())
        for name in TOKENIZER_FILES:
            if (path := self.tokenizer_folder / name).is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()[:24]


def _uncuttable(spec: ModelSpec, stages: int) -> str | None:
    """Says which layers must stay in one stage, if so many stages would part them."""
    cuts = [layers.stop for layers in stage_layers(spec.layers, stages)[:-1]]
    if spec.vision and any(cut < spec.vision.deep_layers for cut in cuts):
        deep = spec.vision.deep_layers
        return f"Images are fed into the first {deep} layers, which must all be in stage 0."
    if any(source < cut <= i for i, source in spec.borrowers.items() for cut in cuts):
        first, last = min(spec.borrowers.values()), max(spec.borrowers)
        return f"Layers {first} to {last} share keys and values, so they must be in one stage."
    return None
