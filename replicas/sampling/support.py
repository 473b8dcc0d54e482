"""A draw's support is the set of tokens that it could have chosen, which trainers call its mask.

It may have one token or the whole vocabulary. It travels as the 64-bit words of a bit set that are
not zero, after their indices, so that its size and a stage's work on it are both bounded.
"""

import numpy as np
from numpy.typing import NDArray

WORD_BITS = 64
ENTRY_BYTES = 12


def pack_support(bits: NDArray[np.uint8]) -> bytes:
    """Packs a bit set that has the lowest token first, and a whole number of words."""
    words = bits.view("<u8")
    used = np.flatnonzero(words)
    return used.astype("<u4").tobytes() + words[used].tobytes()


def unpack_support(packed: bytes) -> list[int]:
    """Returns the tokens, in ascending order."""
    used = np.frombuffer(packed, "<u4", len(packed) // ENTRY_BYTES)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8, offset=used.nbytes), bitorder="little")
    word, bit = np.nonzero(bits.reshape(-1, WORD_BITS))
    tokens: list[int] = (used[word] * WORD_BITS + bit).tolist()
    return tokens
