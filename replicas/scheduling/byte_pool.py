"""A table of slots in which each adapter takes its own size, of a pool that every stage has.

Stage 0 counts only bytes. A stage moves its slots together when its holes are too small, so an
adapter fits whenever enough bytes are free.
"""

import math
import operator
from collections.abc import Collection, Iterable

from lorafleet.replicas.messages import AdapterRef, Load
from lorafleet.replicas.scheduling.slot_table import HALF_LIFE, Bytes, Slot, SlotTable

_WHOLE = 1 << 24  # the weight of a whole pool


class BytePool(SlotTable):
    """It evicts the adapters with the fewest recent uses for their size.

    Pins may take half of a pool. They give way while a waiting adapter would not fit beside them.
    """

    def __init__(self, count: int, pools: Bytes) -> None:
        """`count` is the most that may be resident. Slots are made as they are needed."""
        super().__init__(0, 0, len(pools), pools)
        self.count, self._free = count, pools
        self._emptied: list[int] = []  # since the last load
        self._pinned, self._pins = (0,) * len(pools), 0  # their bytes, and their count
        self._awaited: Bytes = ()  # the most that any waiting adapter needs of each stage
        self._add_slot()

    def weight(self, adapter: AdapterRef) -> int:
        """Returns its largest part of any stage's pool, or of the slots."""
        parts = (size / pool for size, pool in zip(adapter.sizes, self.pools, strict=False) if size)
        return math.ceil(_WHOLE * max([1 / self.count, *parts]))

    def can_hold(self, adapter: AdapterRef) -> bool:
        return all(map(operator.le, adapter.sizes, self.pools))

    def spare(self, idle: Iterable[Slot]) -> Bytes:
        return _total(self._free, idle)

    def lacking(self, adapter: AdapterRef, slots: Iterable[Slot], spare: Bytes = ()) -> Bytes:
        has = _total(tuple(max(0, own) for own in spare) or (0,) * len(self.pools), slots)
        lacks = tuple(max(0, size - own) for size, own in zip(adapter.sizes, has, strict=False))
        return lacks if any(lacks) else ()

    def fewest(self, order: Iterable[Slot], lacks: Bytes) -> list[Slot]:
        lacks, taken = lacks or (0,) * len(self.pools), []
        for slot in order:
            taken.append(slot)
            if max(lacks := tuple(map(operator.sub, lacks, slot.sizes))) <= 0:
                break
        needed = taken[-1:]
        for slot in taken[-2::-1]:  # a large one may have made it needless
            if max(without := tuple(map(operator.add, lacks, slot.sizes))) <= 0:
                lacks = without
            else:
                needed.append(slot)
        return needed[::-1]

    def make_way(self, waiting: Iterable[AdapterRef]) -> None:
        if not (self._pins or self._awaited):
            return
        absent = (own.sizes for own in waiting if own.sizes and not self.holds(own.key))
        self._awaited = tuple(map(max, zip(*absent, strict=True)))
        if any(excess > 0 for excess in self._excess(self._pinned)):
            pinned = self._cheapest_first(slot for slot in self.slots if slot.pinned)
            for slot in self.fewest(pinned, self._excess(self._pinned)):
                self._set_pin(slot, False)

    def loss(self) -> float | None:
        """An empty slot counts only while the free bytes would hold an adapter of the mean size."""
        idle, filled = self.idle(), len(self._slot_of)
        roomy = all(
            free * (filled + 1) >= pool for free, pool in zip(self._free, self.pools, strict=True)
        )
        worths = [self._worth(slot) for slot in idle if slot.key or roomy]
        return max(0, min(worths)) / self._use if worths else None

    def _make_room(
        self, adapter: AdapterRef, closed: Collection[Slot], promised: Bytes
    ) -> Slot | None:
        idle = self.idle(closed)
        free = tuple(map(operator.sub, self._free, promised or (0,) * len(self.pools)))
        lacks = tuple(size and size - own for size, own in zip(adapter.sizes, free, strict=False))
        if max(lacks, default=0) <= 0 and (empty := next((s for s in idle if not s.key), None)):
            return empty
        victims = self.fewest(self._cheapest_first(slot for slot in idle if slot.key), lacks)
        if not victims or self.lacking(adapter, (), _total(free, victims)):
            return None
        for slot in victims[1:]:
            self.evictions += 1
            self._clear(slot)
        return victims[0]

    def _cheapest_first(self, slots: Iterable[Slot]) -> list[Slot]:
        return sorted(slots, key=lambda slot: self._worth(slot) / slot.weight)

    def _load(self, slot: Slot, adapter: AdapterRef) -> None:
        slot.sizes, slot.weight = adapter.sizes or (0,) * len(self.pools), self.weight(adapter)
        self._free = tuple(map(operator.sub, self._free, slot.sizes))
        self.orders.append(Load(slot.index, adapter, ticket=slot.ticket, emptied=(*self._emptied,)))
        self._emptied.clear()
        if len(self._slot_of) == len(self.slots):
            self._add_slot()

    def _clear(self, slot: Slot) -> None:
        if slot.key:
            self._free = _total(self._free, [slot])
            self._emptied.append(slot.index)
        super()._clear(slot)

    def _add_slot(self) -> None:
        if len(self.slots) < self.count:
            self.slots.append(Slot(len(self.slots) + 1, wide=True))
            self._growth = 2 ** (1 / (HALF_LIFE * len(self.slots)))

    def _is_misplaced(self, slot: Slot, adapter: AdapterRef, closed: Collection[Slot]) -> bool:
        return False

    def _may_pin(self, slot: Slot) -> bool:
        pinned = _total(self._pinned, [slot])
        half = all(2 * size <= pool for size, pool in zip(pinned, self.pools, strict=True))
        return half and self._pins + 1 < self.count and max(self._excess(pinned), default=0) <= 0

    def _set_pin(self, slot: Slot, pinned: bool) -> None:
        self._pinned = tuple(
            map(operator.add if pinned else operator.sub, self._pinned, slot.sizes)
        )
        self._pins += 1 if pinned else -1
        super()._set_pin(slot, pinned)

    def _excess(self, pinned: Bytes) -> Bytes:
        """Returns by how much a waiting adapter would overfill each pool, beside these bytes."""
        stages = zip(self._awaited, pinned, self.pools, strict=False)
        return tuple(awaited + own - pool for awaited, own, pool in stages)


def _total(start: Bytes, slots: Iterable[Slot]) -> Bytes:
    return tuple(map(sum, zip(start, *(slot.sizes for slot in slots if slot.sizes), strict=True)))
