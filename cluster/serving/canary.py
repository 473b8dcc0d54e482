"""Draws the version that serves a call, from the weights in its name's traffic."""

import math
import random
from collections.abc import Mapping

import xxhash


def draw_version(traffic: Mapping[int, int], name: str, session: str | None) -> int:
    """Returns a version at random, or always the same one for a `session`.

    Each version runs a race with a time that only the session, the name and its weight decide. A
    greater weight shortens its own time and no other, so callers move to it and never away.
    """
    if not session or len(traffic) == 1:
        return random.choices([*traffic], [*traffic.values()])[0]
    seed = xxhash.xxh3_64_intdigest(f"{name}:{session}".encode(errors="surrogatepass"))

    def time_of(number: int) -> float:
        uniform = ((xxhash.xxh3_64_intdigest(str(number).encode(), seed) >> 12) + 0.5) / (1 << 52)
        return -math.log(uniform) / traffic[number]

    return min(traffic, key=time_of)
