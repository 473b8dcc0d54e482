"""A tally says what one call has used so far. Quotas, usage and metrics all read it."""

from dataclasses import dataclass

OK, CANCELLED = "ok", "cancelled"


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
