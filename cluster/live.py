"""A cluster's passing state in Redis, and the messages on a pipeline's stream to a router."""

from typing import Any

from msgspec import Struct

from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import Output, Residency

ANNOUNCE_SECONDS = 1.0
_EXPIRY = 5


class News(Struct, omit_defaults=True):
    """All that happened since the last one. There is one at least every ANNOUNCE_SECONDS."""

    max_len: int
    load: int  # requests running or waiting, from all routers
    outputs: list[Output] = []
    residency: Residency | None = None  # only when it has changed
    counters: Counters | None = None  # once in ANNOUNCE_SECONDS


def fatal_key(cluster: str) -> str:
    """Where a replica that cannot start tells the launcher why."""
    return f"lorafleet:live:{cluster}:fatal"


def rendezvous_prefix(cluster: str, gang: str) -> str:
    return f"lorafleet:live:{cluster}:rendezvous:{gang}:"


async def announce(redis: Any, cluster: str, pipeline: str) -> None:
    key, (now, _) = f"lorafleet:live:{cluster}:pipelines", await redis.time()
    batch = redis.pipeline().zadd(key, {pipeline: now}).expire(key, _EXPIRY)
    await batch.zremrangebyscore(key, "-inf", now - _EXPIRY).execute()


async def announced(redis: Any, cluster: str) -> list[str]:
    pipelines: list[str] = await redis.zrange(f"lorafleet:live:{cluster}:pipelines", 0, -1)
    return pipelines
