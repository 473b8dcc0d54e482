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
from lorafleet.cluster.common.progress_bars import polling
from lorafleet.cluster.config.blueprint import Blueprint, fraction_of_a_device, wants_gpu
from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.deploy import startup_progress
from lorafleet.cluster.host.locks import hold_port, lock_state, private_run_dir
from lorafleet.cluster.host.log_relay import relaying_logs
from lorafleet.cluster.host.private_ray import connect_ray, explaining, ray_fault
from lorafleet.cluster.host.private_redis import PrivateRedis, private_redis
from lorafleet.cluster.host.ray_log import RayLog
from lorafleet.cluster.host.reaper import reaped
from lorafleet.cluster.launch.gpus import inspect_cards
from lorafleet.cluster.launch.preflight import prepare
from lorafleet.registry.errors import SetupError

log = logging.getLogger(__name__)
_REASSURE_SECONDS = 30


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
    """Starts the cluster on `stack`, then watches it. It returns only after a fault."""
    began = time.monotonic()

    def reassure() -> None:
        log.info(
            "Still starting after %d s, which is normal for a large model or a busy host.",
            time.monotonic() - began,
        )

    with polling(reassure, _REASSURE_SECONDS):
        redis, ray_log = _start(settings, stack)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{settings.port}"
    if settings.log_format == "json":
        log.info("lorafleet serves %s at %s with its console under /ui.", settings.base_name, url)
    else:
        print(_welcome(settings, url), flush=True)
    log.error("%s", _watch(redis, ray_log))


def _start(settings: Settings, stack: contextlib.ExitStack) -> tuple[PrivateRedis | None, RayLog]:
    """Starts each component on `stack`, and returns once the cluster serves."""
    state = settings.state_dir
    lock = stack.enter_context(lock_state(state))
    run_dir = stack.enter_context(private_run_dir(state))
    stack.enter_context(reaped())
    if not settings.ray_address:  # there, routers may run on any node
        holder = stack.enter_context(hold_port(settings.host, settings.port))
        settings.port = holder.getsockname()[1]
    redis_url, redis = settings.redis_url, None
    if redis_url is None:
        redis_url, redis = stack.enter_context(
            private_redis(state / "redis", run_dir / "redis.sock", lock)
        )
        redis.poll()  # reserves room for its log, before a download can fill the disk
    ray_log = stack.enter_context(contextlib.closing(RayLog(state / "ray.log")))

    def join_ray(doing: str) -> None:
        log.info("%s Ray, whose own messages go to %s.", doing, ray_log.path)
        stack.enter_context(connect_ray(settings.ray_address, state / "home", run_dir, ray_log))

    # A private Ray starts last, so that a wrong flag or a refused adapter is reported at once.
    on_gpu = wants_gpu(settings)
    if settings.ray_address:
        join_ray("Joining")
        on_gpu = settings.device == "cuda" or (settings.device == "auto" and _gpus() > 0)
    cards = inspect_cards(settings, through_ray=bool(settings.ray_address)) if on_gpu else []
    blueprint = prepare(settings, redis_url, on_gpu, cards)
    if not settings.ray_address:
        stack.enter_context(relaying_logs(run_dir / "log.sock"))
        join_ray("Starting")
    _stop_on_signals()  # Ray has set its own

    from lorafleet.cluster.deploy.application import running

    blueprint = dataclasses.replace(blueprint, device_share=_share(blueprint))
    log.info("Starting the routers and the stages, which load the model. This is the longest wait.")
    with explaining("The cluster did not start", ray_log), startup_progress.stages_bar(blueprint):
        stack.enter_context(running(blueprint))
    return redis, ray_log


def _watch(redis: PrivateRedis | None, ray_log: RayLog) -> str:
    """Keeps the private Redis running, and returns the fault that ends the cluster.

    Ray is silent while all is well, so what it says now, such as that it replaces a replica, is
    pointed to once a minute.
    """
    started, told = time.monotonic(), -math.inf
    while not (fault := ray_fault()):
        if redis and redis.poll() is not None:
            return f"The private Redis does not start again:\n{redis.last_words()}"
        if (now := time.monotonic()) < started + 2:  # the last lines of the start are on their way
            ray_log.news = None
        elif ray_log.news and now > told + 60:
            log.warning("Ray reports %r. More is in %s.", ray_log.news[:300], ray_log.path)
            ray_log.news, told = None, now
        time.sleep(0.5)
    return f"{fault} See {ray_log.path}."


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
    """Returns the fraction of a device for each stage or shard."""
    settings, devices = blueprint.settings, 1
    if blueprint.on_gpu:  # a Ray of the operator's may scale up from none
        devices = _gpus() or (settings.most_processes if settings.ray_address else 0)
    if not devices:
        raise SetupError("--device cuda was given, but Ray sees no GPU.")
    return fraction_of_a_device(settings, devices)
