"""This module tunes a replica's collector, and has a router give memory back after large requests.

The C library keeps freed blocks for later, and an error's traceback can keep a whole body alive
until Python's next full collection. Without help, a router would stay at its highest size.
"""

import asyncio
import ctypes
import gc
import platform
from weakref import WeakSet

_DELAY_SECONDS = 2.0
_M_MMAP_THRESHOLD = -3
_YOUNG_OBJECTS = 20_000

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_due: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def tune_collector() -> None:
    """Keeps Python's collector out of the way of a process that has finished starting.

    A full collection over all that torch and Ray have imported would stall every stream. And one
    step makes thousands of objects that the next frees, which the usual threshold would all walk.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def map_large_blocks() -> None:
    """Has blocks of 1 MiB or more go back as they are freed. glibc would raise that to 32 MiB."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def release_soon() -> None:
    """Collects garbage and trims the heap shortly, once for all who ask meanwhile."""
    if (loop := asyncio.get_running_loop()) not in _due:
        _due.add(loop)
        loop.call_later(_DELAY_SECONDS, _release, loop)


def _release(loop: asyncio.AbstractEventLoop) -> None:
    _due.discard(loop)
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
