"""Divides the keys of a step's decoding requests evenly among the attention kernel's programs.

One program reads about a hundredth as fast as the whole card. Left whole, one long context would
therefore set the length of everybody's step.
"""

import heapq

_LEAST_KEYS = 128  # fewer are read sooner than their parts could be merged
_TOLERATED = 1.25  # times an even share, so that a batch of like lengths stays whole


def divide_keys(queries: list[tuple[int, int, int]], room: int, filling: int) -> list[int]:
    """Returns at most `room` items of `Rows.key_work`, flattened, with the largest first.

    Each of `queries` is a number of keys, a first row and a count. `filling` items fill the card.
    """
    most = max(_LEAST_KEYS, _TOLERATED * sum([keys for keys, _, _ in queries]) / filling)
    heap = sorted([(-keys, first, count, 1, keys) for keys, first, count in queries])
    for _ in range(room - len(heap)):
        size, first, count, parts, keys = heap[0]
        if -size <= most:
            break
        heapq.heapreplace(heap, (-keys // (parts + 1), first, count, parts + 1, keys))
    work: list[int] = []
    for _, first, count, parts, _ in sorted(heap):
        for part in range(parts):
            work += (first, count, part, parts)
    return work
