"""The exchanges among the shards of a stage. Every shard makes the same ones, in the same order."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from lorafleet.registry.models.cuts import Shard


@dataclass
class Collectives:
    """One shard's end of them. With no groups they are left out, as if it were the only one.

    That is right for a lone shard. For any other it gives wrong values, in tensors of the right
    shapes, which serves to measure a step's memory and time.
    """

    shard: Shard = field(default_factory=Shard)
    gloo: Any = None
    nccl: Any = None  # with it, tensors stay on their device
    tell: Callable[[Any], None] = lambda message: None  # from the first shard to the others

    @property
    def fit_graphs(self) -> bool:
        """Whether a CUDA graph can record them."""
        return self.nccl is not None or self.gloo is None

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        joined = self.gloo, self.nccl, self.tell
        self.gloo, self.nccl, self.tell = None, None, lambda message: None
        try:
            yield
        finally:
            self.gloo, self.nccl, self.tell = joined

    def all_reduce(self, x: Tensor) -> Tensor:
        """Replaces a contiguous tensor by its sum over the shards, and returns it."""
        return self._in_place("allreduce", c10d.AllreduceOptions(), x)

    def broadcast(self, x: Tensor) -> Tensor:
        """Replaces a contiguous tensor by the first shard's, and returns it."""
        return self._in_place("broadcast", c10d.BroadcastOptions(), x)

    def gather(self, x: Tensor) -> list[Tensor]:
        """Returns each shard's tensor on the first shard, and none on the others."""
        group = self.nccl or self.gloo
        own = x.cpu() if self.gloo and not self.nccl else x
        room = torch.empty_like if group else torch.clone
        found = [room(own) for _ in range(0 if self.shard.index else self.shard.count)]
        if group:
            _call(group.gather, c10d.GatherOptions(), [found] if found else [], [own])
        return [each.to(x.device) for each in found]

    def least(self, count: int) -> int:
        """Returns the least of the shards' counts, once all have given theirs."""
        if self.gloo is None:
            return count
        options, own = c10d.AllreduceOptions(), torch.tensor([count])
        options.reduceOp = c10d.ReduceOp(c10d.ReduceOp.MIN)
        _call(self.gloo.allreduce, options, [own])
        return int(own)

    def _in_place(self, name: str, options: Any, x: Tensor) -> Tensor:
        if self.nccl:
            _call(getattr(self.nccl, name), options, [x])
        elif self.gloo:
            _call(getattr(self.gloo, name), options, [on_host := x.cpu()])
            x.copy_(on_host)
        return x


def _call(collective: Callable[..., Any], options: Any, *tensors: object) -> None:
    """NCCL queues it on the current stream, and has nothing to wait for. gloo makes us wait."""
    options.asyncOp = False
    if hasattr(options, "rootRank"):
        options.rootRank = 0
    if (work := collective(*tensors, options)) is not None:
        work.wait()
