"""One adapter name as a sequential model, and whether a history of racing calls fits it."""

import functools
from typing import NamedTuple


class Name(NamedTuple):
    last: int = 0
    versions: tuple = ()  # pairs of a number and its content
    current: int | None = None
    keep: int | None = None

    def step(self, action, argument=None):
        """The next state, and what the caller is told."""
        numbers = {content: number for number, content in self.versions}
        if action == "upload":
            if known := numbers.get(argument):
                return self._replace(current=known)._pruned(), (200, known)
            new = self.last + 1
            return Name(new, (*self.versions, (new, argument)), new, self.keep)._pruned(), (
                201,
                new,
            )
        if action == "read":
            return self, (self.versions, self.current)
        if not self.versions:
            return self, 404
        if action == "keep":
            return self._replace(keep=argument)._pruned(), 200
        if action == "delete":
            return Name(self.last), 204
        if argument not in numbers.values():
            return self, {"roll_back": 400, "delete_version": 404}[action]
        if action == "roll_back":
            return self._replace(current=argument)._pruned(), 200
        if argument == self.current:
            return self, 409
        return self._replace(versions=tuple(v for v in self.versions if v[0] != argument)), 204

    def _pruned(self):
        newest = self.versions[-self.keep :] if self.keep else self.versions
        kept = (v for v in self.versions if v in newest or v[0] == self.current)
        return self._replace(versions=tuple(kept))


class Call(NamedTuple):
    began: float
    ended: float
    action: str
    argument: object
    answer: object


def is_linearizable(calls):
    """Whether an order gives these answers in which no call precedes one that ended before it."""

    @functools.cache
    def fits(state, left):
        first_end = min((call.ended for call in left), default=None)
        for call in (call for call in left if call.began <= first_end):
            after, answer = state.step(call.action, call.argument)
            if answer == call.answer and fits(after, left - {call}):
                return True
        return not left

    return fits(Name(), frozenset(calls))
