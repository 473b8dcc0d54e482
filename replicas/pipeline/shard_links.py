"""The links within a stage. Its first shard speaks for it, and tells the others what to do."""

import threading
from collections.abc import Callable

import torch
from msgspec.structs import replace

from lorafleet.replicas.messages import Load, Loaded, Message, Step, Stop
from lorafleet.replicas.pipeline.links import Links
from lorafleet.replicas.pipeline.messenger import Delivery, Messenger

_Answer = Callable[[Loaded], None]


class ShardLinks:
    """A shard's collectives, and its messengers: the first has one to each of the others."""

    def __init__(self, links: Links, device: torch.device) -> None:
        """Joins the stage's other shards, and returns when all these links have been proven."""
        self._links, self.collectives = links, links.among_shards()
        self.leads, first = links.shard.index == 0, links.leaders[links.stage]
        self.messengers = []
        for other in range(first + 1, first + links.shard.count) if self.leads else [links.place]:
            down, up = links.one_way(first, other), links.one_way(other, first)
            ends = (up, down) if self.leads else (down, up)
            self.messengers.append(Messenger(*ends, device, "shard"))
        if self.leads:
            self.collectives.tell = self.send
        self._loading: dict[tuple[int, int | None], tuple[_Answer, list[Loaded]]] = {}
        self._lock = threading.Lock()

    def start(self, deliver: Callable[[Delivery | Exception], None]) -> None:
        """Starts the messengers. On the first shard, `deliver` gets only their errors."""

        def hear(item: Delivery | Exception) -> None:
            if isinstance(item, Exception):
                deliver(item)
            elif isinstance(item.message, Loaded):
                self._count(item.message)

        for messenger in self.messengers:
            messenger.start(hear if self.leads else deliver)

    def send(self, message: Message) -> None:
        if isinstance(message, Step):  # only the first shard samples and scores
            message = Step([replace(chunk, sample=None, targets=[]) for chunk in message.chunks])
        for messenger in self.messengers:
            messenger.send(message)

    def together(self, load: Load, answer: _Answer) -> _Answer:
        """Returns what takes the first shard's own answer to a load. `answer` gets the stage's."""
        with self._lock:  # an earlier load into the slot has been given up
            self._loading = {key: own for key, own in self._loading.items() if key[0] != load.slot}
            self._loading[load.slot, load.ticket] = answer, []
        return self._count

    def close(self) -> None:
        self.send(Stop())
        for messenger in self.messengers:
            messenger.join()

    def _count(self, loaded: Loaded) -> None:
        """Answers for the stage once every shard has. Each has checked its count of modules."""
        with self._lock:
            answer, parts = self._loading.get(key := (loaded.slot, loaded.ticket), (None, []))
            parts.append(loaded)
            if answer is None or len(parts) <= len(self.messengers):
                return
            del self._loading[key]
        failed = next((part for part in parts if part.failure), None)
        answer(
            failed
            or replace(
                max(parts, key=lambda part: part.modules),  # only one has the vision tower's
                from_host=all(part.from_host for part in parts),
                seconds=max(part.seconds for part in parts),
            )
        )
