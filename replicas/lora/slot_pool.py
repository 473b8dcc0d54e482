"""A stage's slots on its device. A slot is a run of one arena, and takes a share in one copy."""

import enum
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lorafleet.kernels import layout
from lorafleet.registry import limits
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import HEAD, SCORE, Site
from lorafleet.registry.planning.packed import PackedSite, Part, part_bytes, part_dtype, part_shapes
from lorafleet.replicas.lora.gpu_copy import Copy
from lorafleet.replicas.lora.host_cache import AdapterShare, BadShare

_COLUMNS: dict[Part, int] = {
    "a": layout.A,
    "b": layout.B,
    "gain": layout.GAIN,
    "shift": layout.SHIFT,
    "weight": layout.WEIGHT,
    "rows": layout.ROWS,
    "index": layout.INDEX,
}


class Mode(enum.IntEnum):
    """Which kernels the layers need. A step runs in the highest mode among its slots."""

    BASE = 0
    ATTENTION = 1  # LoRA in attention alone: the feed-forward blocks run as the base's
    LORA = 2
    EXTENDED = 3  # gains, shifts or saved norms


def _needs(site: Site, part: Part) -> Mode:
    """Returns the lowest mode whose kernels apply this tensor of a site."""
    # The embedding's kernel reads every part in any mode, and the others run outside the graphs.
    if site.kind in ("embedding", "head") or site.tower:
        return Mode.BASE
    if part not in ("a", "b"):
        return Mode.EXTENDED
    return Mode.ATTENTION if site.in_attention else Mode.LORA


@dataclass
class Contents:
    """What the adapter in a slot adapts, from which a step knows which kernels to launch."""

    mode: Mode = Mode.BASE
    touched: int = 0  # a bit for each of the pool's sites
    # By path, the parts of the sites that run outside the graphs: heads, and the vision tower.
    eager: dict[str, dict[Part, torch.Tensor]] = field(default_factory=dict)
    vocab: int = 0  # of the whole adapter
    nbytes: int = 0  # of the slot that it fills


@dataclass
class _Map:
    """Where a share's tensors lie within it. It is worked out once, and serves for any slot."""

    table: np.ndarray  # with offsets in bytes, from the start of the share
    mode: Mode = Mode.BASE
    touched: int = 0
    eager: list[tuple[PackedSite, int]] = field(default_factory=list)  # each with its offset


def slot_sizes(deployment: Deployment, layers: range, slots: int) -> list[int]:
    """Returns each slot's bytes. The first few are wide: they fit a saved head and embedding."""
    vocab = deployment.spec.vocab + deployment.extra_vocab

    def room(site: Site | None, rows: int) -> int:
        if site is None or site.layer not in layers:
            return 0
        shapes = part_shapes(site, deployment.max_rank, vocab, rows, site.halves)
        return sum(
            part_bytes(part, shape, deployment.dtype)
            for part, shape in shapes.items()
            if not (part == "weight" and site.is_end)
        )

    def size(wide: bool) -> int:
        # Trainable rows are never more than a whole weight, and are folded into a saved one.
        rows = vocab if wide else limits.TOKEN_ROWS
        # A classifier has nothing on the head, so its score takes that room.
        lacking = room(deployment.score, limits.LABELS) - room(deployment.served.get(HEAD), rows)
        return sum(room(site, rows) for site in deployment.served.values()) + max(0, lacking)

    wide = min(slots, deployment.saved_module_slots)
    return [size(wide=True)] * wide + [size(wide=False)] * (slots - wide)


class SlotPool:
    """Owns a stage's arena of slots, and the table by which kernels find each site's tensors."""

    def __init__(
        self, deployment: Deployment, layers: range, slots: int, device: torch.device
    ) -> None:
        self.sites: list[Site] = [s for s in deployment.sites.values() if s.layer in layers]
        self.index = {site.path: i for i, site in enumerate(self.sites)}
        self.contents = [Contents() for _ in range(slots + 1)]
        served = [site for site in self.sites if slots and site.path in deployment.served]
        needed = {_needs(site, part) for site in served for part in part_shapes(site, 1, 1, 1, 1)}
        self.modes = sorted({Mode.BASE, *needed})  # that a step can be in
        self._dtype = deployment.dtype
        self._starts = [0, 0, *itertools.accumulate(slot_sizes(deployment, layers, slots))]
        self._arena = torch.empty(self._starts[-1] + 256, dtype=torch.uint8, device=device)
        self._empty = torch.full((len(self.sites), layout.COLUMNS), layout.ABSENT)
        self._empty[:, : layout.A] = 0
        self._maps: WeakKeyDictionary[AdapterShare, _Map] = WeakKeyDictionary()
        self.view = layout.Pool(
            self._arena.view(self._dtype),
            self._arena.view(torch.float32),
            self._arena.view(torch.int32),
            self._empty.repeat(slots + 1, 1, 1).to(device),
            deployment.max_rank,
        )

    def bits(self, wanted: Callable[[Site], object]) -> int:
        """Returns a mask with a bit set for each wanted site, to match `Contents.touched`."""
        return sum(1 << place for place, site in enumerate(self.sites) if wanted(site))

    def fill(self, slot: int, share: AdapterShare, copy: Copy = torch.Tensor.copy_) -> int:
        """Writes a share into a slot, and returns how many modules it wrote.

        No step in flight may use the slot.
        """
        start = self._starts[slot]
        if len(share.data) > self._starts[slot + 1] - start:
            raise BadShare("it is larger than its slot")
        copy(self._arena[start : start + len(share.data)], share.data)
        if (mapped := self._maps.get(share)) is None:
            mapped = self._maps[share] = self._map(share)
        table, contents = mapped.table.copy(), Contents(mapped.mode, mapped.touched)
        contents.vocab, contents.nbytes = share.vocab, len(share.data)
        for part, column in _COLUMNS.items():
            offsets, size = table[:, column], part_dtype(part, self._dtype).itemsize
            table[:, column] = np.where(
                offsets == layout.ABSENT, offsets, (start + offsets) // size
            )
        for stored, offset in mapped.eager:
            parts = contents.eager[stored.path] = {}
            for part, placed in stored.parts.items():
                values = self._arena[start + offset + placed.offset :]
                values = values.view(part_dtype(part, self._dtype))
                parts[part] = values[: math.prod(placed.shape)].view(placed.shape)
        self.view.table[slot].copy_(torch.from_numpy(table))
        self.contents[slot] = contents
        in_table = int((table[:, layout.A :] != layout.ABSENT).any(1).sum())
        return in_table + (SCORE in contents.eager)

    def _map(self, share: AdapterShare) -> _Map:
        mapped = _Map(self._empty.numpy().copy())
        for stored in share.sites:
            offset = stored.offset - share.sites[0].offset
            if stored.path == SCORE:  # no kernel reads it
                mapped.eager.append((stored, offset))
                continue
            place = self.index[stored.path]
            site, entry = self.sites[place], mapped.table[place]
            mapped.touched |= 1 << place
            entry[layout.RANK], entry[layout.SPLIT] = stored.rank, stored.split
            for part, placed in stored.parts.items():
                entry[_COLUMNS[part]] = offset + placed.offset
                mapped.mode = max(mapped.mode, _needs(site, part))
            if site.kind == "head" or site.tower:
                mapped.eager.append((stored, offset))
        return mapped
