"""This module turns a request's image URLs into pixels, and places them in the prompt."""

import base64
import hashlib
import io
import time
import urllib.request
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image as pillow
from PIL import ImageOps

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import (
    DOWNLOADS,
    PIXELS,
    current_call,
    in_thread,
    room,
    wait_in_thread,
)
from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import SetupError, brief
from lorafleet.registry.limits import MIB
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import base_tokenizer
from lorafleet.replicas.messages import Coordinates, Image, text_coordinates

IMAGE_BYTES = 10 * MIB
_FETCH_SECONDS = 10
_URL_CHARACTERS = 8192  # of one that is fetched
_BASE64_BLOCK = 1 << 18
_RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}  # the stage does those
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


@dataclass
class Prompt:
    """A prompt is what the engine takes: tokens and, with images, pixels and positions."""

    tokens: list[int]
    images: list[Image] = field(default_factory=list)
    coordinates: list[Coordinates] = field(default_factory=list)
    text: str | None = None  # as it was sent, if it is to be echoed
    starts: list[int] = field(default_factory=list)  # of each token in `text`


def _bad(message: str) -> ApiError:
    return ApiError(400, "invalid_image", message, "messages")


def _from_data_url(url: str) -> bytes:
    """Decodes a block at a time, since each call keeps the GIL."""
    if not url.endswith(";base64", 0, comma := max(0, url.find(","))):
        raise ValueError("it is not base64")
    blocks, rest = [], ""
    for start in range(comma + 1, len(url), _BASE64_BLOCK):
        text = rest + "".join(url[start : start + _BASE64_BLOCK].split())
        whole = len(text) - len(text) % 4
        blocks.append(base64.b64decode(text[:whole], validate=True))
        rest = text[whole:]
    return b"".join([*blocks, base64.b64decode(rest, validate=True)])


def _normalization(processor: Any) -> tuple[tuple[float, float], ...]:
    """Returns each colour's gain and shift, which turn its bytes into the model's values."""
    scale = processor.rescale_factor if processor.do_rescale else 1
    mean, spread = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    pairs = zip(np.broadcast_to(mean, 3).tolist(), np.broadcast_to(spread, 3).tolist(), strict=True)
    return tuple((scale / s, -m / s) for m, s in pairs)


def _as_bytes(values: Any) -> bytes:
    """Returns a tensor of whole numbers below 256, with a byte for each."""
    return np.ascontiguousarray(values.numpy(), np.uint8).tobytes()


def _row_ends(deployment: Deployment) -> list[int]:
    """Returns Pixtral's tokens for the end of a row of an image, and for the end of the last."""
    names, tokenizer = ("[IMG_BREAK]", "[IMG_END]"), base_tokenizer(deployment).tokenizer
    found = [token for token in map(tokenizer.token_to_id, names) if token is not None]
    if len(found) < len(names):
        raise SetupError(f"The model's tokenizer must have {' and '.join(names)}, for images.")
    return found


