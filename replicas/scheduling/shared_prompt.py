"""What the choices of one call have in common, so that their prompt is computed only once."""

import bisect
from typing import TYPE_CHECKING

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import Chunk, Coordinates, Request, Scored, Task, task_of

if TYPE_CHECKING:
    from lorafleet.replicas.scheduling.sequence import Sequence


class SharedPrompt:
    """The prompt of one request, or of several that arrived together and differ only in sampling.

    One of them, the leader, computes it while the others follow. They then take its pages from the
    cache and its scores from here. If the leader goes, the next carries on from the sound pages.
    """

    def __init__(self, request: Request) -> None:
        self.request = request  # the first
        # Each request computes the last page itself, for its logits and to write its own tokens.
        self.length = (len(request.prompt) - 1) // PAGE * PAGE
        self.shared = False
        # The images whose tokens see each other both ways, which a chunk may therefore not end in.
        self.uncut = _uncut(request.coordinates)
        self.hashes: list[bytes] = []  # of its pages, once the cache has needed them
        self.scores: list[Scored] = []
        self.leader: Sequence | None = None
        self.followers: dict[Sequence, None] = {}

    def join(self, request: Request) -> bool:
        """Takes in another request, if it has the same tenant, weights, prompt and scoring."""
        same = self.length > 0 and _identity(request) == _identity(self.request)
        joins = same and {task_of(request), task_of(self.request)} <= {Task.GENERATE, Task.SCORE}
        self.shared |= joins
        return joins

    def cuts_around(self, end: int) -> tuple[int, int]:
        """Returns the nearest lengths, up to and from `end`, at which a chunk may end."""
        at = bisect.bisect_left(self.uncut, (end,)) - 1
        return self.uncut[at] if at >= 0 and end < self.uncut[at][1] else (end, end)

    def keep_scores(self, chunk: Chunk, scores: list[Scored]) -> None:
        """Keeps those of a chunk's scores that no other request has computed before."""
        if self.shared:
            self.scores += scores[len(self.scores) - chunk.start - chunk.score_from :]


def _uncut(coordinates: list[Coordinates]) -> list[tuple[int, int]]:
    """Returns the start and end of each run of tokens in which some see later ones."""
    runs: list[tuple[int, int]] = []
    for at, reach in [(at, point[3]) for at, point in enumerate(coordinates) if point[3] > 1]:
        start, end = runs.pop() if runs and at < runs[-1][1] else (at, at)
        runs.append((start, max(end, at + reach)))
    return runs


def _identity(request: Request) -> tuple[object, ...]:
    key = request.adapter.key if request.adapter else None
    images = [(image.digest, image.positions[0]) for image in request.images]
    scoring = request.sampling.prompt_logprobs
    weights = key, request.active_from
    return request.tenant, weights, request.cache_salt, scoring, images, request.prompt
