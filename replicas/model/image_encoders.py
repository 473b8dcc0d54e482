"""How each kind of vision tower is called, to turn one image into embeddings.

Each function takes transformers' model without its head, the image's float32 values, the image and
the served dtype. It returns [the image's tokens, 1 + deep layers, hidden].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lorafleet.replicas.messages import Image

_TILES_AT_ONCE = 4


def unpack(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


def _idefics3(model: Any, pixels: Tensor, image: Image, dtype: torch.dtype) -> Tensor:
    size = model.config.vision_config.patch_size
    masks = unpack(image.mask, torch.bool).view(len(pixels), *pixels.shape[2:]).to(pixels.device)
    masks = masks.unfold(1, size, size).unfold(2, size, size).flatten(3).any(3)
    features = [
        model.connector(
            model.vision_model(pixel_values=tiles, patch_attention_mask=mask).last_hidden_state
        )
        for tiles, mask in zip(
            pixels.to(dtype).split(_TILES_AT_ONCE), masks.split(_TILES_AT_ONCE), strict=True
        )
    ]
    return torch.cat(features).flatten(0, 1)[:, None]


def _qwen(model: Any, pixels: Tensor, image: Image, dtype: torch.dtype) -> Tensor:
    grid = torch.tensor([(1, *image.grid)], device=pixels.device)
    out = model.visual(pixels.to(dtype), grid_thw=grid)
    return torch.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or ())], 1)


def _pixtral(model: Any, pixels: Tensor, image: Image, dtype: torch.dtype) -> Tensor:
    return _rows(model.get_image_features(pixels.to(dtype), torch.tensor([pixels.shape[2:]])))


def _gemma3(model: Any, pixels: Tensor, image: Image, dtype: torch.dtype) -> Tensor:
    return _rows(model.get_image_features(pixels.to(dtype)))


def _gemma4(model: Any, pixels: Tensor, image: Image, dtype: torch.dtype) -> Tensor:
    """The tower centres the values before it rounds them, so it is given them in float32."""
    return _rows(model.get_image_features(*patches(pixels, model.config.vision_config.patch_size)))


def _gemma4_unified(model: Any, pixels: Tensor, image: Image, dtype: torch.dtype) -> Tensor:
    side = model.config.vision_config.model_patch_size
    return _rows(model.get_image_features(*patches(pixels.to(dtype), side), return_dict=True))


def patches(pixels: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Cuts [1, colours, height, width] into Gemma 4's patches, and gives each its column and row.

    Its processor also pads them to a fixed number. The padding is masked, so none is added here.
    """
    cut = pixels.unfold(2, side, side).unfold(3, side, side).movedim(1, -1)
    down, across = (torch.arange(count, device=pixels.device) for count in cut.shape[1:3])
    return cut.flatten(3).flatten(1, 2), torch.cartesian_prod(down, across).flip(1)[None]


def _rows(output: Any) -> Tensor:
    features: Tensor = output.pooler_output[0]
    return features[:, None]


ENCODERS: dict[str, Callable[[Any, Tensor, Image, torch.dtype], Tensor]] = {
    "idefics3": _idefics3,
    "qwen": _qwen,
    "pixtral": _pixtral,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
}
