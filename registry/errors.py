"""The ways in which the registry says no: to an operator, to an adapter, and to a caller."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

# In order of precedence: where several fit, the first is the verdict.
Code = Literal[
    "too_large",
    "no_space",
    "invalid_adapter",
    "unsupported",
    "unknown_module",
    "shape_mismatch",
    "rank_too_high",
    "non_finite",
    "applies_nowhere",
    "partial_coverage",
    "no_effect",
]


class SetupError(Exception):
    """A flag, model or state folder that a deployment cannot start with."""


class Refusal(Exception):
    """Why an adapter is not served, in words for its owner."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code: Code = code
        # Messages quote tenants' text, which may hold lone surrogates that UTF-8 cannot carry.
        self.message = message.encode(errors="backslashreplace").decode()

    def __str__(self) -> str:
        return self.message

    @property
    def status(self) -> int:
        return {"too_large": 413, "no_space": 507}.get(self.code, 422)


class Denied(Exception):
    """A change that the catalogue's state does not allow. Nothing was written."""

    def __init__(self, code: str, status: int, message: str) -> None:
        super().__init__(message)
        self.code, self.status, self.message = code, status, message


class StoreDamage(Exception):
    """A stored file is missing or not as it was written. Uploading the adapter again repairs it."""


class StoreAway(OSError):
    """The store did not answer, or would not let a file be read or written."""


def foremost(refusals: Sequence[Refusal]) -> Refusal:
    """The refusal whose code takes precedence, noting how many more share that code."""
    first = min(refusals, key=lambda refusal: get_args(Code).index(refusal.code))
    others = sum(refusal.code == first.code for refusal in refusals) - 1
    return Refusal(first.code, f"{first} ({others} more like it.)") if others else first


def some(names: Iterable[str], most: int = 8) -> str:
    """A list for a message: the first few names, and a count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def brief(value: object, most: int = 160) -> str:
    """A tenant's value, quoted and cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= most else f"{text[:most]}…"
