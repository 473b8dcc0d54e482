"""These are the Redis clients. They give up on a frozen server, and follow a failover.

In a failover the address moves to a new primary, while the old one lives on as a replica and
keeps its connections. So a replica counts as no Redis at all, and once one connection has met a
replica or silence, all are made anew, which looks the address up again.
"""

import asyncio
import contextlib
import contextvars
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import redis
import redis.asyncio
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from lorafleet.registry.storage import redis_keys

_T = TypeVar("_T")
PATIENT_SECONDS = 10.0
_SILENCE_SECONDS = 1.0  # a connection that is given up on after this long may lead nowhere
# A script's error quotes READONLY, and a blocked read is woken when its server is demoted.
_SIGNS_OF_A_REPLICA = ("read only replica", "instance state changed", "Link with MASTER is down")
_REPLY_SECONDS: contextvars.ContextVar[Callable[[], float]] = contextvars.ContextVar(
    "reply_seconds", default=lambda: PATIENT_SECONDS
)


@contextlib.contextmanager
def waiting(seconds: Callable[[], float] = lambda: PATIENT_SECONDS) -> Iterator[None]:
    """Sets how long the block, and the tasks that it starts, wait for each of Redis's replies."""
    token = _REPLY_SECONDS.set(seconds)
    try:
        yield
    finally:
        _REPLY_SECONDS.reset(token)


@contextlib.asynccontextmanager
async def deadline() -> AsyncIterator[None]:
    """Gives a block as long as one reply may take, and raises a RedisError after that."""
    try:
        async with asyncio.timeout(_REPLY_SECONDS.get()()):
            yield
    except TimeoutError:
        raise redis.TimeoutError("Redis did not answer in time.") from None


@contextlib.contextmanager
def ignoring_conflicts() -> Iterator[None]:
    """Swallows the error of a transaction that lost to another writer, so it can be run again.

    The client raises the same error for a broken connection. That one is passed on, since the
    transaction may have been applied.
    """
    try:
        yield
    except redis.WatchError as error:
        if isinstance(error.__context__, redis.ConnectionError | redis.TimeoutError):
            raise


class Transactions:
    """Runs transactions that watch keys, each again until no other writer has come between.

    Those that have lost take turns. If N of them all tried again at once, one would win each round,
    and a tenant could make N * N attempts on every other tenant's event loop and Redis.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._losers: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def run(self, attempt: Callable[[Any], Awaitable[_T]], *queue: Hashable) -> _T:
        """Returns `attempt(transaction)`. The first try never waits, however slow another is."""
        turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        while True:
            async with turn, self._client.pipeline() as transaction:
                with ignoring_conflicts():
                    return await attempt(transaction)
            turn = self._losers.setdefault(queue, asyncio.Lock())


def connect(url: str) -> redis.asyncio.Redis:
    """Returns a client for an event loop. It never repeats a command by itself."""
    pool = redis.asyncio.ConnectionPool.from_url(
        url, decode_responses=True, protocol=2, max_connections=10_000,
        socket_timeout=PATIENT_SECONDS, socket_connect_timeout=3,
    )  # fmt: skip
    # The URL has chosen the class: TCP, TLS or a Unix socket.
    bases = _ToThePrimary, pool.connection_class
    pool.connection_class = type("Connection", bases, {"_doubt": _Doubt()})
    return redis.asyncio.Redis.from_pool(pool)


def connect_blocking(url: str, seconds: float = PATIENT_SECONDS, retries: int = 30) -> redis.Redis:
    """Returns a blocking client, which repeats a failed command on a new connection each second."""
    return redis.Redis.from_url(
        url,
        protocol=2,
        socket_timeout=seconds,
        socket_connect_timeout=seconds,
        retry=Retry(ConstantBackoff(1), retries),
        retry_on_error=[redis.ReadOnlyError],
    )


@dataclass
class _Doubt:
    """A client's connections share this. Those that were made before `since` are not used again."""

    since: float = -math.inf


class _ToThePrimary(redis.asyncio.connection.AbstractConnection):
    _doubt: _Doubt
    _made = -math.inf

    async def connect(self) -> None:
        """The pool calls this each time that it lends the connection."""
        if self.is_connected and self._made > self._doubt.since:
            return
        await self.disconnect(nowait=True)
        async with deadline():
            self._made = time.monotonic()
            await super().connect()  # type: ignore[no-untyped-call]
            # Only a replica refuses this for being a write. ROLE needs rights that we may lack.
            await self.send_command("DEL", redis_keys.NOTHING)
            with contextlib.suppress(redis.ResponseError):
                await self.read_response()

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        began = time.monotonic()
        try:
            async with deadline():
                return await super().read_response(*arguments, **options)
        except redis.ResponseError as error:
            if not any(sign in str(error) for sign in _SIGNS_OF_A_REPLICA):
                raise
            self._doubt.since = time.monotonic()
            await self.disconnect(nowait=True)
            raise redis.ConnectionError("Redis is a replica, and takes no writes.") from error
        except (redis.TimeoutError, asyncio.CancelledError):
            if (now := time.monotonic()) > began + _SILENCE_SECONDS:
                self._doubt.since = now
            raise
