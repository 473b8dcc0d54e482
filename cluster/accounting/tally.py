"""A tally says what one call has used so far. Quotas, usage and metrics all read it."""

from dataclasses import dataclass

OK, CANCELLED = "ok", "cancelled"
# A call that ends so may have had its whole prompt computed, though it has no token to show.
_MAY_HAVE_RUN = (OK, CANCELLED, "non_finite_logits")


@dataclass
class UsageTally:
    """Holds one call's tokens, times and outcome as it runs. Times are those of time.monotonic."""

    tenant: str
    adapter: str | None  # its name; None for the base
    version: int | None
    arrived: float
    prompt_tokens: int = 0  # known before admission; each prompt once, whatever `n` is
    cached_tokens: int = 0
    completion_tokens: int = 0
    choices: int = 1  # n times the prompts
    first_token: float | None = None
    last_token: float | None = None
    outcome: str = CANCELLED  # until it ends as OK, or with an error's code

    @property
    def first_token_seconds(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.arrived

    @property
    def seconds_per_token(self) -> float | None:
        """Returns the mean gap between a choice's tokens, if there was a whole one."""
        gaps = self.completion_tokens / self.choices - 1
        if self.first_token is None or self.last_token is None or gaps < 1:
            return None
        return (self.last_token - self.first_token) / gaps

    @property
    def was_refused(self) -> bool:
        """Says whether the call ended in an error before any of it was computed."""
        return self.first_token is None and self.outcome not in _MAY_HAVE_RUN

    def usage(self) -> dict[str, object]:
        """Returns its counts as a reply gives them."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
