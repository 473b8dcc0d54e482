"""Progress bars for reading the base's weights: the launcher hashes them, and stages load them.

The stages are other processes, so they count what they have read in Redis.
"""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Iterator

from redis import Redis, RedisError
from rich.progress import TaskProgressColumn

from lorafleet.cluster.common.progress_bars import bars, polling
from lorafleet.cluster.config.blueprint import Blueprint
from lorafleet.registry.models.weights import WEIGHT_FILES, BaseWeights
from lorafleet.registry.storage import redis_client, redis_keys

log = logging.getLogger(__name__)
_EXPIRY = 600


@contextlib.contextmanager
def hashing_bar(blueprint: Blueprint) -> Iterator[None]:
    """Downloads the weights if they are missing, then shows how much of them the block reads."""
    deployment = blueprint.deployment
    if not deployment.random_weights:
        deployment.files.folder(WEIGHT_FILES)  # the hub's client draws its own bars
    with bars(TaskProgressColumn()) as shown:
        task = shown.add_task("Checking the weights", total=_total(deployment.base))
        with _counting(deployment.base, lambda count: shown.advance(task, count)):
            yield


@contextlib.contextmanager
def stages_bar(blueprint: Blueprint) -> Iterator[None]:
    """Shows, on a terminal, how much the stages have counted through `reporting`."""
    if not sys.stderr.isatty():
        yield
        return
    total = _total(blueprint.deployment.base) * blueprint.settings.pipelines
    with bars(TaskProgressColumn()) as shown, _redis(blueprint) as redis:
        task = shown.add_task("Starting the stages", total=total)

        def look() -> None:
            with _despite_redis_errors():
                if read := int(redis.get(_key(blueprint)) or 0):
                    doing = "Loading the model" if read < total else "Warming up"
                    shown.update(task, description=doing, completed=min(read, total - 1))

        with polling(look):
            yield


@contextlib.contextmanager
def reporting(blueprint: Blueprint) -> Iterator[None]:
    """Counts in Redis the weights that a stage reads during the block, for `stages_bar`."""
    counts: list[int] = []
    with _redis(blueprint) as redis:

        def tell() -> None:
            if count := sum(counts.pop() for _ in range(len(counts))):
                with _despite_redis_errors():
                    key = _key(blueprint)
                    redis.pipeline().incrby(key, count).expire(key, _EXPIRY).execute()

        with _counting(blueprint.deployment.base, counts.append), polling(tell):
            yield
        tell()


@contextlib.contextmanager
def _counting(base: BaseWeights, add: Callable[[int], None]) -> Iterator[None]:
    """Calls `add` with the number of elements of each tensor that is read during the block."""
    base.on_read = lambda name: add(math.prod(base.shapes[name]))
    try:
        yield
    finally:
        base.on_read = None  # the deployment is pickled afterwards


@contextlib.contextmanager
def _despite_redis_errors() -> Iterator[None]:
    """Logs an error of Redis and goes on, since a progress bar must not fail a start."""
    try:
        yield
    except RedisError as error:
        log.debug("The progress of loading is not passed on: %s", error)


def _total(base: BaseWeights) -> int:
    return sum(math.prod(shape) for shape in base.shapes.values())


def _key(blueprint: Blueprint) -> str:
    return redis_keys.WEIGHTS_READ.format(blueprint.cluster)


def _redis(blueprint: Blueprint) -> Redis:
    return redis_client.connect_blocking(blueprint.redis_url, seconds=2, retries=0)
