"""A pipeline's stages as a ring: each sends to the next, and the last back to stage 0.

Messages travel over gloo. Hidden states go with them, unless NCCL carries them. Of a stage's
shards, only the first is in the ring.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from lorafleet.replicas.messages import Step, StepResult
from lorafleet.replicas.pipeline.links import JOIN_TIMEOUT, Links
from lorafleet.replicas.pipeline.messenger import Delivery, Messenger
from lorafleet.replicas.transfers import Pending

__all__ = ["JOIN_TIMEOUT", "Delivery", "Ring"]


class Ring(Messenger):
    """One stage's links to its two neighbours."""

    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        size: int,
        host: str,
        device: torch.device,
        links: Links | None = None,
    ) -> None:
        """Joins both neighbours, and returns when its links to them have been proven.

        `host` is this stage's own address. Without `links`, it makes those of unsharded stages.
        """
        self._links = links = links or Links(store, rank, size, host, device)
        gloo: dict[bool, Any] = {}  # by whether this stage is the sending end
        self._nccl: dict[bool, Any] = {}
        for link in sorted({(rank - 1) % size, rank}):
            ends = links.leaders[link], links.leaders[(link + 1) % size]
            gloo[link == rank] = links.one_way(*ends)
            if link < size - 1 and links.uses_nccl(ends):
                self._nccl[link == rank] = links.one_way(*ends, nccl=True)
        self._receiving = torch.cuda.Stream(device) if False in self._nccl else None
        super().__init__(gloo[False], gloo[True], device, "stage")

    def send_result(self, result: Pending[StepResult]) -> None:
        self._outbox.put(Pending(self._device, lambda: Delivery(result.wait())))

    def send_step(self, step: Step, hidden: Tensor) -> None:
        if nccl := self._nccl.get(True):
            self.send(step)
            nccl.send([hidden.clone()], 1, 0)
        else:
            copy = hidden.to("cpu", non_blocking=True, copy=True)
            self._outbox.put(Pending(self._device, lambda: Delivery(step, copy)))

    def hidden_of(self, delivery: Delivery, width: int, dtype: torch.dtype) -> Tensor:
        """Returns a step's incoming hidden states. Call it once for each step, in order."""
        if delivery.hidden is not None:
            return delivery.hidden.view(dtype).view(-1, width)
        assert isinstance(delivery.message, Step)
        rows = sum(len(chunk.tokens) for chunk in delivery.message.chunks)
        # NCCL first waits for the current stream, so on the steps' own it would wait for the last.
        with torch.cuda.stream(self._receiving):
            hidden = torch.empty((rows, width), dtype=dtype, device=self._device)
            arriving = self._nccl[False].recv([hidden], 0, 0)
        arriving.wait()
        hidden.record_stream(torch.cuda.current_stream(self._device))
        return hidden
