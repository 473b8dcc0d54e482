"""This module gives every tensor of an adapter its site in the model, or refuses the adapter."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from lorafleet.registry.adapter.selection import Selection
from lorafleet.registry.adapter.tasks import CLASSIFIES, EMBEDS, GENERATES, Tasks
from lorafleet.registry.adapter.tensor_keys import Role, TensorKey, parse_key
from lorafleet.registry.adapter.tensors import TensorFile
from lorafleet.registry.adapter.wrapped_projections import as_configured
from lorafleet.registry.errors import Code, Refusal, brief, foremost
from lorafleet.registry.models.checkpoint_names import BOTH, Piece, split_expert
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import SCORE, Site, whole_module
from lorafleet.registry.models.spec import Idle
from lorafleet.registry.planning.misplaced import explain

_FACTORS: dict[Role, Role] = {"embedding_a": "a", "embedding_b": "b"}
_CLASSIFIER_HEADS = (SCORE, "classifier", "qa_outputs")
_STRAY_HEAD = (
    "is a classifier's head, but not the `score` of a SEQ_CLS adapter. Train on "
    "AutoModelForSequenceClassification, with task_type SEQ_CLS."
)
_ONLY_WHOLE = (
    "is a LoRA or a bias on a classifier's head, which is served as one whole weight. List score "
    "in modules_to_save, and not in target_modules."
)
_UNGATHERED = (
    "It was saved from one process of a ZeRO or FSDP run. Gather the full state dict, then save."
)


@dataclass(frozen=True)
class Stored:
    """This is a tensor of the adapter's file that has not been read yet."""

    key: str
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


@dataclass
class Placed:
    """This is all that an adapter holds for one site, by role.

    An embedding's factors have the roles `a` and `b` too, so that later steps treat them alike.
    """

    site: Site
    saved_as: str
    tensors: dict[Role, Stored] = field(default_factory=dict)
    scale: float = 1.0
    token_ids: list[int] = field(default_factory=list)
    within: tuple[str, Piece] | None = None  # of one expert's module: its parameter, and where
    pieces: dict[Piece, "Placed"] = field(default_factory=dict)  # of that parameter, once gathered

    @property
    def rank(self) -> int:
        if "a" in self.tensors:
            return self.tensors["a"].shape[0] // (self.site.experts or 1)
        return max((piece.rank for piece in self.pieces.values()), default=0)


