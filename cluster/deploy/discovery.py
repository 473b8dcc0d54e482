"""A cluster's passing state in Redis."""

from typing import Any

ANNOUNCE_SECONDS = 1.0
_EXPIRY = 5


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
