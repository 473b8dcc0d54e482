"""These keep one tenant's fetching, planning and copying from holding up another's.

Such a job can take half an hour, so any pool of a fixed size could be filled by a few of them.
Instead each tenant may run only a few jobs at once, and a job gets a thread or process to itself.
"""

import asyncio
import logging
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from lorafleet.registry.management.intake import warm_up
from lorafleet.registry.uploads.sandbox import SandboxPool

log = logging.getLogger(__name__)
_T = TypeVar("_T")
SLOW_SECONDS = 1.0  # less than it takes to start a sandbox, so a quicker job is worth waiting for
QUICK_AT_ONCE = 2


class Queues:
    """Holds a semaphore for each name, such as a tenant's, for as long as some job uses it."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, *name: Hashable, at_once: int = 1) -> asyncio.Semaphore:
        return self._queues.setdefault(name, asyncio.Semaphore(at_once))


async def in_own_thread(function: Callable[..., _T], *arguments: object) -> _T:
    """Returns `function(*arguments)` from a new thread. The caller bounds how many there are."""
    thread = ThreadPoolExecutor(1, "store")
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, function, *arguments)
    finally:
        thread.shutdown(wait=False)


class _Worker:
    """This is one sandbox, which begins at once to import what planning needs."""

    def __init__(self, sandbox: SandboxPool) -> None:
        self.sandbox, self.warming = sandbox, asyncio.create_task(self._warm_up())
        self.ending: asyncio.Task[None] | None = None

    def close(self) -> None:
        self.warming.cancel()
        self.sandbox.close()

    async def _warm_up(self) -> None:
        try:
            await self.sandbox.run(warm_up)
        except Exception as error:  # noqa: BLE001 (its first job tries again, and raises)
            log.warning("A sandbox did not start: %r", error)


class GrowingPool:
    """Runs jobs in sandboxes as a SandboxPool does, but lets no slow job keep another waiting.

    Quick jobs share two sandboxes in the order of their arrival. A job that proves slow keeps its
    sandbox and gives up its place. Once all are busy, a spare is started for whoever comes next.
    """

    def __init__(self, new_sandbox: Callable[[], SandboxPool]) -> None:
        self._new_sandbox, self._places = new_sandbox, asyncio.Semaphore(QUICK_AT_ONCE)
        self._idle: list[_Worker] = []  # the last one is used first
        self._all: set[_Worker] = set()

    async def run(self, job: Callable[..., _T], *arguments: object) -> _T:
        """Calls `job(sandbox, *arguments)` in a thread."""
        async with self._places:
            worker = self._idle.pop() if self._idle else self._start()
            running = asyncio.create_task(worker.sandbox.run(job, *arguments))
            running.add_done_callback(lambda _: self._take_back(worker))
            # Starting is not the job's time, or a burst of small pushes would start a process each.
            await asyncio.wait([worker.warming])
            await asyncio.wait([running], timeout=SLOW_SECONDS)
            if len(self._all) >= QUICK_AT_ONCE and not (running.done() or self._idle):
                self._idle.append(self._start())
        return await asyncio.shield(running)

    def close(self) -> None:
        while self._all:
            self._all.pop().close()

    def _start(self) -> _Worker:
        self._all.add(worker := _Worker(self._new_sandbox()))
        return worker

    def _take_back(self, worker: _Worker) -> None:
        self._idle.append(worker)
        if len(self._idle) > QUICK_AT_ONCE:
            surplus = self._idle.pop(0)
            surplus.ending = asyncio.create_task(self._end(surplus))

    async def _end(self, worker: _Worker) -> None:
        await asyncio.wait([worker.warming])
        self._all.discard(worker)
        await in_own_thread(worker.sandbox.close)
