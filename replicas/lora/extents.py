"""Where each slot's bytes lie in a stage's arena. This is arithmetic, and moves nothing itself."""

import bisect
import itertools


class Extents:
    """Gives each slot one run of bytes. Where no hole is large enough, it says what to move."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.of: dict[int, range] = {}  # by slot

    def free(self, slot: int) -> None:
        self.of.pop(slot, None)

    def place(self, slot: int, size: int) -> list[tuple[int, range]]:
        """Gives a slot its run. Returns the slots that have moved down, with where each was.

        It takes the smallest hole that fits, or else joins those holes between which the fewest
        bytes lie. The arena must have that many bytes free in all.
        """
        self.free(slot)
        taken = sorted((run.start, run.stop, own) for own, run in self.of.items() if run)
        starts = [0, *(stop for _, stop, _ in taken)]  # of the holes, some of which are empty
        stops = [*(start for start, _, _ in taken), self.size]
        holes = [stop - start for start, stop in zip(starts, stops, strict=True)]
        if fitting := [(hole, at) for hole, at in zip(holes, starts, strict=True) if hole >= size]:
            self.of[slot] = range(at := min(fitting)[1], at + size)
            return []
        free = [0, *itertools.accumulate(holes)]
        used = [0, *itertools.accumulate(stop - start for start, stop, _ in taken)]
        spans = [
            (used[last] - used[first], first, last)
            for first in range(len(holes))
            if (last := bisect.bisect_left(free, free[first] + size) - 1) < len(holes)
        ]
        if not spans:
            raise RuntimeError(f"A pool with {free[-1]} bytes free was asked for {size}.")
        _, first, last = min(spans)
        at, moved = starts[first], []
        for start, stop, own in taken[first:last]:
            moved.append((own, self.of[own]))
            self.of[own] = range(at, at := at + stop - start)
        self.of[slot] = range(at, at + size)
        return moved
