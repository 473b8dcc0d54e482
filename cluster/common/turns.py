"""This module runs all of a router's work whose cost a tenant chooses, by turns among tenants.

Middleware makes each request a `Call` of its tenant. From anywhere inside the request:

    await in_thread(function, …)   computes off the event loop, one job at a time for each tenant
    await pause()                  in a long Python loop, lets others go on once a slice is used up
    await wait_in_thread(…)        waits for something slow that computes little, such as a download
    async with room(BODIES) as hold: hold(size)       bounds what a tenant keeps in memory at once

A thread alone would not do: Python code, pydantic and JSON hold the GIL, and so slow the event
loop wherever they run. So a tenant is charged for its jobs and for every long step that its calls
take on the event loop, whatever the route. While other tenants are active it must rest in
proportion, before its next job, slice or request. Short steps are free, so ordinary calls never
wait. The caller bounds each job's input, since nothing can interrupt a call into a library.
"""

import asyncio
import contextlib
import contextvars
import functools
import sys
import time
import types
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lorafleet.cluster.common.memory import map_large_blocks, release_soon
from lorafleet.registry.limits import MIB

_T = TypeVar("_T")

SLICE_SECONDS = 0.001  # a shorter step on the event loop is free
_FREE_CALL_SECONDS = 0.003  # and so much of a call's longer steps, which an ordinary call takes
_FREE_JOB_SECONDS = 0.005  # and a shorter job, such as an ordinary chat's template
_STRETCH = 4  # beside other tenants, a second of work takes up this many of a tenant's time
_CREDIT_SECONDS = 0.25  # of that time, which a tenant that was quiet may use without resting
_LINGER_SECONDS = 2.0  # for which a tenant still counts as active after its last call
_HEAD_START_SECONDS = 0.05
_WAITS_AT_ONCE = 4  # of one tenant

_COMPUTING = ThreadPoolExecutor(8, "tenant-work")
_WAITING = ThreadPoolExecutor(256, "tenant-wait")


@dataclass(frozen=True)
class Room:
    """A room is a kind of memory, and how much of it one tenant's calls may hold in a router."""

    name: str
    size: int


# A call enters them in this order, so that no two calls wait for each other.
BODIES = Room("bytes of JSON bodies", 64 * MIB)
DOWNLOADS = Room("bytes of image files", 320 * MIB)
PIXELS = Room("bytes of processed images", 512 * MIB)
ECHOES = Room("echoed tokens", 1 << 22)
VECTORS = Room("bytes of embeddings and logits", 128 * MIB)
LOGPROBS = Room("bytes of log-probabilities in replies that are not streamed", 512 * MIB)


