"""These are the registry's errors: for the operator, for an adapter's owner, and for a caller."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

# In order of precedence: where several fit, the first is the verdict.
Code = Literal[
    "too_large",
    "quota_exceeded",
    "no_space",
    "invalid_adapter",
    "unsupported",
    "unknown_module",
    "shape_mismatch",
    "rank_too_high",
    "non_finite",
    "other_base",
    "applies_nowhere",
    "partial_coverage",
    "no_effect",
]


class SetupError(Exception):
    """A deployment cannot start with the flags, model or state folder that it was given."""


class Outage(SetupError):
    """A start has failed because the hub, Redis or the store is away. A later one may work."""


class Refusal(Exception):
    """An adapter cannot be served. The message tells its owner why, and what to do."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code: Code = code
        # Messages quote tenants' text, which may hold lone surrogates that UTF-8 cannot carry.
        self.message = message.encode(errors="backslashreplace").decode()

    def __str__(self) -> str:
        return self.message

    @property
    def status(self) -> int:
        return {"too_large": 413, "quota_exceeded": 403, "no_space": 507}.get(self.code, 422)


class Denied(Exception):
    """The catalogue's state does not allow a change. Nothing was written."""

    def __init__(self, code: str, status: int, message: str) -> None:
        super().__init__(message)
        self.code, self.status, self.message = code, status, message


class StoreDamage(Exception):
    """A stored file is missing or not as it was written. Uploading the adapter again repairs it."""


class StoreAway(OSError):
    """The store did not answer, or would not let a file be read or written."""


def may_pass(error: BaseException) -> bool:
    """Says whether a failed download may work later, unlike one with a wrong name or token."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    for cause in causes:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return status in (408, 429) or status >= 500
    # The hub client's class for HF_HUB_OFFLINE is slow to import.
    offline = any(type(cause).__name__ == "OfflineModeIsEnabled" for cause in causes)
    wrong = isinstance(error, ValueError) or type(error) in (FileNotFoundError, PermissionError)
    return not (offline or wrong)


def foremost(refusals: Sequence[Refusal]) -> Refusal:
    """Returns the refusal whose code takes precedence, noting how many more have that code."""
    first = min(refusals, key=lambda refusal: get_args(Code).index(refusal.code))
    others = sum(refusal.code == first.code for refusal in refusals) - 1
    return Refusal(first.code, f"{first} ({others} more like it.)") if others else first


def some(names: Iterable[str], most: int = 8) -> str:
    """Lists the first few names for a message, with a count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def brief(value: object, most: int = 160) -> str:
    """Quotes a tenant's value, cut to a length that suits a message."""
    text = repr(value[:most] if isinstance(value, str) else value)
    return text if len(text) <= most else f"{text[:most]}…"
