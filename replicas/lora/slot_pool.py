"""A stage's slots on its device. A slot is a run of one arena, and takes a share in one copy."""

import contextlib
import enum
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from cachetools import LRUCache

from lorafleet.kernels import layout
from lorafleet.registry import limits
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import HEAD, SCORE, Site
from lorafleet.registry.planning.packed import PackedSite, Part, part_bytes, part_dtype, part_shapes
from lorafleet.replicas.lora.extents import Extents
from lorafleet.replicas.lora.gpu_copy import Copy
from lorafleet.replicas.lora.host_cache import ARRANGEMENTS, AdapterShare, BadShare

_MOVED_AT_ONCE = 64 * limits.MIB
_WRITE_SECONDS = 30.0  # that a move waits for loaders, which take milliseconds unless they hang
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
    """Where a share's tensors lie within it, which holds for any share that is arranged alike."""

    table: np.ndarray  # with offsets in bytes, from the start of the share
    mode: Mode = Mode.BASE
    touched: int = 0
    eager: list[tuple[PackedSite, int]] = field(default_factory=list)  # each with its offset
    vocab: int = 0
    nbytes: int = 0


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


def table_bytes(deployment: Deployment, layers: range, slots: int) -> int:
    """Returns the size of the kernels' table for so many slots."""
    sites = sum(site.layer in layers for site in deployment.sites.values())
    return (slots + 1) * sites * layout.COLUMNS * torch.int64.itemsize


class SlotPool:
    """Owns a stage's arena of slots, and the table by which kernels find each site's tensors.

    With `nbytes`, the slots share so many, and each is given its own by `reserve`. Without, every
    slot has room for the largest adapter.
    """

    def __init__(
        self,
        deployment: Deployment,
        layers: range,
        slots: int,
        device: torch.device,
        nbytes: int | None = None,
    ) -> None:
        self.sites: list[Site] = [s for s in deployment.sites.values() if s.layer in layers]
        self.index = {site.path: i for i, site in enumerate(self.sites)}
        self.contents = [Contents() for _ in range(slots + 1)]
        served = [site for site in self.sites if slots and site.path in deployment.served]
        needed = {_needs(site, part) for site in served for part in part_shapes(site, 1, 1, 1, 1)}
        self.modes = sorted({Mode.BASE, *needed})  # that a step can be in
        self._dtype = deployment.dtype
        fixed = slot_sizes(deployment, layers, slots) if nbytes is None else []
        self.nbytes, self._by_bytes = sum(fixed) if nbytes is None else nbytes, nbytes is not None
        self._extents = Extents(self.nbytes)
        borders = itertools.pairwise([0, *itertools.accumulate(fixed)])
        self._extents.of |= {slot: range(*pair) for slot, pair in enumerate(borders, 1)}
        self._placed: dict[int, tuple[_Map, range]] = {}  # by slot, the share that was written
        self._writes: dict[int, range] = {}  # by slot, those that loaders are making now
        self._turn = threading.Condition()  # for those three
        self._moving = False
        self._arena = torch.empty(self.nbytes + 256, dtype=torch.uint8, device=device)
        self._empty = torch.full((len(self.sites), layout.COLUMNS), layout.ABSENT)
        self._empty[:, : layout.A] = 0
        self._maps: LRUCache[bytes, _Map] = LRUCache(ARRANGEMENTS)
        self._mapping = threading.Lock()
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

    def reserve(self, slot: int, nbytes: int, emptied: Iterable[int] = ()) -> None:
        """Frees the `emptied` slots' bytes, and gives a slot its own. Only the stage's thread may.

        If the free bytes lie in holes that are all too small, it moves other slots together. That
        goes between two steps on their own stream, so a slot may move while requests use it.
        """
        if not self._by_bytes:
            return
        with self._turn:
            for own in (slot, *emptied):
                self._extents.free(own)
                self._placed.pop(own, None)
            if not (moved := self._extents.place(slot, nbytes)):
                return
            self._moving = True
            try:
                if not self._turn.wait_for(lambda: not self._writes, _WRITE_SECONDS):
                    raise RuntimeError("A load has been writing into the pool for too long.")
                for own, old in moved:
                    self._move(own, old)
                if self._arena.is_cuda:  # loaders write into the bytes just left, on their stream
                    torch.cuda.current_stream(self._arena.device).synchronize()
            finally:
                self._moving = False
                self._turn.notify_all()

    @contextlib.contextmanager
    def writing(self, slot: int) -> Iterator[None]:
        """Keeps moves and other loads off a slot's bytes. A slot has one loader at a time."""

        def is_clear() -> bool:
            own, others = self._extents.of.get(slot, range(0)), self._writes.values()
            overlaps = (max(own.start, run.start) < min(own.stop, run.stop) for run in others)
            return not (self._moving or any(overlaps))

        with self._turn:
            self._turn.wait_for(is_clear)
            self._writes[slot] = self._extents.of.get(slot, range(0))
        try:
            yield
        finally:
            with self._turn:
                del self._writes[slot]
                self._turn.notify_all()

    def fill(self, slot: int, share: AdapterShare, copy: Copy = torch.Tensor.copy_) -> int:
        """Writes a share into a slot, and returns how many modules it wrote.

        No step in flight may use the slot.
        """
        extent = self._writes[slot] if slot in self._writes else self._extents.of[slot]
        if len(share.data) > len(extent):
            raise BadShare("it is larger than its slot")
        copy(self._arena[extent.start : extent.start + len(share.data)], share.data)
        with self._mapping:
            if (mapped := self._maps.get(share.arrangement)) is None:
                mapped = self._maps[share.arrangement] = self._map(share)
        self._placed[slot] = mapped, extent
        return self._point_at(slot, mapped, extent.start)

    def _move(self, slot: int, old: range) -> None:
        """Moves a slot's bytes down to its new extent, a piece at a time as the two may overlap."""
        mapped, written = self._placed.get(slot, (None, None))
        if mapped is None or written != old:  # its load has yet to write
            return
        self._placed[slot] = mapped, self._extents.of[slot]
        start = self._extents.of[slot].start
        for at in range(0, mapped.nbytes, _MOVED_AT_ONCE):
            piece = self._arena[old.start + at :][: min(_MOVED_AT_ONCE, mapped.nbytes - at)]
            overlaps = old.start - start < len(piece)
            self._arena[start + at :][: len(piece)].copy_(piece.clone() if overlaps else piece)
        self._point_at(slot, mapped, start)

    def _point_at(self, slot: int, mapped: _Map, start: int) -> int:
        """Tells the kernels that a slot's share lies at `start`, and counts its modules."""
        table = mapped.table.copy()
        contents = Contents(mapped.mode, mapped.touched, {}, mapped.vocab, mapped.nbytes)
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
        in_table = int((table[:, layout.A :] != layout.ABSENT).any(1).sum())
        self.view.table[slot].copy_(torch.from_numpy(table))  # which waits for the share's copy
        self.contents[slot] = contents
        return in_table + (SCORE in contents.eager)

    def _map(self, share: AdapterShare) -> _Map:
        mapped = _Map(self._empty.numpy().copy(), vocab=share.vocab, nbytes=len(share.data))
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
