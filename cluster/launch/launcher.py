"""`lorafleet serve`: starts a cluster, waits for a signal, drains it and leaves nothing behind."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import shlex
import signal
import time

from lorafleet.cluster.common.logs import configure_logs
from lorafleet.cluster.config.blueprint import Blueprint, wants_gpu
from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.deploy import startup_progress
from lorafleet.cluster.host.locks import hold_port, lock_state, private_run_dir
from lorafleet.cluster.host.private_ray import connect_ray, ray_fault
from lorafleet.cluster.host.private_redis import private_redis
from lorafleet.cluster.host.reaper import reaped
from lorafleet.cluster.launch.preflight import prepare
from lorafleet.registry.errors import SetupError

log = logging.getLogger(__name__)


def serve(settings: Settings) -> int:
    """Runs a cluster until a signal or a fault, and returns the exit status: 0 or 1."""
    configure_logs(settings)
    for note in settings.notes:
        log.warning("%s", note)
    if settings.log_format == "json":  # Ray would put the replica's name before each of its lines
        os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    _stop_on_signals()
    try:
        with contextlib.ExitStack() as stack:
            _run(settings, stack)
    except KeyboardInterrupt:
        return 0
    return 1


def _stop_on_signals() -> None:
    """Makes SIGINT and SIGTERM raise KeyboardInterrupt, so that the cluster drains."""

    def stop(number: int, frame: object) -> None:
        for name in (signal.SIGINT, signal.SIGTERM):  # a second one ends it at once
            signal.signal(name, signal.SIG_DFL)
        raise KeyboardInterrupt

    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, stop)


def _run(settings: Settings, stack: contextlib.ExitStack) -> None:
    """Starts each component on `stack`, then watches them. It returns only after a fault."""
    state = settings.state_dir
    lock = stack.enter_context(lock_state(state))
    run_dir = stack.enter_context(private_run_dir(state))
    stack.enter_context(reaped())
    if not settings.ray_address:  # there, routers may run on any node
        holder = stack.enter_context(hold_port(settings.host, settings.port))
        settings.port = holder.getsockname()[1]
    redis_url, redis_process = settings.redis_url, None
    if redis_url is None:
        redis_url, redis_process = stack.enter_context(
            private_redis(state / "redis", run_dir / "redis.sock", lock)
        )

    # A private Ray starts last, so that a wrong flag or a refused adapter is reported at once.
    ray_connection = connect_ray(settings.ray_address, state / "home", run_dir)
    on_gpu = wants_gpu(settings)
    if settings.ray_address:
        stack.enter_context(ray_connection)
        on_gpu = settings.device == "cuda" or (settings.device == "auto" and _gpus() > 0)
    blueprint = prepare(settings, redis_url, on_gpu)
    if not settings.ray_address:
        stack.enter_context(ray_connection)
    _stop_on_signals()  # Ray has set its own

    from lorafleet.cluster.deploy.application import running

    blueprint = dataclasses.replace(blueprint, device_share=_share(blueprint))
    with startup_progress.stages_bar(blueprint):
        stack.enter_context(running(blueprint))
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{settings.port}"
    if settings.log_format == "json":
        log.info("lorafleet serves %s at %s with its console under /ui.", settings.base_name, url)
    else:
        print(_welcome(settings, url), flush=True)
    while not (fault := ray_fault()):
        if redis_process and redis_process.poll() is not None:
            fault = f"The private Redis does not start again. See {state / 'redis' / 'redis.log'}."
            break
        time.sleep(0.5)
    log.error("%s", fault)


def _welcome(settings: Settings, url: str) -> str:
    question = {"role": "user", "content": "What is the capital of France?"}
    model = next(iter(settings.lora_modules), settings.base_name)
    body = json.dumps({"model": model, "temperature": 0, "max_tokens": 64, "messages": [question]})
    variable = "ADMIN" if settings.admin_key and not settings.api_key else "API"
    key = f' -H "Authorization: Bearer $LORAFLEET_{variable}_KEY"' if settings.has_key else ""
    return (
        f"\nlorafleet serves {settings.base_name} at {url}\n"
        f"The console is at {url}/ui, and the API's reference at {url}/docs\nTry:\n\n"
        f"  curl {url}/v1/chat/completions{key} -d {shlex.quote(body)}\n"
    )


def _gpus() -> int:
    import ray

    return int(ray.cluster_resources().get("GPU", 0))


def _share(blueprint: Blueprint) -> float:
    """Returns the fraction of a device for each stage, to the four places that Ray takes."""
    settings = blueprint.settings
    stages, devices = settings.most_pipelines * settings.pipeline_parallel_size, 1
    if blueprint.on_gpu:
        devices = _gpus() or (stages if settings.ray_address else 0)  # it may scale up from none
    if not devices:
        raise SetupError("--device cuda was given, but torch sees no GPU.")
    return math.floor(10_000 / math.ceil(stages / devices)) / 10_000
