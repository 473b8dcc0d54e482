"""A periodic task is work that repeats for as long as a replica lives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)


def repeat(what: str, seconds: float, chore: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
    """Starts a task that awaits `chore` again and again, `seconds` apart, until it is cancelled.

    A failure does not end it. It is logged when it begins and when it ends, not at every try.
    """

    stopping = asyncio.Event()

    async def loop() -> None:
        failing = False
        while not stopping.is_set():
            try:
                await chore()
                if failing:
                    log.info("%s works again.", what)
                failing = False
            except Exception as error:  # noqa: BLE001
                if not failing:
                    log.error("%s fails: %r", what, error)
                failing = True
            await asyncio.sleep(seconds)

    async def until_cancelled() -> None:
        """Cancels the loop until it ends: on Python 3.11, the Redis client can miss one cancel."""
        looping = asyncio.create_task(loop())
        try:
            await asyncio.wait([looping])
        finally:
            stopping.set()
            while looping.cancel():
                await asyncio.wait([looping], timeout=0.2)

    return asyncio.create_task(until_cancelled())
