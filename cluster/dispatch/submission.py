"""This module packs one call's requests for the link, so that their size does not grow with `n`.

What a request shares with the one before it is sent once, and stage 0 shares it again. Pixels are
taken out and travel as they are, since encoding them would copy them all with the GIL held.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from lorafleet.replicas.messages import Request

_EMPTY: dict[str, Any] = {"prompt": [], "images": [], "coordinates": [], "prediction": []}
_EMPTY_SAMPLING: dict[str, Any] = {"logit_bias": {}, "grammar": None, "allowed": (), "banned": ()}


def pack(requests: Sequence[Request]) -> tuple[bytes, list[list[str]], list[bytes]]:
    """Returns the encoded requests, the fields that each repeats, and the images' pixels."""
    packed, repeated, pixels = [], [], []
    for before, request in zip([None, *requests], requests, strict=False):
        same: dict[str, Any] = {}
        same_sampling: dict[str, Any] = {}
        if before:
            same = _repeated(request, before, _EMPTY)
            same_sampling = _repeated(request.sampling, before.sampling, _EMPTY_SAMPLING)
            request = replace(request, sampling=replace(request.sampling, **same_sampling), **same)
        if request.images:
            pixels += [image.pixels for image in request.images]
            request = replace(request, images=[replace(i, pixels=b"") for i in request.images])
        packed.append(request)
        repeated.append([*same, *same_sampling])
    return msgspec.msgpack.encode(packed), repeated, pixels


def unpack(encoded: Any, repeated: list[list[str]], pixels: Sequence[Any]) -> list[Request]:
    """Returns the requests that `pack` was given."""
    requests = msgspec.msgpack.decode(encoded, type=list[Request])
    images = (image for request in requests for image in request.images)
    for image, data in zip(images, pixels, strict=False):
        image.pixels = data
    for i, names in enumerate(repeated):
        if names:
            before, request = requests[i - 1], requests[i]
            same = {name: getattr(before, name) for name in names if name in _EMPTY}
            sampled = {name: getattr(before.sampling, name) for name in names if name not in same}
            requests[i] = replace(request, sampling=replace(request.sampling, **sampled), **same)
    return requests


def _repeated(one: object, before: object, empty: dict[str, Any]) -> dict[str, Any]:
    return {
        name: nothing
        for name, nothing in empty.items()
        if (value := getattr(one, name)) and value is getattr(before, name)
    }
