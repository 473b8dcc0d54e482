"""The image on which stage 0 measures its vision tower."""

import math

from PIL import Image as pillow

from lorafleet.cluster.text.image_processors import PROCESSORS
from lorafleet.registry.models.deployment import Deployment
from lorafleet.replicas.messages import Image


def largest_image(deployment: Deployment, pixels: int) -> Image | None:
    """Returns a black square of so many pixels as a router would send it, if the base can see."""
    if (vision := deployment.spec.vision) is None:
        return None
    processor, side = PROCESSORS[vision.kind](deployment), math.isqrt(pixels)
    out = processor.process(pillow.new("RGB", (side, side)))
    mask = b"" if out.mask is None else b"\x01" * out.mask.numel()
    shape = out.shape or tuple(out.pixels.shape)
    return Image(b"", [], bytes(out.pixels.numel()), shape, mask, out.grid, processor.normalization)
