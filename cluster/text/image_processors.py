"""How each kind of vision tower wants an image resized, and which tokens stand for it.

transformers' whole processors mostly need torchvision, for their videos. So these classes take
only the part for still images that runs on Pillow, and lay out the tokens themselves.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image as pillow
from torch import Tensor
from torch.nn import functional

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import base_tokenizer
from lorafleet.replicas.messages import Coordinates

_RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}  # the stage does those


@dataclass(frozen=True)
class Processed:
    """One resized image, with the run of tokens that takes its place in the prompt."""

    run: list[int]
    pixels: Tensor  # whole numbers below 256
    shape: tuple[int, ...] = ()  # of what the tower takes, if that repeats `pixels`
    mask: Tensor | None = None
    grid: tuple[int, ...] = ()


class ImageProcessor(ABC):
    """The base model's own way with images. A subclass names the transformers class to load."""

    loads: str

    def __init__(self, deployment: Deployment) -> None:
        import transformers

        assert deployment.spec.vision is not None
        self._vision, self._tokenizer = deployment.spec.vision, base_tokenizer(deployment)
        self._config = transformers.AutoConfig.from_pretrained(deployment.files.folder())
        try:
            kind = getattr(transformers, self.loads)
            self._own: Any = kind.from_pretrained(deployment.tokenizer_folder)
        except Exception as error:  # it raises many unrelated types
            raise SetupError(f"Cannot load the model's image processor: {error}") from error
        self.normalization = _normalization(getattr(self._own, "image_processor", self._own))

    @abstractmethod
    def process(self, picture: pillow.Image) -> Processed:
        """Raises ValueError if the model cannot take the picture."""

    def frame(self, text: str) -> str:
        """Rewrites a chat template's text so that one image token stands for each image."""
        return text

    def coordinates(self, image: Processed, start: int) -> list[Coordinates]:
        """Returns the coordinates of an image's run of tokens, if the first is at `start`."""
        marker = self._vision.image_token
        left, found = image.run.count(marker), []
        for at, token in enumerate(image.run, start):
            sees = left if self._vision.both_ways else 1
            found.append((at, at, at, sees if token == marker else 0))
            left -= token == marker
        return found

    def _token(self, name: str) -> int:
        """Returns the id of a token, given its text or the tokenizer's name for it."""
        token = self._tokenizer.tokenizer.token_to_id(self._tokenizer.special.get(name, name))
        if token is None:
            raise SetupError(f"The model's tokenizer must have {name}, for images.")
        return int(token)


def _normalization(processor: Any) -> tuple[tuple[float, float], ...]:
    """Returns each colour's gain and shift, which turn its bytes into the model's values."""
    scale = processor.rescale_factor if processor.do_rescale else 1
    mean, spread = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    pairs = zip(np.broadcast_to(mean, 3).tolist(), np.broadcast_to(spread, 3).tolist(), strict=True)
    return tuple((scale / s, -m / s) for m, s in pairs)


class Idefics3(ImageProcessor):
    """An image is cut into tiles, and words between their tokens say where each one lies."""

    loads = "AutoProcessor"

    def process(self, picture: pillow.Image) -> Processed:
        text = self._own.image_token
        out = self._own(text=text, images=[picture], add_special_tokens=False, **_RAW)
        run, mask = out["input_ids"][0].tolist(), out["pixel_attention_mask"]
        return Processed(run, out["pixel_values"][0], mask=mask)


