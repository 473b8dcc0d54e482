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
from lorafleet.cluster.text.image_processors import PROCESSORS, Processed
from lorafleet.registry.errors import brief
from lorafleet.registry.limits import MIB
from lorafleet.registry.models.deployment import Deployment
from lorafleet.replicas.messages import Coordinates, Image, text_coordinates

IMAGE_BYTES = 10 * MIB
_FETCH_SECONDS = 10
_URL_CHARACTERS = 8192  # of one that is fetched
_BASE64_BLOCK = 1 << 18
# As in JPEG and GIF. Resizing takes memory by the length of a side, however thin the image is.
_LONGEST_SIDE = 65_535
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


def _as_bytes(values: Any) -> bytes:
    """Returns a tensor of whole numbers below 256, with a byte for each."""
    return np.ascontiguousarray(values.numpy(), np.uint8).tobytes()


class Images:
    """This class fetches, decodes and resizes images, with the base model's own image processor."""

    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        assert deployment.spec.vision is not None
        self._vision, self._settings = deployment.spec.vision, settings
        self._processor = PROCESSORS[self._vision.kind](deployment)

    def frame(self, text: str) -> str:
        """Adds to a chat template's text what the model's processor writes around each image."""
        return self._processor.frame(text)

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
                processed, image = self._process(next(remaining))
                run, coordinates = processed.run, self._processor.coordinates(processed, start)
                image.positions = [len(prompt.tokens) + i for i, t in enumerate(run) if t == marker]
                prompt.images.append(image)
            prompt.tokens += run
            prompt.coordinates += coordinates
            if len(prompt.tokens) > max_len:  # so that no further image is processed in vain
                message = f"With its images the prompt is longer than the model's {max_len} tokens."
                raise ApiError(400, "context_length_exceeded", message, "messages")
        return prompt

    def _process(self, data: bytes) -> tuple[Processed, Image]:
        """Returns what the processor makes of an image file, and that as it is sent to a stage."""
        picture = self._decode(data)
        if max(picture.size) > _LONGEST_SIDE:
            raise _bad(f"A side of an image may have at most {_LONGEST_SIDE} pixels.")
        try:
            out = self._processor.process(picture)
        except ValueError as error:  # such as an extreme ratio of its sides
            raise _bad(f"The model cannot take this image: {error}") from error
        return out, Image(
            hashlib.sha256(data).digest(),
            [],
            _as_bytes(out.pixels),
            out.shape or tuple(out.pixels.shape),
            b"" if out.mask is None else _as_bytes(out.mask),
            out.grid,
            self._processor.normalization,
        )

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
