"""A pipeline's stages as a ring: each sends to the next, and the last back to stage 0.

Messages travel over gloo. Hidden states go with them, except between different GPUs, where NCCL
carries them.
"""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d  # groups apart from the global one

from lorafleet.replicas.messages import Message, Step, StepResult, Stop
from lorafleet.replicas.transfers import Pending

JOIN_TIMEOUT = timedelta(minutes=30)  # another stage may still be downloading its weights
_SILENCE = timedelta(seconds=30)
_HEARTBEAT_SECONDS = 5.0


@dataclass(frozen=True)
class Delivery:
    """A message, with a step's hidden states if they travel beside it."""

    message: Message
    hidden: Tensor | None = None


class Ring:
    """One stage's links to its two neighbours, with a thread that sends and one that receives."""

    def __init__(
        self, store: c10d.Store, rank: int, size: int, host: str, device: torch.device
    ) -> None:
        """Joins both neighbours, and returns when they have. `host` is this stage's own address."""
        self._store, self._device = store, device
        card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        store.set(f"card/{rank}", card)
        self._gloo: dict[bool, Any] = {}  # by whether this stage is the sending end
        self._nccl: dict[bool, Any] = {}
        for link in sorted({(rank - 1) % size, rank}):  # one order everywhere: joining blocks
            sends = link == rank
            self._gloo[sends] = _gloo(c10d.PrefixStore(f"gloo/{link}", store), int(not sends), host)
            cards = {store.get(f"card/{end % size}") for end in (link, link + 1)}
            if link < size - 1 and len(cards) == 2 and all(cards):
                prefixed = c10d.PrefixStore(f"nccl/{link}", store)
                nccl = c10d.ProcessGroupNCCL
                self._nccl[sends] = nccl(prefixed, int(not sends), 2, nccl.Options())
        self._outbox: queue.SimpleQueue[Pending[Delivery] | Delivery] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._patience = JOIN_TIMEOUT

    def start(self, deliver: Callable[[Delivery | Exception], None]) -> None:
        """Starts both threads. `deliver` gets each message, or the error that broke a link."""

        def guarded(loop: Callable[[], None]) -> None:
            try:
                loop()
            except Exception as error:  # noqa: BLE001 (the stage's own loop raises it)
                deliver(ConnectionError(f"A neighbouring stage is gone: {error}"))

        for loop in (self._send_all, lambda: self._receive_all(deliver)):
            self._threads.append(threading.Thread(target=guarded, args=(loop,), daemon=True))
            self._threads[-1].start()

    def expect_heartbeats(self) -> None:
        """Once every stage has joined, a neighbour that falls silent is taken for dead."""
        self._patience = _SILENCE

    def join(self) -> None:
        """Waits for both threads, which end once a Stop has passed them."""
        for thread in self._threads:
            thread.join(10)

    def send(self, message: Message) -> None:
        self._outbox.put(Delivery(message))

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
        hidden = torch.empty((rows, width), dtype=dtype, device=self._device)
        self._nccl[False].recv([hidden], 0, 0).wait()
        return hidden

    def _send_all(self) -> None:
        gloo = self._gloo[True]
        while True:
            try:
                item = self._outbox.get(timeout=_HEARTBEAT_SECONDS)
            except queue.Empty:
                gloo.send([torch.zeros(2, dtype=torch.long)], 1, 0).wait(JOIN_TIMEOUT)
                continue
            delivery = item if isinstance(item, Delivery) else item.wait()
            encoded = bytearray(msgspec.msgpack.encode(delivery.message))
            tensors = [torch.frombuffer(encoded, dtype=torch.uint8)]
            if delivery.hidden is not None:
                tensors.append(delivery.hidden.flatten().view(torch.uint8))
            sizes = torch.tensor([len(encoded), sum(map(len, tensors[1:]))])
            for work in [gloo.send([each], 1, 0) for each in (sizes, *tensors)]:
                work.wait(self._patience)
            if isinstance(delivery.message, Stop):
                return

    def _receive_all(self, deliver: Callable[[Delivery], None]) -> None:
        decoder = msgspec.msgpack.Decoder(Message)

        def receive(count: int, dtype: torch.dtype, pin: bool = False) -> Tensor:
            tensor = torch.empty(count, dtype=dtype, pin_memory=pin)
            self._gloo[False].recv([tensor], 0, 0).wait(self._patience)
            return tensor

        while True:
            size, hidden_size = receive(2, torch.long).tolist()
            if size:  # or else a heartbeat
                message = decoder.decode(receive(size, torch.uint8).numpy().data)
                pin = self._device.type == "cuda"
                hidden = receive(hidden_size, torch.uint8, pin) if hidden_size else None
                deliver(Delivery(message, hidden))
                if isinstance(message, Stop):
                    return


def _gloo(store: c10d.Store, rank: int, host: str) -> Any:
    group: Any = c10d.ProcessGroupGloo
    options = group._Options()  # the only way to name the address that it binds
    options._devices = [group.create_device(hostname=host)]
    options._timeout, options._threads = JOIN_TIMEOUT, 1
    return group(store, rank, 2, options)