class Qwen(ImageProcessor):
    """An image is a grid of patches, and its tokens' coordinates follow the grid."""

    loads = "Qwen2VLImageProcessorPil"

    def process(self, picture: pillow.Image) -> Processed:
        out = self._own(images=[picture], **_RAW)
        pixels, (_, *grid) = out["pixel_values"], out["image_grid_thw"][0].tolist()
        run = [self._vision.image_token] * (len(pixels) // self._vision.merge**2)
        frames = pixels.reshape(len(pixels), len(self.normalization), -1, self._own.patch_size**2)
        return Processed(run, frames[:, :, 0], tuple(pixels.shape), grid=tuple(grid))

    def coordinates(self, image: Processed, start: int) -> list[Coordinates]:
        cells = (divmod(i, image.grid[1] // self._vision.merge) for i in range(len(image.run)))
        return [(start, start + down, start + across, 1) for down, across in cells]


class Pixtral(ImageProcessor):
    """An image is one tile of any size, and a token ends each row of its tokens."""

    loads = "PixtralImageProcessorPil"

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._row_end, self._end = self._token("[IMG_BREAK]"), self._token("[IMG_END]")
        self._cell = self._config.vision_config.patch_size * self._config.spatial_merge_size

    def process(self, picture: pillow.Image) -> Processed:
        pixels = self._own(images=[picture], patch_size=self._cell, **_RAW)["pixel_values"]
        down, across = (side // self._cell for side in pixels.shape[2:])
        run = [*[self._vision.image_token] * across, self._row_end] * down
        return Processed([*run[:-1], self._end], pixels)


class Gemma3(ImageProcessor):
    """An image is squeezed into one square, with a fixed number of tokens."""

    loads = "Gemma3ImageProcessorPil"

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        tokens = self._token("boi_token"), self._vision.image_token, self._token("eoi_token")
        self._marks = [str(self._tokenizer.tokenizer.id_to_token(token)) for token in tokens]

    def frame(self, text: str) -> str:
        """The blank lines go in as text, since they merge with the line ends beside them."""
        return text.replace(self._marks[0], f"\n\n{''.join(self._marks)}\n\n")

    def process(self, picture: pillow.Image) -> Processed:
        # The whole processor sets these two, whatever the image processor's file says.
        out = self._own(images=[picture], do_convert_rgb=True, do_pan_and_scan=False, **_RAW)
        run = [self._vision.image_token] * self._config.mm_tokens_per_image
        return Processed(run, out["pixel_values"])


class Gemma4(ImageProcessor):
    """An image keeps its proportions, and is scaled to fill a budget of tokens.

    The stage cuts it into patches, which spares sending the processor's padding.
    """

    loads = "Gemma4ImageProcessorPil"

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._begin, self._end = self._token("boi_token"), self._token("eoi_token")
        if not self._own.do_resize:
            raise SetupError("The image processor must have do_resize, to take any image.")

    def process(self, picture: pillow.Image) -> Processed:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

        patch, pool = self._own.patch_size, self._own.pooling_kernel_size
        height, width = gemma4.get_aspect_ratio_preserving_size(
            picture.height, picture.width, patch, self._own.max_soft_tokens * pool**2, pool
        )
        pixels = self._resize(self._own.process_image(picture, do_convert_rgb=True), height, width)
        run = [self._vision.image_token] * (height * width // (patch * pool) ** 2)
        return Processed([self._begin, *run, self._end], pixels)

    def _resize(self, pixels: Any, height: int, width: int) -> Tensor:
        from transformers.image_transforms import resize

        size, resample = (height, width), self._own.resample
        return torch.tensor(resize(pixels, size, resample, input_data_format="channels_first"))[
            None
        ]


class Gemma4Unified(Gemma4):
    """Its own processor has no form for Pillow. It resizes in torch, which rounds differently."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        if self._own.resample != pillow.Resampling.BICUBIC:
            raise SetupError("The image processor's resample must be 3, which is bicubic.")
        most, window = self._own.max_soft_tokens, deployment.spec.window
        if self._vision.both_ways and 0 < window < most:
            raise SetupError(
                f"An image may have {most} tokens, which is more than the sliding_window of "
                f"{window}. In training they all see each other, but lorafleet keeps the window. "
                "Lower the image processor's max_soft_tokens."
            )

    def _resize(self, pixels: Any, height: int, width: int) -> Tensor:
        whole = torch.from_numpy(pixels)[None]
        resized: Tensor = functional.interpolate(
            whole, (height, width), mode="bicubic", antialias=True
        )
        return resized


PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3,
    "qwen": Qwen,
    "pixtral": Pixtral,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
}
