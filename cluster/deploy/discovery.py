"""The replicas of a cluster find each other through Redis keys that expire."""

from typing import Any

from lorafleet.registry.storage import redis_keys

ANNOUNCE_SECONDS = 1.0
_EXPIRY = 5


def fatal_key(cluster: str) -> str:
    """Returns the Redis key under which a replica that cannot start tells the launcher why."""
    return redis_keys.FATAL.format(cluster)


def rendezvous_prefix(cluster: str, gang: str) -> str:
    """Returns the start of the Redis keys under which a pipeline's stages exchange addresses."""
    return f"{redis_keys.RENDEZVOUS.format(cluster)}{gang}:"


async def announce(redis: Any, cluster: str, pipeline: str) -> None:
    """Tells the routers that a pipeline is ready. Call it every ANNOUNCE_SECONDS."""
    key, (now, _) = redis_keys.PIPELINES.format(cluster), await redis.time()
    batch = redis.pipeline().zadd(key, {pipeline: now}).expire(key, _EXPIRY)
    await batch.zremrangebyscore(key, "-inf", now - _EXPIRY).execute()


async def announced(redis: Any, cluster: str) -> list[str]:
    """Returns the ids of the pipelines that have announced themselves lately."""
    pipelines: list[str] = await redis.zrange(redis_keys.PIPELINES.format(cluster), 0, -1)
    return pipelines
