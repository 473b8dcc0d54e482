"""Describes a vision-language model's image side, which transformers builds and runs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

# A projection of Gemma 4's tower is a wrapper, which may clamp the input and the output of a plain
# linear module. The site is that inner module, whose path has this ending.
INNER = ".linear"


@dataclass(frozen=True)
class TowerKind:
    """One way of turning images into embeddings, which several families may share.

    Its name also selects the router's class in `image_processors`, and the stage's function in
    `image_encoders`.
    """

    name: str
    # How paths start in checkpoints and in older adapters, each with how it starts today.
    renames: tuple[tuple[str, str], ...] = ()
    # Given the language model's config, says whether an image's tokens see its later tokens.
    both_ways: Callable[[Any], bool] = lambda text: False


def _gemma4_both_ways(text: Any) -> bool:
    return bool(text.use_bidirectional_attention == "vision")


_QWEN = TowerKind("qwen")
_SIGLIP_NAMES = (("model.vision_tower.vision_model", "model.vision_tower"),)
_EMBEDDER_NAMES = (
    ("model.vision_embedder", "model.embed_vision"),
    (
        "model.embed_vision.embedding_projection",
        "model.embed_vision.multimodal_embedder.embedding_projection",
    ),
)
TOWER_KINDS = {
    "idefics3": TowerKind("idefics3"),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "mistral3": TowerKind("pixtral"),
    "gemma3": TowerKind("gemma3", _SIGLIP_NAMES, lambda text: True),
    "gemma4": TowerKind("gemma4", (), _gemma4_both_ways),
    "gemma4_unified": TowerKind("gemma4_unified", _EMBEDDER_NAMES, _gemma4_both_ways),
}
_WITHOUT_MODEL = re.compile(r"(visual|vision_tower|multi_modal_projector)(\.|$)")


@dataclass(frozen=True)
class TowerModule:
    """A projection, convolution or norm on the image side."""

    path: str
    is_norm: bool
    weight_shape: tuple[int, ...]
    bias: bool


@dataclass(frozen=True)
class Vision:
    """What the planner and the decoder need to know of a model's image side."""

    towers: tuple[str, ...]
    modules: tuple[TowerModule, ...]  # those that an adapter can change
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of every stored tensor, buffers included
    image_token: int
    merge: int  # patches along each side of a token; 0 where positions ignore the image's grid
    deep_layers: int  # how many of the first layers get further features added after them
    rope_axes: tuple[int, ...]  # for each frequency: time, height or width
    kind: str = "idefics3"  # the name of its `TowerKind`
    renames: tuple[tuple[str, str], ...] = ()
    both_ways: bool = False  # whether an image's tokens see its later tokens, in some layer

    @cached_property
    def tensors(self) -> frozenset[str]:
        """The names of the stored tensors."""
        return frozenset(name for name, _ in self.shapes)

    def is_clamped(self, path: str) -> bool:
        """Whether this is the wrapper of a projection whose input and output are clamped."""
        return f"{path}.input_min" in self.tensors

    def todays_path(self, name: str) -> str:
        """Returns the path in the towers of a module that a checkpoint or an adapter names.

        A wrapper that clamps nothing stands for its inner module, since some trainers remove it.
        A name from outside the towers is returned as it is.
        """
        if _WITHOUT_MODEL.match(name):
            name = f"model.{name}"
        for older, today in self.renames:
            if f"{name}.".startswith(f"{older}."):
                name = today + name.removeprefix(older)
        is_wrapper = f"{name}{INNER}.weight" in self.tensors
        return name + INNER if is_wrapper and not self.is_clamped(name) else name


def skeleton(config: Any) -> Any:
    """Builds the whole transformers model on the meta device, so that it takes no memory."""
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config)


def read_vision(model: Any, towers: tuple[str, ...], frequencies: int) -> Vision:
    """Describes the `towers` of a skeleton whose RoPE table has so many `frequencies`."""
    config, inside = model.config, tuple(f"{tower}." for tower in towers)
    modules = tuple(
        TowerModule(
            path,
            module.weight.ndim == 1,
            tuple(module.weight.shape),
            getattr(module, "bias", None) is not None,
        )
        for path, module in model.named_modules()
        if path.startswith(inside)
        and hasattr(module, "weight")
        and not isinstance(module, torch.nn.Embedding)
    )
    shapes = tuple(
        (name, tuple(t.shape)) for name, t in model.state_dict().items() if name.startswith(inside)
    )
    axes, merge = [0] * frequencies, getattr(config.vision_config, "spatial_merge_size", 0)
    if merge:
        # Which axis a frequency follows differs by family, so the model's own table is asked.
        rotary = type(model.model.language_model.rotary_emb)(config.text_config)
        _, sin = rotary(torch.zeros(1), torch.eye(3, dtype=torch.long)[:, None])
        if sin.ndim == 4:  # earlier transformers picks the axes later, section by section
            sections = config.text_config.rope_parameters["mrope_section"]
            axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
        else:
            axes = sin[0, :, :frequencies].abs().argmax(0).tolist()
    # The tower is asked, since Qwen3.5's ignores the indexes that its config may have.
    taps = getattr(model.get_submodule(towers[0]), "deepstack_visual_indexes", ())
    deep = len({i for i in taps if 0 <= i < config.vision_config.depth})
    kind = TOWER_KINDS[config.model_type]
    return Vision(
        towers,
        modules,
        shapes,
        config.image_token_id,
        merge,
        deep,
        tuple(axes),
        kind.name,
        kind.renames,
        kind.both_ways(config.text_config),
    )
