"""Tokens as the characters of a string, in which Python finds a run of them at the speed of C."""

import sys
from array import array
from collections.abc import Sequence

BORDER = chr(sys.maxunicode)  # stands for no token


def as_text(tokens: Sequence[int]) -> str:
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")
