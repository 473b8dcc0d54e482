"""Which adapter is in which slot. Stage 0 decides this for the whole pipeline."""

import itertools
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from lorafleet.replicas.messages import (
    AdapterRef,
    Failure,
    Fetch,
    Forget,
    Load,
    Loaded,
    Residency,
    SlotChange,
    load_timeout,
)

Bytes = tuple[int, ...]  # for each stage

HALF_LIFE = 32  # requests for each slot, after which a use of an adapter counts half


@dataclass(eq=False)
class Slot:
    """A place for one adapter, the same on every stage. A wide one also fits saved modules."""

    index: int
    wide: bool
    key: str | None = None
    leases: int = 0
    pinned: bool = False
    loaded_at: float = 0.0
    unconfirmed: int = 0  # stages that are still loading
    modules: dict[int, int] = field(default_factory=dict)  # by stage, as each counted them
    failure: Failure | None = None
    ticket: int = 0  # of its latest load
    sizes: Bytes = ()  # of its adapter
    weight: int = 1  # what holding it counts for, in fairness between tenants
    written: list[int] | None = None  # `modules` in order, once it is ready

    @property
    def ready(self) -> bool:
        return self.key is not None and not self.unconfirmed and not self.failure

    @property
    def idle(self) -> bool:
        """Whether no request holds it and no stage is loading it, so that it can be given away."""
        return not self.leases and not self.unconfirmed


