"""Connects to Ray, or starts a private one that talks to nothing but loopback."""

import contextlib
import functools
import logging
import os
import secrets
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lorafleet.cluster.common.progress_bars import polling
from lorafleet.cluster.host.ray_log import MOST_BYTES, RayLog
from lorafleet.registry.errors import SetupError

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by way of a public one
    "RAY_AUTH_MODE": "token",  # each replica listens for gRPC on every interface
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # an agent ends with its input
}
_DEFAULTS = {
    "RAY_DEDUP_LOGS": "0",  # stages' lines differ only in their numbers
    "RAY_COLOR_PREFIX": "0",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # a first call also opens the connection
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen one would hold its GPU for minutes
}
START_SECONDS = 600  # that each of Ray's processes has to come up, on however busy a host
# For a private Ray, unless the environment has the variable. Ray's own values suit large clusters
# that run many short tasks, and cost a tenth of a core and 170 MB of logs a day while idle.
_TUNING = {
    "RAY_worker_niceness": 0,  # at Ray's 15, any busy neighbour starves the replicas
    "RAY_gcs_server_port_wait_time_s": START_SECONDS,
    "RAY_NUM_REDIS_GET_RETRIES": START_SECONDS,
    "RAY_agent_register_timeout_ms": 1000 * START_SECONDS,
    "RAY_worker_register_timeout_seconds": START_SECONDS,
    "RAY_raylet_client_num_connect_attempts": START_SECONDS,  # a second apart
    "RAY_health_check_failure_threshold": START_SECONDS // 10,  # each waits 10 s for the raylet
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": 0.5,  # a failed replica is replaced up to 1 s later
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": 60_000,  # nothing reads Ray's own metrics
    "RAY_enable_metrics_collection": 0,
    "RAY_task_events_report_interval_ms": 0,
    "RAY_event_stats": 0,
    "RAY_debug_dump_period_milliseconds": 0,
    "RAY_raylet_report_resources_period_milliseconds": 1000,
    "RAY_raylet_check_gc_period_milliseconds": 1000,
    "RAY_memory_monitor_refresh_ms": 1000,
    "RAY_local_fs_capacity_threshold": 1,  # it guards spilled objects, of which there are none
    "RAY_ROTATION_MAX_BYTES": MOST_BYTES,
    "RAY_ROTATION_BACKUP_COUNT": 1,
}
_KEPT_FROM_HOME = (".aws", ".cache", ".config", ".local", ".netrc", ".triton")


@contextlib.contextmanager
def connect_ray(
    address: str | None, home: Path, run_dir: Path, ray_log: RayLog | None = None
) -> Iterator[None]:
    """Connects to the Ray at `address`, or with None starts a private one, until the block ends.

    With `ray_log`, Ray's messages go there and not to the terminal.
    """
    assert "ray" not in sys.modules, "Ray reads these variables when it is imported"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a stray call after shutdown starts another
    os.environ.update(_DEFAULTS | dict(os.environ))
    if address is None:
        os.environ.update({name: str(value) for name, value in _TUNING.items()} | dict(os.environ))
        os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    with contextlib.ExitStack() as stack:
        if ray_log:
            ray_log.take_over()
        if ray_log and address is None:
            collect = functools.partial(ray_log.collect, run_dir / "session_latest" / "logs")
            stack.callback(collect)
            stack.enter_context(polling(collect, 1))
        stack.callback(ray.shutdown)
        with explaining("Ray did not start", ray_log):
            if address is None:
                _start(home, run_dir, log_monitor=ray_log is None)
            else:
                try:
                    ray.init(address, logging_level=logging.WARNING)
                except ConnectionError as error:
                    raise SetupError(f"Cannot reach Ray at {address}: {error}") from error
        yield


def _start(home: Path, run_dir: Path, log_monitor: bool) -> None:
    import ray

    from lorafleet.cluster.host.ray_node import lean_head

    with _home(home), lean_head(START_SECONDS, log_monitor):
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


@contextlib.contextmanager
def explaining(what: str, ray_log: RayLog | None) -> Iterator[None]:
    """Turns an error of Ray's into a SetupError of one line, and puts its traceback in the log."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SetupError) or not ray_log:
            raise
        ray_log.add("lorafleet", traceback.format_exc())
        cause = (str(error).strip() or repr(error)).splitlines()[-1].rstrip(".")
        raise SetupError(f"{what}: {cause}. See {ray_log.path}.") from error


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
    guard = home / "ray_bootstrap_config.yaml"
    if not guard.is_file() or guard.read_bytes() != b"{}\n":  # a full disk would fail the write
        guard.write_text("{}\n")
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
