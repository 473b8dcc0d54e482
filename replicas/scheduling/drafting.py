"""Guesses a request's next tokens, by finding its last few in text that it is likely to repeat.

That text is its prediction, the earlier answers of the same tenant and version, and its own tokens.
Tokens are held as the characters of a string, so that a search runs in C and needs no index. Each
text has a bounded length, so no request can make a step slow.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lorafleet.replicas.messages import Request
from lorafleet.replicas.token_text import BORDER, as_text

_REACH = 4096  # tokens of a text that are searched, on each side of its place
_REMEMBERED = 1024  # tokens of one answer
_HABITS = 1024  # the most that a pipeline remembers
_LONGEST_MATCH = 6
# `Drafter.rate` is how often a first draft is right. Below _WORTH its drafts are not verified, and
# a guess at every few tokens is only compared with what comes, which costs the device nothing.
_FADE, _WORTH, _TRIED_EVERY = 0.85, 0.15, 4


@dataclass
class Habit:
    """The latest answers of one version to one tenant, each after a BORDER."""

    answers: str = ""
    rate: float = 0.5  # at which the last of them ended


class Habits:
    """Keeps those habits that were used last. A cache salt parts them as it parts prefixes.

    The tenant that has most gives one up, or a stream of new salts would wipe out all others'.
    """

    def __init__(self) -> None:
        self._tenants: dict[str, dict[tuple[str | None, str], Habit]] = {}  # the latest last
        self._count = 0

    def of(self, request: Request) -> Habit:
        key = request.adapter.key if request.adapter else None, request.cache_salt
        own = self._tenants[request.tenant] = self._tenants.pop(request.tenant, {})
        self._count += key not in own
        habit = own[key] = own.pop(key, Habit())
        if self._count > _HABITS:
            tenant, most = max(self._tenants.items(), key=lambda pair: len(pair[1]))
            del most[next(iter(most))]
            self._count -= 1
            if not most:
                del self._tenants[tenant]
        return habit


class _Source:
    """A text to draft from. `at` is where the answer last agreed with it."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def match(self, recent: str) -> tuple[int, int]:
        """Returns the length of the longest ending of `recent` in the text, and where that ends.

        Of equal ones it takes the next after `at`, as an answer tends to follow a text in order.
        """
        text, best = self.text, (0, 0)
        first, end = max(0, self.at - _REACH), min(len(text) - 1, self.at + _REACH)
        for length in range(1, len(recent) + 1):
            ending = recent[-length:]
            if (found := text.find(ending, max(0, self.at - length + 1), end)) < 0:
                found = text.rfind(ending, first, min(end, self.at))
            if found < 0:
                break
            best = length, found + length
        return best


class Drafter:
    """Drafts for one request, and follows how well that goes."""

    def __init__(
        self, request: Request, habit: Habit, most: int, answered: Sequence[int] = ()
    ) -> None:
        """`answered` are the tokens that it was given while no step had room for drafts."""
        self._habit, self._most, self._stops = habit, most, request.sampling.stop_ids
        latest = as_text(answered[-_REACH:])
        self._answer = BORDER + as_text(answered[: _REMEMBERED - 1])  # its start, and its end
        self._recent = (BORDER + latest)[-_LONGEST_MATCH:]
        place = min(len(answered), len(request.prediction))
        self._prediction = _Source(BORDER + as_text(request.prediction), place)
        self._earlier = _Source(habit.answers, max(0, habit.answers.rfind(BORDER)))
        self._own = _Source((as_text(request.prompt[-_REACH:]) + latest)[-_REACH:])
        self._chosen: tuple[_Source, int] | None = None  # where its last guess began
        self.rate = 1.0 if request.prediction else habit.rate

    @property
    def from_prediction(self) -> bool:
        """Whether its last drafts were taken from the request's prediction."""
        return self._chosen is not None and self._chosen[0] is self._prediction

    def draft(self, most: int, unseen: int = 0) -> list[int]:
        """Returns up to `most` guesses, for the tokens after `unseen` that are being sampled."""
        if self.rate < _WORTH:
            return []
        count = min(most, math.ceil(self._most * min(1.0, 3 * self.rate)))
        return self._guess(count, unseen)

    def judge(self, accepted: int) -> None:
        """Takes the verdict on its last guess."""
        self.rate = _FADE * self.rate + (1 - _FADE) * bool(accepted)
        if accepted and self._chosen:
            source, start = self._chosen
            source.at = start + accepted

    def extend(self, token: int) -> None:
        """Takes the answer's next token."""
        own = self._own
        if self.rate < _WORTH and len(own.text) % _TRIED_EVERY == 0:
            self.judge(self._guess(1) == [token])
        if len(self._answer) < _REMEMBERED:
            self._answer += chr(token)
        self._recent = self._recent[1 - _LONGEST_MATCH :] + chr(token)
        own.text += chr(token)
        if len(own.text) > 2 * _REACH:
            own.text = own.text[_REACH:]
            own.at -= _REACH
        own.at = max(0, own.at, len(own.text) - _REACH)

    def finish(self) -> None:
        """Leaves its answer to the requests that follow."""
        habit = self._habit
        habit.answers, habit.rate = (habit.answers + self._answer)[-_REACH:], self.rate

    def _guess(self, count: int, unseen: int = 0) -> list[int]:
        source, (length, start) = self._prediction, self._prediction.match(self._recent)
        if length < 2:
            for other, recent in ((self._earlier, self._recent), (self._own, self._own.text)):
                if (found := other.match(recent[-_LONGEST_MATCH:]))[0] > length:
                    source, (length, start) = other, found
        self._chosen = (source, start + unseen) if length else None
        guess = source.text[start : start + unseen + count].partition(BORDER)[0] if length else ""
        if source is self._own:  # if that reaches the answer's end, the answer is going round
            guess = (guess * (unseen + count))[: unseen + count]
        # Nothing follows a stop token, so no step need compute one.
        tokens = itertools.takewhile(lambda token: token not in self._stops, map(ord, guess))
        return [*tokens][unseen:]