class SlotTable:
    """Tracks the slots' contents and leases, and evicts the adapter with the fewest recent uses.

    It touches no weights: it leaves `orders` for the stages, and is told when they are done. Here
    any slot fits any adapter of its width. In a BytePool, slots share the bytes of `pools`.
    """

    def __init__(self, count: int, wide: int, stages: int, pools: Bytes = ()) -> None:
        self.slots = [Slot(i + 1, i < wide) for i in range(count)]  # 0 is the base's
        self.count, self.pools = count, pools
        self.orders: list[Load | Fetch | Forget] = []  # for the engine to pass to every stage
        self.news: deque[SlotChange] = deque(maxlen=1 << 16)  # for the routers; any thread may pop
        self.changes = self.hits = self.loads = self.evictions = 0
        self._stages = stages
        self._slot_of: dict[str, Slot] = {}
        self._forgetting: set[str] = set()
        self._uses: dict[str, float] = {}  # of evicted adapters too, for when they come back
        self._use, self._growth = 1.0, 2 ** (1 / (HALF_LIFE * max(count, 1)))

    def holds(self, key: str) -> bool:
        return key in self._slot_of

    def slot_of(self, key: str) -> Slot | None:
        return self._slot_of.get(key)

    def idle(self, closed: Collection[Slot] = ()) -> list[Slot]:
        """Returns the slots that a load could take now."""
        return [
            slot
            for slot in self.slots
            if not (slot.leases or slot.unconfirmed or slot.pinned or slot in closed)
        ]

    def weight(self, adapter: AdapterRef) -> int:
        return 1

    def can_hold(self, adapter: AdapterRef) -> bool:
        """Whether the adapter would fit if nothing else were resident."""
        return True

    def spare(self, idle: Iterable[Slot]) -> Bytes:
        """Returns the bytes that a load could have, if it may empty these slots."""
        return ()

    def lacking(self, adapter: AdapterRef, slots: Iterable[Slot], spare: Bytes = ()) -> Bytes:
        """Returns the bytes that an adapter needs beyond these slots' and `spare`, if any."""
        return ()

    def fewest(self, order: Iterable[Slot], lacks: Bytes) -> list[Slot]:
        """Takes slots in order until they make up for `lacks`, and returns those that it needs.

        That is at least one, and all of them if they are too few.
        """
        return [*itertools.islice(order, 1)]

    def make_way(self, waiting: Iterable[AdapterRef]) -> None:
        """Is shown the adapters that wait for a slot, so that no pin keeps one out for good."""

    def counters(self) -> dict[str, Any]:
        """Returns the fields of `Counters` that are about slots. Any thread may call it."""
        return self._fullest_pool() | {
            "pools": self.pools,
            "slots": self.count,
            "slots_filled": sum(slot.key is not None for slot in self.slots),
            "slots_leased": sum(not slot.idle for slot in self.slots),
            "slots_pinned": sum(slot.pinned for slot in self.slots),
            "leases": sum(slot.leases for slot in self.slots),
            "slot_hits": self.hits,
            "slot_loads": self.loads,
            "evictions": self.evictions,
        }

    def residency(self) -> Residency:
        """Any thread may call it. The `news` that follow bring the result up to date."""
        held = self._slot_of.copy().items()
        ready = {k: own for k, slot in held if (own := slot.written) is not None and slot.key == k}
        return Residency(ready, pinned=[key for key, slot in held if slot.pinned])

    def lease(
        self, adapter: AdapterRef, closed: Collection[Slot] = (), promised: Bytes = ()
    ) -> Slot | None:
        """Leases the adapter's slot, and orders a load into an idle one if it has none.

        The slot may still be loading. None means that the request must wait: all slots are busy or
        `closed`, or the bytes that are left are `promised` to others.
        """
        slot = self._slot_of.get(adapter.key)
        if slot and adapter.pinned and self._is_misplaced(slot, adapter, closed):
            self._clear(slot)  # it moves to a slot that it can keep
            slot = None
        if slot is None:
            if (slot := self._make_room(adapter, closed, promised)) is None:
                return None
            self.loads += 1
            self.evictions += slot.key is not None
            self._clear(slot)
            slot.key, slot.unconfirmed, slot.ticket = adapter.key, self._stages, self.loads
            self._slot_of[adapter.key] = slot
            self._load(slot, adapter)
        elif slot in closed:
            return None
        else:
            self.hits += 1
        slot.leases += 1
        if adapter.pinned and not slot.pinned:  # none unpins: two names may share content
            self.pin(adapter.key, True)
        self._count_use(adapter.key)
        return slot

    def release(self, slot: Slot) -> None:
        slot.leases -= 1
        self._settle(slot)

    def takeable(self, adapter: AdapterRef) -> list[Slot]:
        """Returns the slots that fit this adapter and are not pinned."""
        return [s for s in self.slots if not s.pinned and (s.wide or not adapter.wide)]

    def loss(self) -> float | None:
        """Returns the recent uses of the adapter that the next load would evict.

        None means that no slot is idle. Routers weigh pipelines by it, and any thread may ask.
        """
        worths = [self._worth(slot) for slot in self.idle()]
        return max(0, min(worths)) / self._use if worths else None

    def pin(self, key: str, pinned: bool) -> None:
        slot = self._slot_of.get(key)
        if slot and slot.pinned != pinned and (slot.pinned or self._may_pin(slot)):
            self._set_pin(slot, pinned)

    def demote(self, key: str) -> None:
        """Makes a superseded adapter the first to be evicted, unless it is used again."""
        self._uses.pop(key, None)

    def expects(self, loaded: Loaded) -> bool:
        """Whether this answers the slot's present load, and not one that was given up."""
        slot = self.slots[loaded.slot - 1]
        return slot.unconfirmed > 0 and loaded.ticket in (None, slot.ticket)

    def give_up(self, slot: Slot, seconds: float) -> list[int]:
        """Fails a load that is overdue, and returns the stages that have not answered.

        The slot can be reused at once, since a stage's loader lets no load write after the next.
        """
        silent = [stage for stage in range(self._stages) if stage not in slot.modules]
        slot.failure = slot.failure or load_timeout(silent[0], seconds)
        slot.unconfirmed = 0
        self._settle(slot)
        return silent

    def confirm(self, loaded: Loaded) -> Slot:
        slot = self.slots[loaded.slot - 1]
        slot.unconfirmed -= 1
        slot.modules[loaded.stage] = loaded.modules
        slot.failure = slot.failure or loaded.failure
        if slot.ready:
            slot.written = [count for _, count in sorted(slot.modules.items())]
            self._announce(slot)
        self.changes += 1
        self._settle(slot)
        return slot

    def forget(self, key: str) -> None:
        """Frees every copy of an adapter, as soon as no request holds it."""
        if slot := self._slot_of.get(key):
            self._forgetting.add(key)
            self._settle(slot)
        else:
            self.orders.append(Forget(key))

    def _make_room(
        self, adapter: AdapterRef, closed: Collection[Slot], promised: Bytes
    ) -> Slot | None:
        """Returns the slot that a load should take, if there is one."""
        idle = self._idle(adapter, closed)
        if adapter.pinned:
            idle = [slot for slot in idle if self._may_pin(slot)] or idle
        return min(idle, key=lambda slot: (self._worth(slot), slot.wide), default=None)

    def _load(self, slot: Slot, adapter: AdapterRef) -> None:
        slot.sizes = adapter.sizes
        self.orders.append(Load(slot.index, adapter, ticket=slot.ticket))

    def _is_misplaced(self, slot: Slot, adapter: AdapterRef, closed: Collection[Slot]) -> bool:
        """Whether it cannot be pinned where it is, and could be in some idle slot."""
        stuck = slot.idle and not self._may_pin(slot)
        return stuck and any(map(self._may_pin, self._idle(adapter, closed)))

    def _fullest_pool(self) -> dict[str, Any]:
        held = [(slot.sizes, slot.idle) for slot in self.slots if slot.sizes]
        stages = [
            {
                "pool_bytes": pool,
                "pool_filled": sum(sizes[stage] for sizes, _ in held),
                "pool_leased": sum(sizes[stage] for sizes, idle in held if not idle),
            }
            for stage, pool in enumerate(self.pools)
            if pool
        ]
        return max(stages, key=lambda own: own["pool_filled"] / own["pool_bytes"], default={})

    def _idle(self, adapter: AdapterRef, closed: Collection[Slot]) -> list[Slot]:
        return [slot for slot in self.idle(closed) if slot.wide or not adapter.wide]

    def _may_pin(self, slot: Slot) -> bool:
        """Whether every adapter would still fit in an unpinned slot, if this one were pinned."""
        return any(s is not slot and not s.pinned and s.wide >= slot.wide for s in self.slots)

    def _set_pin(self, slot: Slot, pinned: bool) -> None:
        slot.pinned = pinned
        self.changes += 1
        self._announce(slot)

    def _announce(self, slot: Slot) -> None:
        assert slot.key is not None
        self.news.append(SlotChange(slot.key, slot.written, slot.pinned))

    def _worth(self, slot: Slot) -> float:
        return self._uses.get(slot.key, 0) if slot.key else -1

    def _count_use(self, key: str) -> None:
        """Counts a use. Each counts for more than the last, which is how earlier ones fade."""
        self._uses[key] = self._uses.get(key, 0) + self._use
        self._use *= self._growth
        if self._use >= 4:
            kept = ((k, n) for k, n in self._uses.items() if n >= 0.25 or k in self._slot_of)
            self._uses = {k: n / self._use for k, n in kept}
            self._use = 1.0

    def _settle(self, slot: Slot) -> None:
        """Empties an idle slot whose load has failed or whose adapter is to be forgotten."""
        if slot.idle and slot.key and (slot.failure or slot.key in self._forgetting):
            self._forgetting.discard(slot.key)
            self.orders.append(Forget(slot.key))
            self._clear(slot)

    def _clear(self, slot: Slot) -> None:
        if slot.pinned:
            self._set_pin(slot, False)
        if slot.key:
            del self._slot_of[slot.key]
            self.news.append(SlotChange(slot.key))
        slot.key, slot.failure, slot.modules = None, None, {}
        slot.sizes, slot.written = (), None
        self.changes += 1
