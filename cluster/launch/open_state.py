"""Opens a deployment's catalogue and store for a command, whether or not its server is running."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from lorafleet.cluster.config.blueprint import absolute
from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.host.locks import lock_state, private_run_dir
from lorafleet.cluster.host.private_redis import private_redis
from lorafleet.registry.errors import SetupError
from lorafleet.registry.storage.store import Store


@contextlib.contextmanager
def open_state(settings: Settings, create: bool = False) -> Iterator[tuple[str, Store]]:
    """Yields Redis's URL and the store. If no server runs, it starts the private Redis itself."""
    state = settings.state_dir
    store = Store(absolute(settings.store or str(state / "store")))
    running = (state / "run").resolve() / "redis.sock"
    if settings.redis_url or _listens(running):
        yield settings.redis_url or f"unix://{running}", store
        return
    if not create and not (state / "redis").is_dir():
        raise SetupError(
            f"{state} holds no catalogue. Give the --state-dir, or the --redis-url and --store, "
            "that the server has."
        )
    with (
        lock_state(state) as lock,
        private_run_dir(state) as run_dir,
        private_redis(state / "redis", run_dir / "redis.sock", lock) as (url, _),
    ):
        yield url, store


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(str(path))
        except OSError:
            return False
    return True
