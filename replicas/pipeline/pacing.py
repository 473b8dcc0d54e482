"""When stage 0 plans its next step, and when it waits for the last one.

None of this changes what is computed. It keeps the device busy without making a new request wait
behind steps that were planned too early.
"""

import time
from collections import deque

from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import StepResult
from lorafleet.replicas.transfers import Pending

_LEAD_SECONDS = 0.003  # several times what planning and launching a small step take


class StepPacer:
    """Times the launches of stage 0. With a single stage it also holds the steps in flight."""

    def __init__(self, stage: Stage) -> None:
        stages, self._loader = stage.deployment.stages, stage.loader
        # One step more than there are stages: the next is prepared while the others run. But a
        # lone stage without graphs is bound by launching, and that would hold back its tokens.
        self.depth = stages + (stages > 1 or stage.has_graphs)
        self._launched: deque[Pending[StepResult]] = deque()
        self._plan_at = 0.0
        self._least_seconds = 0.0  # that any step takes, as far as is known
        alone = stages == stage.options.tensor_parallel_size == 1  # shards must hear of it early
        self._verifies = stages == 1 and stage.options.speculative_tokens > 0
        if alone and stage.has_graphs and stage.options.device_share == 1:
            self._least_seconds = min(stage.runner.time_smallest() for _ in range(5))

    @property
    def device_busy(self) -> bool:
        """Whether a lone stage has a step in flight, so that the next launch is due."""
        return bool(self._launched)

    @property
    def launch_first(self) -> bool:
        """Whether outputs should wait for the next launch, as their reader would take the GIL.

        A step after drafts cannot be planned ahead, so the device stands idle until then.
        """
        return self._verifies and self.depth > 1 and not self._launched

    @property
    def early(self) -> bool:
        """Whether planning should wait, or a request that comes meanwhile would wait two steps.

        It never waits beside a loader, whose Python can hold up a launch for longer than the lead.
        """
        return time.monotonic() < self._plan_at and not self._loader.busy

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._plan_at - time.monotonic())

    def launched(self, step: Pending[StepResult]) -> None:
        self._launched.append(step)

    def collect(self, just_launched: bool) -> StepResult | None:
        """Waits for the oldest step's result, unless it is better to launch another first."""
        if just_launched and len(self._launched) < self.depth and not self._launched[0].ready():
            return None
        oldest = self._launched.popleft()
        end_is_seen = not oldest.ready()
        result = oldest.wait()
        if end_is_seen and self._launched:  # so the step behind it has only just begun
            self._plan_at = time.monotonic() + self._least_seconds - _LEAD_SECONDS
        return result
