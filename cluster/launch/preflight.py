"""The checks and registrations that precede any replica, under the launcher and KubeRay alike."""

import asyncio
import contextlib
import json
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import redis
from jinja2 import TemplateSyntaxError

from lorafleet.cluster.config.blueprint import Blueprint, absolute, describe
from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.deploy import known_weights
from lorafleet.cluster.launch.gpus import suited_to
from lorafleet.cluster.text.images import Images
from lorafleet.cluster.text.tokenization import read_generation
from lorafleet.registry.adapter.generation_config import GENERATION_CONFIG, unapplied_generation
from lorafleet.registry.documents import decode
from lorafleet.registry.errors import Outage, Refusal, SetupError
from lorafleet.registry.management.maintenance import review_at_start
from lorafleet.registry.management.migration import upgrade_records
from lorafleet.registry.management.service import Registry
from lorafleet.registry.models.chat_template import check_syntax
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import base_tokenizer
from lorafleet.registry.storage.store import Store
from lorafleet.registry.storage.tenant_record import DEFAULT_TENANT, name_of
from lorafleet.registry.uploads.sources import TRY_LATER, resolve
from lorafleet.replicas.execution.cards import Card
from lorafleet.replicas.execution.memory import longest_request

log = logging.getLogger(__name__)


def prepare(
    settings: Settings, redis_url: str, on_gpu: bool, cards: Sequence[Card] = ()
) -> Blueprint:
    """Checks the settings against the model, registers --lora-modules, and returns the blueprint.

    It raises SetupError for a wrong setting or a refused adapter, and Outage for a fault that may
    pass. The blueprint gives each stage a whole device, which the launcher lowers if stages
    outnumber devices.
    """
    settings.adapter_root = [absolute(root) for root in settings.adapter_root]
    blueprint = Blueprint(
        uuid.uuid4().hex[:12],
        settings,
        suited_to(cards, describe(settings, on_gpu)),
        redis_url,
        Store(absolute(settings.store or str(settings.state_dir / "store"))),
        _read_template(settings.chat_template),
        on_gpu,
        device_share=1.0,
    )
    longest_request(blueprint.deployment, blueprint.engine_options())
    base_tokenizer(blueprint.deployment)
    read_generation(blueprint.deployment)
    warn_of_generation_settings(blueprint.deployment)
    if blueprint.deployment.spec.vision:
        Images(blueprint.deployment, settings)
    with _reaching(blueprint):
        known_weights.recall_or_hash(blueprint)
        log.info("Adapters are packed under the fingerprint %s.", blueprint.deployment.fingerprint)
        asyncio.run(_prepare_registry(blueprint))
    return blueprint


def warn_of_generation_settings(deployment: Deployment) -> None:
    """Tells the operator which settings in the base's generation_config.json are not applied."""
    if (path := deployment.files.folder() / GENERATION_CONFIG).exists():
        document = dict(json.loads(path.read_bytes()))
        if settings := unapplied_generation(document, deployment.spec.rope.max_positions):
            log.warning("These settings of the base are not applied: %s.", ", ".join(settings))


def _read_template(given: str | None) -> str | None:
    """Returns the text of --chat-template, which is a file's path or the template itself."""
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


@contextlib.contextmanager
def _reaching(blueprint: Blueprint) -> Iterator[None]:
    """Turns the errors of Redis and the store into those of a start."""
    try:
        redis.ConnectionPool.from_url(blueprint.redis_url)
    except ValueError as error:
        raise SetupError(f"--redis-url: {error}") from error
    try:
        yield
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        raise SetupError(f"Redis refuses the user or password of --redis-url: {error}") from error
    except redis.RedisError as error:
        raise Outage(f"Redis does not answer: {error}") from error
    except OSError as error:
        raise Outage(f"Cannot use the store at {blueprint.store.location}: {error}") from error


async def _prepare_registry(blueprint: Blueprint) -> None:
    """Checks that the catalogue, the store and the base belong together, then preloads adapters."""
    settings, registry = blueprint.settings, blueprint.registry()
    try:
        await registry.pair(settings.allow_base_change)
        if settings.redis_url:
            for risk in await registry.catalogue.risks():
                log.warning("Redis may lose registered adapters: %s.", risk)
        await _warn_of_hidden_adapters(registry, settings.base_names)
        await upgrade_records(registry.catalogue)
        for name, source in settings.lora_modules.items():
            await _preload(registry, name, source)
        await review_at_start(registry)
    finally:
        await registry.close()


async def _warn_of_hidden_adapters(registry: Registry, base_names: list[str]) -> None:
    """Names the adapters that were registered before --served-model-name took their name."""
    for tenant in await registry.catalogue.tenants():
        for name in base_names:
            if (await registry.catalogue.record(tenant, name)).versions:
                log.warning(
                    "The tenant %s has an adapter called %s, but that name now gives the base "
                    "model. The adapter answers as %s:%s.",
                    *(name_of(tenant), name, base_names[0], name),
                )


async def _preload(registry: Registry, name: str, source: str) -> None:
    """Registers an entry of --lora-modules for the default tenant.

    Content that the name has had before is left alone, or a restart would undo a rollback.
    """
    try:
        async with registry.workspace() as space:
            plan = await registry.inspect(resolve(source), space, pack=True)
            if refusal := plan.verdict(registry.deployment.strict):
                raise refusal
            assert plan.digest is not None
            if await registry.catalogue.has_had(DEFAULT_TENANT, name, plan.digest):
                log.info(
                    "--lora-modules: %s has had this content before, and is left as it is.", name
                )
            elif refusal := (await registry.register(DEFAULT_TENANT, name, plan, space)).refusal:
                raise refusal
            await registry.catalogue.remember(DEFAULT_TENANT, name, plan.digest)
    except Refusal as refusal:
        kind = Outage if refusal.message.endswith(TRY_LATER) else SetupError
        raise kind(f"--lora-modules: {name} is refused ({refusal.code}). {refusal}") from None
