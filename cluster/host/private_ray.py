"""Connects to Ray, or starts a private one that talks to nothing but loopback."""

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lorafleet.registry.errors import SetupError

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by way of a public one
    "RAY_AUTH_MODE": "token",  # each replica listens for gRPC on every interface
}
_DEFAULTS = {
    "RAY_DEDUP_LOGS": "0",  # stages' lines differ only in their numbers
    "RAY_COLOR_PREFIX": "0",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # a first call also opens the connection
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen one would hold its GPU for minutes
}
_KEPT_FROM_HOME = (".aws", ".cache", ".config", ".local", ".netrc", ".triton")


@contextlib.contextmanager
def connect_ray(address: str | None, home: Path, run_dir: Path) -> Iterator[None]:
    """Connects to the Ray at `address`, or with None starts a private one, until the block ends."""
    assert "ray" not in sys.modules, "Ray reads these variables when it is imported"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a stray call after shutdown starts another
    os.environ.update(_DEFAULTS | dict(os.environ))
    if address is None:
        os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    try:
        if address is None:
            with _home(home):
                ray.init(
                    "local",
                    num_gpus=torch.cuda.device_count(),
                    num_cpus=1,  # replicas ask for none, and Ray starts an idle worker for each
                    object_store_memory=256 << 20,
                    include_dashboard=False,
                    logging_level=logging.WARNING,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(run_dir),
                )
        else:
            try:
                ray.init(address, logging_level=logging.WARNING)
            except ConnectionError as error:
                raise SetupError(f"Cannot reach Ray at {address}: {error}") from error
        yield
    finally:
        ray.shutdown()


def ray_fault() -> str | None:
    """Returns a message if the private Ray has lost a process that it cannot do without."""
    from ray._private import worker

    node: Any = worker._global_node
    for name, process in node.dead_processes() if node else ():
        if name in ("gcs_server", "raylet"):
            return f"The private Ray has stopped: its {name} ended with {process.returncode}."
    return None


@contextlib.contextmanager
def _home(home: Path) -> Iterator[None]:
    """Sets HOME to a folder of ours while Ray starts, so that Ray's processes inherit it.

    A Ray head queries cloud metadata addresses unless it finds ray_bootstrap_config.yaml at home.
    Credentials and caches are linked from the real home, since replicas need them.
    """
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real = Path.home()
    for name in _KEPT_FROM_HOME:
        if (home / name).is_symlink():
            (home / name).unlink()
        if (real / name).exists() and not (home / name).exists():
            (home / name).symlink_to(real / name)
    os.environ["HOME"] = str(home)
    try:
        yield
    finally:
        os.environ["HOME"] = str(real)
