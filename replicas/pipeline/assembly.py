"""Puts together one process of a pipeline: its links first, and then the worker for its place."""

from collections.abc import Callable

import torch
from torch._C import _distributed_c10d as c10d

from lorafleet.registry.models.deployment import Deployment
from lorafleet.replicas.collectives import Collectives
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import Output
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.pipeline.engine import Engine
from lorafleet.replicas.pipeline.follower import Follower
from lorafleet.replicas.pipeline.links import Links
from lorafleet.replicas.pipeline.ring import Ring
from lorafleet.replicas.pipeline.shard_follower import ShardFollower
from lorafleet.replicas.pipeline.shard_links import ShardLinks
from lorafleet.replicas.pipeline.worker import Worker


class Place:
    """A process's stage and shard, with its links to the others, all of which have been proven."""

    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        deployment: Deployment,
        options: EngineOptions,
        host: str,
        device: torch.device,
        node: str = "",
    ) -> None:
        """`rank` is any numbering of the pipeline's processes, and `node` names this machine."""
        stages, shards = deployment.stages, options.tensor_parallel_size
        self.stage, self.collectives = 0, Collectives()
        self._ring: Ring | None = None
        self._shards: ShardLinks | None = None
        if stages == shards == 1:
            return
        rows = options.step_tokens(device.type == "cuda")
        links = Links(
            store, rank, stages, host, device, shards=shards, transport=options.stage_transport,
            step_bytes=rows * deployment.spec.stream * deployment.dtype.itemsize, node=node,
        )  # fmt: skip
        self.stage = links.stage
        if stages > 1 and links.shard.index == 0:
            self._ring = Ring(store, links.stage, stages, host, device, links)
        if shards > 1:
            self._shards = ShardLinks(links, device)
            self.collectives = self._shards.collectives

    @property
    def leads(self) -> bool:
        """Whether it runs the pipeline's engine."""
        return self.stage == self.collectives.shard.index == 0

    def worker(self, stage: Stage, emit: Callable[[list[Output]], None]) -> Worker:
        """Returns the loop for this place, not yet started. Only an engine calls `emit`."""
        if self.leads:
            return Engine(stage, self._ring, emit, self._shards)
        kind = ShardFollower if self.collectives.shard.index else Follower
        return kind(stage, self._ring, self._shards)