class Images:
    """This class fetches, decodes and resizes images, with the base model's own image processor."""

    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        from transformers import AutoProcessor, PixtralImageProcessorPil, Qwen2VLImageProcessorPil

        assert deployment.spec.vision is not None
        self._vision, self._settings = deployment.spec.vision, settings
        # Qwen's and Pixtral's whole processors also want torchvision.
        kind = Qwen2VLImageProcessorPil if self._vision.merge else AutoProcessor
        if self._vision.cell:
            kind, self._row_ends = PixtralImageProcessorPil, _row_ends(deployment)
        try:
            self._processor: Any = kind.from_pretrained(deployment.tokenizer_folder)
        except Exception as error:  # it raises many unrelated types
            raise SetupError(f"Cannot load the model's image processor: {error}") from error
        self._normalization = _normalization(
            getattr(self._processor, "image_processor", self._processor)
        )

    async def place(self, tokens: list[int], urls: list[str], max_len: int) -> Prompt:
        """Expands each image token into the run of tokens that stands for the next URL's image."""
        if len(urls) > self._settings.max_images:
            raise _bad(
                f"A request may have {self._settings.max_images} images; this has {len(urls)}."
            )
        if (places := tokens.count(self._vision.image_token)) != len(urls):
            raise _bad(
                f"The chat template made room for {places} images, and {len(urls)} were sent."
            )
        if fetched := IMAGE_BYTES * sum(not url.startswith("data:") for url in urls):
            async with room(DOWNLOADS) as hold:
                hold(fetched)
        files = []
        for url in urls:
            run = in_thread if url.startswith("data:") else wait_in_thread
            files.append(await run(self._fetch, url))
        async with room(PIXELS) as hold:
            prompt = await in_thread(self._expand, tokens, files, max_len)
            hold(sum(len(image.pixels) + len(image.mask) for image in prompt.images))
        current_call().let_go(DOWNLOADS)
        return prompt

    def _fetch(self, url: str) -> bytes:
        try:
            data = _from_data_url(url) if url.startswith("data:") else self._download(url)
        except (ValueError, OSError, HTTPException) as error:
            raise _bad(f"Cannot read the image {brief(url[:100], 80)}: {error}.") from error
        if len(data) > IMAGE_BYTES:
            raise _bad(f"An image may have at most {IMAGE_BYTES} bytes.")
        return data

    def _download(self, url: str) -> bytes:
        if len(url) > _URL_CHARACTERS:
            raise ValueError(f"its URL has over {_URL_CHARACTERS} characters")
        parts = urlsplit(url)
        listed = {host.lower() for host in self._settings.allowed_media_domains}
        if (
            parts.scheme not in ("http", "https")
            or "@" in parts.netloc
            or not {parts.hostname, parts.netloc.lower()} & listed
        ):
            raise ValueError("its host is not in --allowed-media-domains. Send a data: URL")
        opener = urllib.request.OpenerDirector()  # follows no redirect, which could lead anywhere
        for handler in (urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
            opener.add_handler(handler)
        deadline, data = time.monotonic() + _FETCH_SECONDS, bytearray()
        with opener.open(url, timeout=_FETCH_SECONDS) as response:
            if response.status != 200:
                raise ValueError(f"its host answered {response.status}")
            while len(data) <= IMAGE_BYTES and (block := response.read1(MIB)):
                data += block
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {_FETCH_SECONDS} s")
        return bytes(data)

    def _expand(self, tokens: list[int], files: list[bytes], max_len: int) -> Prompt:
        prompt, remaining, marker = Prompt([]), iter(files), self._vision.image_token
        for token in tokens:
            start = max(prompt.coordinates[-1][:3]) + 1 if prompt.coordinates else 0
            if token != marker:
                run, coordinates = [token], text_coordinates(start, 1)
            else:
                run, image = self._process(next(remaining))
                image.positions = [len(prompt.tokens) + i for i, t in enumerate(run) if t == marker]
                prompt.images.append(image)
                coordinates = [(start + i,) * 3 + (int(t == marker),) for i, t in enumerate(run)]
                if merge := self._vision.merge:
                    cells = (divmod(i, image.grid[1] // merge) for i in range(len(run)))
                    coordinates = [
                        (start, start + down, start + across, 1) for down, across in cells
                    ]
            prompt.tokens += run
            prompt.coordinates += coordinates
            if len(prompt.tokens) > max_len:  # so that no further image is processed in vain
                message = f"With its images the prompt is longer than the model's {max_len} tokens."
                raise ApiError(400, "context_length_exceeded", message, "messages")
        return prompt

    def _process(self, data: bytes) -> tuple[list[int], Image]:
        """Returns the tokens that stand for an image file, and its pixels."""
        picture, digest = self._decode(data), hashlib.sha256(data).digest()
        mask, grid = b"", []
        try:
            if merge := self._vision.merge:
                out = self._processor(images=[picture], **_RAW)
                pixels, (_, *grid) = out["pixel_values"], out["image_grid_thw"][0].tolist()
                run = [self._vision.image_token] * (len(pixels) // merge**2)
                sides = self._processor.patch_size**2
                sent = pixels.reshape(len(pixels), len(self._normalization), -1, sides)[:, :, 0]
            elif cell := self._vision.cell:
                out = self._processor(images=[picture], patch_size=cell, **_RAW)
                sent = pixels = out["pixel_values"]
                (down, across), (row_end, end) = pixels.shape[2:], self._row_ends
                run = [*[self._vision.image_token] * (across // cell), row_end] * (down // cell)
                run[-1] = end
            else:
                text = self._processor.image_token
                out = self._processor(text=text, images=[picture], add_special_tokens=False, **_RAW)
                sent = pixels = out["pixel_values"][0]
                run, mask = out["input_ids"][0].tolist(), _as_bytes(out["pixel_attention_mask"])
        except ValueError as error:  # such as an extreme ratio of its sides
            raise _bad(f"The model cannot take this image: {error}") from error
        shape = tuple(pixels.shape)
        return run, Image(digest, [], _as_bytes(sent), shape, mask, (*grid,), self._normalization)

    def _decode(self, data: bytes) -> pillow.Image:
        most = self._settings.max_image_pixels
        try:
            picture = pillow.open(io.BytesIO(data), formats=_FORMATS)  # reads only the header
            if picture.width * picture.height <= most:
                picture.load()
                return ImageOps.exif_transpose(picture)
        except pillow.DecompressionBombError:
            raise _bad(f"An image may have at most {most} pixels.") from None
        except Exception as error:  # each decoder has errors of its own
            raise _bad(f"An image is damaged, or is none of {', '.join(_FORMATS)}.") from error
        raise _bad(
            f"An image may have at most {most} pixels; this is {picture.width} by {picture.height}."
        )
