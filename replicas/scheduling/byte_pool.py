"""A table of slots in which each adapter takes its own size, of a pool that every stage has.

Stage 0 counts only bytes. A stage moves its slots together when its holes are too small, so an
adapter fits whenever enough bytes are free.
"""

import bisect
import math
import operator
from collections.abc import Collection, Iterable

from lorafleet.replicas.messages import AdapterRef, Load
from lorafleet.replicas.scheduling.slot_table import HALF_LIFE, Bytes, Slot, SlotTable

_WHOLE = 1 << 24  # the weight of a whole pool
_RECONSIDERED = 16  # of the adapters that a load would evict


class BytePool(SlotTable):
    """It evicts the adapters with the fewest recent uses for their size.

    Pins may take half of a pool. They give way while an adapter waits that needs more than half.
    """

    def __init__(self, count: int, pools: Bytes) -> None:
        """`count` is the most that may be resident. Slots are made as they are needed."""
        super().__init__(0, 0, len(pools), pools)
        self.count, self._free = count, pools
        self._emptied: list[int] = []  # since the last load
        self._giving_way = False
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

    def make_way(self, waiting: Iterable[AdapterRef]) -> None:
        pinned = [slot.key for slot in self.slots if slot.pinned and slot.key]
        if pinned or self._giving_way:
            absent = (adapter for adapter in waiting if not self.holds(adapter.key))
            self._giving_way = not all(self._fits_half(adapter.sizes) for adapter in absent)
        for key in pinned if self._giving_way else ():
            self.pin(key, False)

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
        empty = next((slot for slot in idle if not slot.key), None)

        def suffice(victims: list[Slot]) -> bool:
            return bool(empty or victims) and not self.lacking(adapter, (), _total(free, victims))

        victims: list[Slot] = []
        if not suffice(victims):
            held = (slot for slot in idle if slot.key)
            if not suffice(order := sorted(held, key=lambda s: self._worth(s) / s.weight)):
                return None
            victims = order[
                : bisect.bisect_left(range(len(order)), True, key=lambda n: suffice(order[:n]))
            ]
            for slot in victims[-2::-1][:_RECONSIDERED]:  # a large one may have made it needless
                if suffice(fewer := [other for other in victims if other is not slot]):
                    victims = fewer
        for slot in victims[1:]:
            self.evictions += 1
            self._clear(slot)
        return victims[0] if victims else empty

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
        pinned = [other for other in self.slots if other.pinned and other is not slot]
        room = len(pinned) + 1 < self.count and self._fits_half(_total(slot.sizes, pinned))
        return room and not self._giving_way

    def _fits_half(self, sizes: Bytes) -> bool:
        return all(2 * size <= pool for size, pool in zip(sizes, self.pools, strict=False))


def _total(start: Bytes, slots: Iterable[Slot]) -> Bytes:
    return tuple(map(sum, zip(start, *(slot.sizes for slot in slots if slot.sizes), strict=True)))
