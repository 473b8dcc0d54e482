"""A pipeline's tokens a second, from the totals that it sends with each beat."""

from collections import deque

from lorafleet.replicas.counters import Counters

WINDOW_SECONDS = 10.0


class Throughput:
    """Keeps the totals of the last WINDOW_SECONDS."""

    def __init__(self) -> None:
        self._totals: deque[tuple[float, int, int]] = deque()

    def add(self, now: float, counters: Counters) -> None:
        self._totals.append((now, counters.prompt_tokens, counters.generated_tokens))
        while self._totals[0][0] < now - WINDOW_SECONDS:
            self._totals.popleft()

    def per_second(self, now: float) -> tuple[float, float]:
        """Returns the rates of prompt and generated tokens, which fall to 0 if the beats stop."""
        within = [totals for totals in self._totals if totals[0] >= now - WINDOW_SECONDS]
        if len(within) < 2:
            return 0.0, 0.0
        (began, prompt, generated), (_, last_prompt, last_generated) = within[0], within[-1]
        seconds = max(now - began, 1.0)
        return (last_prompt - prompt) / seconds, (last_generated - generated) / seconds
