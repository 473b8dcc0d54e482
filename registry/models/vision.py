"""Describes a vision-language model's image side, which transformers builds and runs."""

from dataclasses import dataclass
from typing import Any

import torch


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
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of every tensor
    image_token: int
    merge: int  # patches along each side of a token; 0 where positions ignore the image's grid
    deep_layers: int  # how many of the first layers get further features added after them
    rope_axes: tuple[int, ...]  # for each frequency: time, height or width
    cell: int = 0  # pixels along each side of a token, where an image is one tile of any size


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
        (name, tuple(p.shape)) for name, p in model.named_parameters() if name.startswith(inside)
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
    deep = len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    tower = config.vision_config
    cell = tower.patch_size * config.spatial_merge_size if tower.model_type == "pixtral" else 0
    return Vision(towers, modules, shapes, config.image_token_id, merge, deep, tuple(axes), cell)
