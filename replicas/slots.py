"""Which adapter is in which slot. Stage 0 decides this for the whole pipeline."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from lorafleet.replicas.messages import AdapterRef, Failure, Forget, Load, Loaded


@dataclass(eq=False)
class Slot:
    index: int
    wide: bool
    key: str | None = None
    leases: int = 0
    last_used: int = 0
    unconfirmed: int = 0  # stages that are still loading
    modules: dict[int, int] = field(default_factory=dict)  # by stage, as each counted them
    failure: Failure | None = None

    @property
    def ready(self) -> bool:
        return self.key is not None and not self.unconfirmed and not self.failure

    @property
    def idle(self) -> bool:
        return not self.leases and not self.unconfirmed


class SlotTable:
    def __init__(self, count: int, wide: int, stages: int) -> None:
        self.slots = [Slot(i + 1, i < wide) for i in range(count)]  # 0 is the base's
        self.orders: list[Load | Forget] = []  # for the engine to pass to every stage
        self.changes = 0
        self._stages = stages
        self._slot_of: dict[str, Slot] = {}
        self._forgetting: set[str] = set()
        self._clock = itertools.count(1)

    def lease(self, adapter: AdapterRef, closed: Collection[Slot] = ()) -> Slot | None:
        """The adapter's slot, which may still be loading. None if it has to wait for one."""
        slot = self._slot_of.get(adapter.key)
        if slot is None:
            idle = [slot for slot in self._fitting(adapter) if slot.idle and slot not in closed]
            if not idle:
                return None
            slot = min(idle, key=lambda slot: (slot.last_used, slot.wide))
            self._clear(slot)
            slot.key, slot.unconfirmed = adapter.key, self._stages
            self._slot_of[adapter.key] = slot
            self.orders.append(Load(slot.index, adapter))
        elif slot in closed:
            return None
        slot.leases += 1
        slot.last_used = next(self._clock)
        return slot

    def release(self, slot: Slot) -> None:
        slot.leases -= 1
        slot.last_used = next(self._clock)
        self._settle(slot)

    def to_drain(self, adapter: AdapterRef, closed: Collection[Slot]) -> Slot | None:
        """The slot that would soonest be free for this adapter, if it took no more requests."""
        if adapter.key in self._slot_of:
            return None
        others = (slot for slot in self._fitting(adapter) if slot not in closed)
        return min(others, key=lambda slot: (slot.leases, slot.last_used), default=None)

    def confirm(self, loaded: Loaded) -> Slot:
        slot = self.slots[loaded.slot - 1]
        slot.unconfirmed -= 1
        slot.modules[loaded.stage] = loaded.modules
        slot.failure = slot.failure or loaded.failure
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

    def _fitting(self, adapter: AdapterRef) -> list[Slot]:
        return [slot for slot in self.slots if slot.wide or not adapter.wide]

    def _settle(self, slot: Slot) -> None:
        if slot.idle and slot.key and (slot.failure or slot.key in self._forgetting):
            self._forgetting.discard(slot.key)
            self.orders.append(Forget(slot.key))
            self._clear(slot)

    def _clear(self, slot: Slot) -> None:
        if slot.key:
            del self._slot_of[slot.key]
        slot.key, slot.failure, slot.modules, slot.last_used = None, None, {}, 0
        self.changes += 1