class _Tenant:
    """This is what one tenant's calls share: their queues, their debt and the memory they hold."""

    def __init__(self, active: dict[str, "_Tenant"]) -> None:
        self._active = active
        self._paid_at = 0.0  # when its rests will have made up for its work
        self.calls, self.last_call = 0, 0.0
        self.slicing, self.computing = asyncio.Lock(), asyncio.Lock()
        self._entering = asyncio.Lock()
        self._ahead: asyncio.Future[None] | None = None  # the end of the last call that rested
        self.waiting = asyncio.Semaphore(_WAITS_AT_ONCE)
        self.held: Counter[Room] = Counter()
        self.doors: defaultdict[Room, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.freed = asyncio.Event()

    @property
    def rest_seconds(self) -> float:
        return max(0.0, self._paid_at - _CREDIT_SECONDS - time.monotonic())

    def charge(self, seconds: float) -> None:
        if len(self._active) > 1:
            self._paid_at = max(self._paid_at, time.monotonic() - seconds) + _STRETCH * seconds
        if seconds > 10 * SLICE_SECONDS:
            release_soon()

    async def let_in(self, stack: contextlib.ExitStack) -> None:
        """Has a new call wait out the tenant's rest, and then gives it a head start on the next.

        Otherwise all that waited would begin together, before any of them had been charged.
        """
        if self.rest_seconds or self._entering.locked():
            async with self._entering:
                if self._ahead:
                    await asyncio.wait([self._ahead], timeout=_HEAD_START_SECONDS)
                    self._ahead = None
                if self.rest_seconds:
                    await asyncio.sleep(self.rest_seconds)
                    self._ahead = asyncio.get_running_loop().create_future()
                    stack.callback(self._ahead.set_result, None)

    async def turn(self) -> None:
        """Lets the event loop go round, and the tenant's other calls take their slices first."""
        async with self.slicing:
            await asyncio.sleep(self.rest_seconds)


@dataclass
class Call:
    """A call is one request. What is put on its `stack` is let go when it has been answered."""

    tenant: _Tenant = field(default_factory=lambda: _Tenant({}))
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    admitted: bool = False  # as one of its tenant's running requests
    held: Counter[Room] = field(default_factory=Counter)
    free_seconds: float = _FREE_CALL_SECONDS
    resumed: float = field(default_factory=time.perf_counter)  # when its present step began

    @property
    def is_small(self) -> bool:
        """Whether its body was too short to need room, so that work in proportion is quick."""
        return not self.held[BODIES]

    def charge(self, seconds: float) -> None:
        if seconds > self.free_seconds:
            self.tenant.charge(seconds - self.free_seconds)
        self.free_seconds = max(0.0, self.free_seconds - seconds)

    def hold(self, room: Room, amount: int) -> None:
        """Counts memory as the tenant's until the call ends."""
        if room not in self.held:
            self.stack.callback(self.let_go, room)
        self.held[room] += amount
        self.tenant.held[room] += amount

    def let_go(self, room: Room) -> None:
        self.tenant.held[room] -= (amount := self.held.pop(room, 0))
        self.tenant.freed.set()
        if amount > room.size // 32:
            release_soon()


CURRENT: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


def tune_process() -> None:
    """Sets a router's process up for this module. By default, a busy thread keeps the GIL 5 ms."""
    sys.setswitchinterval(SLICE_SECONDS / 10)
    map_large_blocks()


def current_call() -> Call:
    """Returns the request's call. Work outside any request gets one that shares nothing."""
    return CURRENT.get() or Call()


class Turns:
    """This is one router's record of the tenants that are active on it."""

    def __init__(self) -> None:
        self._active: dict[str, _Tenant] = {}
        self._swept = 0.0

    async def serve(self, name: str, answer: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        """Runs `answer` as a call of the tenant `name`, once that has had its rest."""
        self._sweep()
        if (tenant := self._active.get(name)) is None:
            tenant = self._active[name] = _Tenant(self._active)
        tenant.calls += 1
        token = CURRENT.set(call := Call(tenant))
        try:
            with call.stack:
                await tenant.let_in(call.stack)
                return await _metered(answer(), call)
        finally:
            CURRENT.reset(token)
            tenant.calls -= 1
            tenant.last_call = time.monotonic()
            if not tenant.calls:
                asyncio.get_running_loop().call_later(2 * _LINGER_SECONDS, self._sweep)

    def _sweep(self) -> None:
        """Forgets the tenants that have gone quiet, so that one who is left alone need not rest."""
        if (now := time.monotonic()) > self._swept + _LINGER_SECONDS / 2:
            self._swept = now
            for name, tenant in list(self._active.items()):
                busy = tenant.calls or tenant.computing.locked() or tenant.rest_seconds
                if not busy and now > tenant.last_call + _LINGER_SECONDS:
                    del self._active[name]


@types.coroutine
def _metered(work: Coroutine[Any, Any, _T], call: Call) -> Generator[Any, Any, _T]:
    """Awaits `work`, and charges the call for its long steps."""
    resume: Callable[[Any], Any] = work.send
    given: Any = None
    while True:
        # Processor time, since a tenant must not pay for waiting on another's hold of the GIL.
        call.resumed, began = time.perf_counter(), time.thread_time()
        try:
            awaited = resume(given)
        except StopIteration as end:
            result: _T = end.value
            return result
        finally:
            given = None
            if time.perf_counter() - call.resumed > SLICE_SECONDS:
                call.charge(time.thread_time() - began)
        try:
            resume, given = work.send, (yield awaited)
        except BaseException as error:  # noqa: BLE001 (it is raised inside `work`)
            resume, given = work.throw, error


async def pause() -> None:
    """Waits for the tenant's next turn, if the call has had the event loop for a whole slice."""
    call = CURRENT.get()
    if call and time.perf_counter() - call.resumed > SLICE_SECONDS + call.free_seconds:
        await call.tenant.turn()


async def in_thread(function: Callable[..., _T], *arguments: Any, quick: bool = False) -> _T:
    """Returns `function(*arguments)`, computed in the tenant's turn.

    `quick` says that the input is so small that the job takes less time than waking a thread.
    """
    if quick:
        await pause()
        return function(*arguments)
    return await in_turn(current_call().tenant.computing, _pool(_COMPUTING), function, *arguments)


async def wait_in_thread(function: Callable[..., _T], *arguments: Any) -> _T:
    """Returns `function(*arguments)`, for a function that mostly waits, and has a deadline."""
    return await in_turn(current_call().tenant.waiting, _pool(_WAITING), function, *arguments)


def _pool(threads: ThreadPoolExecutor) -> Callable[..., Awaitable[Any]]:
    run: Callable[..., Any] = asyncio.get_running_loop().run_in_executor
    return functools.partial(run, threads, contextvars.copy_context().run)


async def in_turn(
    turn: asyncio.Lock | asyncio.Semaphore,
    run: Callable[..., Awaitable[_T]],
    function: Callable[..., _T],
    *arguments: Any,
) -> _T:
    """Awaits `run(function, *arguments)`, which calls the function in a thread, and charges it.

    `turn` is held until the job ends, so that hanging up does not get a tenant more threads.
    """
    tenant, spent = current_call().tenant, 0.0

    def timed(*given: Any) -> _T:
        nonlocal spent
        began = time.thread_time()
        try:
            return function(*given)
        finally:
            spent = time.thread_time() - began

    def ended(job: asyncio.Future[_T]) -> None:
        if spent > _FREE_JOB_SECONDS:
            tenant.charge(spent)
        turn.release()
        if not job.cancelled():
            job.exception()  # a client that has left needs no report of it

    await turn.acquire()
    try:
        if tenant.rest_seconds:
            await asyncio.sleep(tenant.rest_seconds)
        running = asyncio.ensure_future(run(timed, *arguments))
    except BaseException:
        turn.release()
        raise
    running.add_done_callback(ended)
    try:
        return await asyncio.shield(running)
    finally:
        del running  # or else an error's traceback would keep the job's input in a cycle


@contextlib.asynccontextmanager
async def room(kind: Room) -> AsyncIterator[Callable[[int], None]]:
    """Waits until the tenant holds less than the room's size, and yields a function to hold more.

    The tenant's calls enter one at a time, so a size may be given after the thing is made.
    """
    call = current_call()
    tenant = call.tenant
    async with tenant.doors[kind]:
        while tenant.held[kind] >= kind.size:
            tenant.freed.clear()
            await tenant.freed.wait()
        yield lambda amount: call.hold(kind, amount)
