"""Passes messages in order between two processes over gloo, and notices when one is gone."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor

from lorafleet.replicas.messages import Message, Stop
from lorafleet.replicas.pipeline.links import JOIN_TIMEOUT
from lorafleet.replicas.transfers import Pending

_SILENCE = timedelta(seconds=30)
_HEARTBEAT_SECONDS = 5.0


@dataclass(frozen=True)
class Delivery:
    """A message, with a step's hidden states if they travel beside it."""

    message: Message
    hidden: Tensor | None = None


class Messenger:
    """A link in and a link out, with a thread that receives and one that sends."""

    def __init__(self, incoming: Any, outgoing: Any, device: torch.device, neighbour: str) -> None:
        """`neighbour` says what is at their other ends: a stage or a shard."""
        self._incoming, self._outgoing = incoming, outgoing
        self._device, self._neighbour = device, neighbour
        self._outbox: queue.SimpleQueue[Pending[Delivery] | Delivery] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._patience = JOIN_TIMEOUT

    def start(self, deliver: Callable[[Delivery | Exception], None]) -> None:
        """Starts both threads. `deliver` gets each message, or the error that broke a link."""

        def guarded(loop: Callable[[], None]) -> None:
            try:
                loop()
            except Exception as error:  # noqa: BLE001 (the stage's own loop raises it)
                deliver(ConnectionError(f"A neighbouring {self._neighbour} is gone: {error}"))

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

    def _send_all(self) -> None:
        gloo = self._outgoing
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
            self._incoming.recv([tensor], 0, 0).wait(self._patience)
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
