"""A runner that starts at once, for a level that times only steps in which every lane decodes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lorafleet.replicas.execution.batch import BatchShape
from lorafleet.replicas.execution.runner import Runner
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.lora.slot_pool import Mode
from lorafleet.replicas.messages import Step


class FullBatchRunner(Runner):
    """Records a full batch's CUDA graph when that batch first comes, and runs all else directly.

    The graph is the one that a served stage would replay. Recording all the others, and compiling
    their kernels, takes longer than the measurement does. Slots must keep their adapters.
    """

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.decoder, stage.pool, stage.options, stage.positions)
        self.latest = stage.runner.latest  # which the sampler writes
        self.use_graphs, self._lanes = stage.has_graphs, stage.options.max_num_seqs
        self._recorded: dict[tuple[int, ...], dict[tuple[BatchShape, Mode], torch.cuda.CUDAGraph]]
        self._recorded = {}  # by the slots of the batch

    def capture(self, only: Iterable[Step] = ()) -> None:
        """Records nothing at the start."""

    def time_smallest(self) -> float:
        """Returns 0, so that the engine plans each step as early as it can."""
        return 0.0

    def run(self, step: Step, received: Tensor | None, features: Tensor | None) -> Tensor:
        slots = tuple(chunk.slot for chunk in step.chunks if len(chunk.tokens) == 1)
        self._graphs = {}
        if self.use_graphs and len(slots) == self._lanes:
            self._graphs = self._recorded.setdefault(slots, {})
            if not self._graphs:
                super().capture([step])
        return super().run(step, received, features)