class Placement:
    """A Placement sorts a file's tensors into `modules`, by their keys and the adapter's config.

    It judges every tensor before it raises, so that the refusal names the foremost fault. Values
    are read only to compare two tensors that name the same weight.
    """

    def __init__(
        self,
        tensors: TensorFile,
        selection: Selection,
        deployment: Deployment,
        tasks: Tasks = GENERATES,
    ) -> None:
        self.modules: dict[str, Placed] = {}
        self.renamed: dict[str, str] = {}
        self.training_only: list[str] = []
        self.idle: dict[str, Idle] = {}  # by path, the modules that can change no answer here
        self._tensors, self._selection, self._deployment = tensors, selection, deployment
        self._tasks = tasks

        keys = {name: parse_key(name, deployment.spec, tasks == EMBEDS) for name in tensors.shapes}
        self._has_lora = any("lora_" in name for name in keys)
        refusals = _gather(partial(self._place, name, key) for name, key in keys.items())
        if not refusals:  # a refused tensor would also be missed by its module
            refusals = _gather(partial(self._complete, m) for m in self.modules.values())
        if refusals:
            raise foremost(refusals)

    def _place(self, name: str, key: TensorKey | None) -> None:
        def refuse(code: Code, cause: str) -> Refusal:
            return Refusal(code, f"The tensor {brief(name, 520)} {cause}")

        shape = self._tensors.shapes[name]
        flat = key and _FACTORS.get(key.role, key.role) in ("a", "b") and len(shape) == 1
        if flat or 0 in shape or "_flat_param" in name:
            raise refuse("invalid_adapter", f"is empty or flattened: {list(shape)}. {_UNGATHERED}")
        if key and key.path in _CLASSIFIER_HEADS:
            if key.path != SCORE or self._tasks != CLASSIFIES:
                raise refuse("unsupported", _STRAY_HEAD)
            if key.role == "copy":  # the head before training, which early PEFT saved too
                self.training_only.append(name)
                return
        if key and (reason := self._deployment.spec.why_idle(key.path)):
            self.idle[key.path] = reason
            return
        key = key and self._name_fused(key)
        site, within = self._site_of(key.path) if key else (None, None)
        if key is None or site is None or (site.kind == "head" and "generate" not in self._tasks):
            raise refuse("unknown_module", explain(name, key, self._deployment))
        if key.role == "training":
            self.training_only.append(name)
            return
        key = as_configured(key, site, self._selection)
        role = self._role(key, site, refuse)
        if (within or site.experts) and role not in ("a", "b"):
            raise refuse("unsupported", "is DoRA's or a bias. Train the experts with plain LoRA.")
        if not self._tensors.is_float(name):
            dtype = self._tensors.dtypes[name]
            raise refuse("unsupported", f"is {dtype}. Save it as float32, bfloat16 or float16.")
        module = self.modules.setdefault(site.path, Placed(site, key.saved_as, within=within))
        stored = Stored(name, shape, partial(self._tensors.read, name))
        first = module.tensors.setdefault(role, stored)  # PEFT writes some weights twice
        if first is not stored and not torch.equal(first.read().float(), stored.read().float()):
            raise refuse(
                "invalid_adapter",
                f"and {first.key} give two values for one weight. Save one adapter alone.",
            )
        if name != key.canonical:
            self.renamed[name] = key.canonical

    def _name_fused(self, key: TensorKey) -> TensorKey:
        """Adds the parameter's name to the tensor key of a LoRA on fused experts.

        PEFT wraps the experts once for each parameter, so the key tells only how deep the wrapper
        lies.
        """
        inner = key.path.endswith(".experts.base_layer")
        path, saved_as = (name.removesuffix(".base_layer") for name in (key.path, key.saved_as))
        if not (experts := self._deployment.spec.traits.experts) or not path.endswith(".experts"):
            return key
        down = self._selection.adapts_parameter(f"{saved_as}.down_proj")
        name = "down_proj" if down and not inner else experts.first
        return replace(key, path=f"{path}.{name}", saved_as=f"{saved_as}.{name}")

    def _site_of(self, path: str) -> tuple[Site | None, tuple[str, Piece] | None]:
        """Returns the site at a path and, for a single expert, its parameter and place there."""
        if path == SCORE:
            return self._deployment.score, None
        if slices := self._deployment.sliced.get(path):
            return whole_module(slices), None
        parameter, piece = split_expert(path, self._deployment.spec.gated_experts)
        site = self._deployment.sites.get(parameter)
        if site is None or piece is None:
            return site, None
        own = (replace(site, halves=1) if piece[1] == BOTH else site).of_one_expert(path)
        return own if piece[0] < site.experts else None, (parameter, piece)

    def _role(self, key: TensorKey, site: Site, refuse: Callable[[Code, str], Refusal]) -> Role:
        """Returns the tensor's role at this site, or refuses it if PEFT would not load it."""
        selection, config, role = self._selection, self._selection.config, key.role
        if site.kind == "score":
            if role != "weight":
                raise refuse("unsupported", _ONLY_WHOLE)
            return role
        if role in ("weight", "bias") and selection.saves(key.saved_as, site):
            if site.kind != "norm" and not site.is_end:
                whole = "table of per-layer inputs" if site.kind == "embedding" else "projection"
                raise refuse(
                    "unsupported",
                    f"replaces a whole {whole}. modules_to_save may hold the head, the "
                    "embedding and norms; train a LoRA on this module.",
                )
            if role == "weight" or site.bias:
                return role
        if role in ("weight", "copy") and site.kind in ("embedding", "head"):
            return "copy"
        if role == "weight" and site.kind == "linear" and not self._has_lora:
            raise refuse(
                "invalid_adapter",
                "is a full weight: this is a merged model, not an adapter. Send what "
                "save_pretrained writes before merge_and_unload.",
            )
        adapted = selection.adapts(key.saved_as, site)
        asked, option = {
            "bias": (config.bias == "all" or (config.bias == "lora_only" and adapted), "bias"),
            "tokens": (bool(selection.tokens(key.saved_as, site)), "trainable_token_indices"),
            "weight": (False, "modules_to_save"),
            "copy": (False, "modules_to_save"),
            "magnitude": (adapted and config.use_dora, "use_dora"),
            "b_bias": (adapted and config.lora_bias, "lora_bias"),
        }.get(role, (adapted, "target_modules, target_parameters and the layer filters"))
        fits = {
            "a": site.kind in ("linear", "experts", "head"),
            "b": site.kind in ("linear", "experts", "head"),
            "b_bias": site.kind in ("linear", "head"),
            "embedding_a": site.kind == "embedding",
            "embedding_b": site.kind == "embedding",
            "bias": site.bias,
            "tokens": site.kind in ("embedding", "head"),
        }.get(role, True)
        if not fits:
            cause = f"is not a tensor that PEFT gives a module of this kind ({site.kind})."
            if role == "bias":
                cause = f"is a bias, and {site.path} has none. Was it trained on another base?"
            raise refuse("unknown_module", cause)
        if not asked:
            raise refuse(
                "unknown_module",
                f"is not asked for by the config (see {option}), so PEFT would drop it. Send the "
                "config that was saved with these weights.",
            )
        return _FACTORS.get(role, role)

    def _complete(self, module: Placed) -> None:
        """Refuses a module that lacks one of its tensors, and notes its scale and token ids."""
        config, held = self._selection.config, module.tensors
        if "tokens" in held:
            module.token_ids = self._selection.tokens(module.saved_as, module.site)
        if not held.keys() & {"a", "b", "magnitude", "b_bias"}:
            return
        needed: dict[Role, str] = {"a": "lora_A", "b": "lora_B"}
        if config.use_dora:
            needed["magnitude"] = "lora_magnitude_vector, which use_dora needs"
        if config.lora_bias and module.site.kind != "embedding":
            needed["b_bias"] = "lora_B.bias, which lora_bias needs"
        for role, name in needed.items():
            if role not in held:
                raise Refusal("invalid_adapter", f"{module.saved_as} lacks {name}. Save it again.")
        module.scale = self._selection.scale(module.saved_as)


def _gather(checks: Iterable[Callable[[], None]]) -> list[Refusal]:
    """Runs every check, and returns their refusals instead of stopping at the first."""
    refusals = []
    for check in checks:
        try:
            check()
        except Refusal as refusal:
            if refusal.code == "too_large":  # nothing outranks it
                raise
            refusals.append(refusal.with_traceback(None))
    return refusals
