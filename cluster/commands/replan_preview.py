"""Plans every stored version under other flags, and writes nothing to the catalogue or store."""

import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import Any

from redis import RedisError
from rich.progress import MofNCompleteColumn

from lorafleet.cluster.common.progress_bars import bars
from lorafleet.cluster.config.blueprint import describe, wants_gpu
from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.launch.open_state import open_state
from lorafleet.registry.errors import Refusal, SetupError
from lorafleet.registry.management.intake import plan_upload
from lorafleet.registry.management.service import Registry
from lorafleet.registry.planning.plan import kinds
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.record import Record, Version
from lorafleet.registry.storage.store import adapter_key
from lorafleet.registry.storage.tenant_record import name_of
from lorafleet.registry.uploads.sandbox import Sandbox
from lorafleet.registry.uploads.scratch import scratch


def forecast(settings: Settings) -> list[dict[str, Any]]:
    """Returns a row for each stored version, whose `effect` is none, changed or refused.

    The state is open only while the records are read, since that may keep a server from starting.
    """
    deployment = describe(settings, wants_gpu(settings))
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            with open_state(settings) as (url, store):
                registry = Registry(deployment, Catalogue(url), store, root)
                records = asyncio.run(_read(registry))
        except (RedisError, ValueError) as error:
            raise SetupError(f"Cannot read the catalogue in Redis: {error}") from error
        sandbox = stack.enter_context(contextlib.closing(Sandbox(fork=True)))
        shown = stack.enter_context(bars(MofNCompleteColumn()))
        versions = [
            (*place, record, n) for place, record in records.items() for n in record.versions
        ]
        return [
            {"tenant": name_of(tenant), "name": name, "version": n, "active": n in record.traffic}
            | _effect(registry, sandbox, tenant, record.versions[n])
            for tenant, name, record, n in shown.track(versions, description="Planning")
        ]


async def _read(registry: Registry) -> dict[tuple[str, str], Record]:
    catalogue, store = registry.catalogue, registry.store
    try:
        meta = await catalogue.meta()
        if not meta or meta["id"] != store.identity():
            raise SetupError(
                f"This Redis holds no catalogue of the store at {store.location}. Give the "
                "--state-dir, or the --redis-url and --store, that the server has."
            )
        return {
            (tenant, name): record
            for tenant in await catalogue.tenants()
            async for page in catalogue.pages(tenant)
            for name, record in page.items()
        }
    finally:
        await registry.close()


def _effect(registry: Registry, sandbox: Sandbox, tenant: str, version: Version) -> dict[str, str]:
    """Plans one version again from its upload, and compares that with what its owner agreed to."""
    key, store = adapter_key(tenant, version.digest), registry.store
    with scratch(registry.scratch_root, floor=0) as space:
        try:
            store.get_upload(key, space.folder("upload"))
            plan = plan_upload(sandbox, space, registry.deployment, pack=False)
        except FileNotFoundError:
            plan = None
        except OSError as error:
            raise SetupError(f"Cannot read the store at {store.location}: {error}") from error
        except Refusal as refusal:
            return {"effect": "refused", "code": refusal.code, "message": refusal.message}
    if plan is None or plan.digest != version.digest:
        message = "Its stored files are missing or damaged. Upload it again."
        return {"effect": "refused", "code": "adapter_damaged", "message": message}
    if objection := registry.objection(plan, version):
        return {"effect": "refused", "code": objection.code, "message": objection.message}
    lost = set(plan.lost)
    if gained := [module for module in version.agreed[-1] if module not in lost]:
        message = (
            f"{len(gained)} modules that it was registered without would apply: {kinds(gained)}."
        )
        return {"effect": "changed", "code": "wider_coverage", "message": message}
    return {"effect": "none"}
