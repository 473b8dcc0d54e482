"""`lorafleet serve`: starts a cluster, waits for a signal, drains it and leaves nothing behind."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import math
import os
import shlex
import signal
import time
import uuid
from pathlib import Path

from jinja2 import TemplateSyntaxError
from redis import RedisError

from lorafleet.cluster.blueprint import DEFAULT_TENANT, Blueprint, absolute, describe, wants_gpu
from lorafleet.cluster.claims import claim_port, claim_run_dir, claim_state
from lorafleet.cluster.dialects import read_generation
from lorafleet.cluster.images import Images
from lorafleet.cluster.logs import configure_logs
from lorafleet.cluster.private_ray import connect_ray
from lorafleet.cluster.private_redis import private_redis
from lorafleet.cluster.reaper import reaped
from lorafleet.cluster.settings import Settings
from lorafleet.registry.documents import decode
from lorafleet.registry.errors import Refusal, SetupError
from lorafleet.registry.service import Registry
from lorafleet.registry.sources import resolve
from lorafleet.registry.store import Store
from lorafleet.registry.templates import check_syntax
from lorafleet.registry.tokenizer import base_tokenizer
from lorafleet.replicas.memory import longest_request

log = logging.getLogger(__name__)


def serve(settings: Settings) -> int:
    configure_logs(settings)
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
    def stop(number: int, frame: object) -> None:
        for name in (signal.SIGINT, signal.SIGTERM):  # a second one ends it at once
            signal.signal(name, signal.SIG_DFL)
        raise KeyboardInterrupt

    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, stop)


def _run(settings: Settings, stack: contextlib.ExitStack) -> None:
    state = settings.state_dir
    lock = stack.enter_context(claim_state(state))
    run_dir = stack.enter_context(claim_run_dir(state))
    stack.enter_context(reaped())
    if not settings.ray_address:  # there, routers may run on any node
        settings.port = stack.enter_context(claim_port(settings.host, settings.port)).getsockname()[
            1
        ]
    settings.adapter_root = [absolute(root) for root in settings.adapter_root]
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
    blueprint = Blueprint(
        uuid.uuid4().hex[:12],
        settings,
        describe(settings, on_gpu),
        redis_url,
        Store(absolute(settings.store or str(state / "store"))),
        _read_template(settings.chat_template),
        on_gpu,
        device_share=1.0,
    )
    longest_request(blueprint.deployment, blueprint.engine_options())
    base_tokenizer(blueprint.deployment)
    read_generation(blueprint.deployment)
    if blueprint.deployment.spec.vision:
        Images(blueprint.deployment, settings)
    log.info("Reading the weights of %s.", settings.model)
    log.info("Adapters are packed under the fingerprint %s.", blueprint.deployment.fingerprint)
    asyncio.run(_prepare_registry(blueprint))
    if not settings.ray_address:
        stack.enter_context(ray_connection)
    _stop_on_signals()  # Ray has set its own

    from lorafleet.cluster.application import running

    stack.enter_context(running(dataclasses.replace(blueprint, device_share=_share(blueprint))))
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    print(_welcome(settings, f"http://{host}:{settings.port}"), flush=True)
    while redis_process is None or redis_process.poll() is None:
        time.sleep(0.5)
    log.error("The private Redis has stopped. Its log is %s.", state / "redis" / "redis.log")


def _welcome(settings: Settings, url: str) -> str:
    question = {"role": "user", "content": "What is the capital of France?"}
    model = next(iter(settings.lora_modules), settings.base_name)
    body = json.dumps({"model": model, "temperature": 0, "max_tokens": 64, "messages": [question]})
    key = ' -H "Authorization: Bearer $LORAFLEET_API_KEY"' if settings.has_key else ""
    return (
        f"\nlorafleet serves {settings.base_name} at {url}\nTry:\n\n"
        f"  curl {url}/v1/chat/completions{key} -d {shlex.quote(body)}\n"
    )


def _gpus() -> int:
    import ray

    return int(ray.cluster_resources().get("GPU", 0))


def _share(blueprint: Blueprint) -> float:
    """With fewer devices than stages, they share; Ray takes fractions to four places."""
    settings = blueprint.settings
    stages, devices = settings.pipelines * settings.pipeline_parallel_size, 1
    if blueprint.on_gpu:
        devices = _gpus() or (stages if settings.ray_address else 0)  # it may scale up from none
    if not devices:
        raise SetupError("--device cuda was given, but torch sees no GPU.")
    return math.floor(10_000 / math.ceil(stages / devices)) / 10_000


def _read_template(given: str | None) -> str | None:
    if given is None:
        return None
    try:
        template = (
            given
            if "{" in given and not os.path.exists(given)
            else decode(Path(given).read_bytes())
        )
        check_syntax(template)
    except (OSError, UnicodeError, TemplateSyntaxError) as error:
        raise SetupError(f"--chat-template: {error}") from error
    return template


async def _prepare_registry(blueprint: Blueprint) -> None:
    settings = blueprint.settings
    try:
        registry = blueprint.registry()
    except ValueError as error:
        raise SetupError(f"--redis-url: {error}") from error
    try:
        await registry.pair(settings.allow_base_change)
        if settings.redis_url:
            for risk in await registry.catalogue.risks():
                log.warning("Redis may lose registered adapters: %s.", risk)
        for name, source in settings.lora_modules.items():
            await _preload(registry, name, source)
    except RedisError as error:
        raise SetupError(f"Redis does not answer: {error}") from error
    except OSError as error:
        raise SetupError(f"Cannot use the store at {blueprint.store.location}: {error}") from error
    finally:
        await registry.close()


async def _preload(registry: Registry, name: str, source: str) -> None:
    """Content that the name has had before is left alone, or a restart would undo a rollback."""
    try:
        async with registry.workspace() as space:
            plan = await registry.inspect(resolve(source), space, pack=True)
            if refusal := plan.verdict(registry.deployment.strict):
                raise refusal
            record = await registry.catalogue.record(DEFAULT_TENANT, name)
            assert plan.digest is not None
            if record.find(plan.digest) or plan.digest in record.past_digests:
                log.info(
                    "--lora-modules: %s has had this content before, and is left as it is.", name
                )
            elif refusal := (await registry.register(DEFAULT_TENANT, name, plan, space)).refusal:
                raise refusal
    except Refusal as refusal:
        raise SetupError(f"--lora-modules: {name} is refused ({refusal.code}). {refusal}") from None
