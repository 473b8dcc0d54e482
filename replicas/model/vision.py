"""The vision tower and connector, on stage 0: transformers' modules, with adapters hooked in."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import Site
from lorafleet.registry.models.vision import skeleton
from lorafleet.registry.planning.packed import Part
from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import Image
from lorafleet.replicas.model.image_encoders import ENCODERS, unpack


class VisionTower:
    """Turns images into embeddings. It runs outside the CUDA graphs, one image at a time."""

    def __init__(self, deployment: Deployment, pool: SlotPool) -> None:
        from transformers import AutoConfig

        assert deployment.spec.vision is not None
        self._vision, self._pool = deployment.spec.vision, pool
        self._device, self._dtype = pool.view.table.device, deployment.dtype
        self._parts: dict[str, dict[Part, Tensor]] = {}  # of the slot whose image is being encoded
        config = AutoConfig.from_pretrained(deployment.files.folder())
        self._model = model = skeleton(config)
        for path in self._vision.towers:
            empty = model.get_submodule(path)
            if dict(empty.named_buffers()).keys() - empty.state_dict().keys():
                with self._device:  # buffers that are not stored get their values this way
                    model.set_submodule(path, type(empty)(empty.config))
        for name, _ in self._vision.shapes:
            stored = deployment.base.read(name, self._device).to(self._dtype)
            path, _, leaf = name.rpartition(".")
            model.get_submodule(path).load_state_dict({leaf: stored}, strict=False, assign=True)
        model.eval()
        for site in deployment.served.values():
            if site.tower:
                model.get_submodule(site.path).register_forward_hook(partial(self._adapt, site))

    def encode(self, image: Image, slot: int) -> Tensor:
        """Returns [the image's tokens, 1 + deep layers, hidden], under the adapter in `slot`."""
        self._parts = self._pool.contents[slot].eager
        encode = ENCODERS[self._vision.kind]
        return encode(self._model.model, pixel_values(image, self._device), image, self._dtype)

    def _adapt(self, site: Site, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """A forward hook that applies the current adapter to one module's output."""
        if not (parts := self._parts.get(site.path)):
            return output
        if "weight" in parts:
            own, module.weight.data = module.weight.data, parts["weight"]
            try:
                output = module.forward(*inputs)
            finally:
                module.weight.data = own
        y = (output.movedim(1, -1) if site.patch else output).float()
        if "a" in parts and site.patch:
            convolve = functional.conv2d if len(site.patch) == 3 else functional.conv3d
            low = convolve(
                inputs[0], parts["a"].view(-1, *site.patch), None, module.stride, module.padding
            )
            y = y + low.movedim(1, -1) @ parts["b"]
        elif "a" in parts:
            y = y + functional.linear(inputs[0], parts["a"]) @ parts["b"]
        y = (y * parts.get("gain", 1) + parts.get("shift", 0)).to(output.dtype)
        return y.movedim(-1, 1) if site.patch else y


def pixel_values(image: Image, device: torch.device) -> Tensor:
    """Returns the float32 values that the model's image processor gives for an image."""
    if not image.normalization:
        return unpack(image.pixels, torch.float32).view(image.shape).to(device)
    rows, colours = image.shape[0], len(image.normalization)
    gain, shift = torch.tensor(image.normalization, device=device).T[:, :, None, None]
    values: Tensor = (
        unpack(image.pixels, torch.uint8).to(device).view(rows, colours, 1, -1) * gain + shift
    )
    if image.mask:  # padding is zero after normalization
        values *= unpack(image.mask, torch.bool).to(device).view(rows, 1, 1, -1)
    frames = math.prod(image.shape) // values.numel()
    return values.expand(-1, -1, frames, -1).reshape(image.shape)
