"""Registering, looking up and deleting adapters: the catalogue and the store, kept in step."""

import asyncio
import contextlib
import errno
import logging
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from cachetools import LRUCache

from lorafleet.registry.catalogue import Catalogue
from lorafleet.registry.deployment import Deployment
from lorafleet.registry.errors import Refusal, SetupError
from lorafleet.registry.intake import plan_upload, refused_plan, take_in
from lorafleet.registry.plan import PLAN, Plan, kinds
from lorafleet.registry.record import Record, Version
from lorafleet.registry.sandbox import SandboxPool
from lorafleet.registry.scratch import Scratch, scratch
from lorafleet.registry.sources import Parts, Source
from lorafleet.registry.store import Store, adapter_key, packed_folder, upload_folder
from lorafleet.registry.text import TEXT, Text

log = logging.getLogger(__name__)
_PLANS_CACHED = 1024


class StoreDamage(Exception):
    """A stored file is missing or not as it was written. Uploading the adapter again repairs it."""


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    refusal: Refusal | None = None
    version: int | None = None
    created: bool = False
    active: bool = False


class Registry:
    def __init__(
        self, deployment: Deployment, catalogue: Catalogue, store: Store, scratch_root: Path
    ) -> None:
        self.deployment, self.catalogue, self.store = deployment, catalogue, store
        self.scratch_root = scratch_root
        self.sandboxes = SandboxPool(2)
        self._plans: LRUCache[str, tuple[Plan, Text]] = LRUCache(_PLANS_CACHED)

    async def close(self) -> None:
        self.sandboxes.close()
        await self.catalogue.close()

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Scratch]:
        stack = contextlib.ExitStack()
        try:
            yield await asyncio.to_thread(stack.enter_context, scratch(self.scratch_root))
        finally:
            await asyncio.to_thread(stack.close)  # removing gigabytes takes a while

    async def pair(self, allow_base_change: bool) -> None:
        """Makes sure that the catalogue, the store and the base model belong together."""
        async with self.catalogue.locked("meta"):
            meta, stored = await self.catalogue.meta(), self.store.identity()
            fresh = not meta and self.store.is_empty()  # also after a first start that was cut off
            if meta.get("id") != stored and not fresh:
                raise SetupError(
                    f"The catalogue in Redis (id {meta.get('id', 'none')}) and the store at "
                    f"{self.store.location} (id {stored or 'none'}) do not belong together. Point "
                    "--redis-url and --store at the pair that was used before."
                )
            base = self.deployment.base_identity
            if meta.get("base", base) != base and not allow_base_change:
                raise SetupError(
                    "The catalogue's adapters were registered on other base weights. Serve that "
                    "model, use another --state-dir, or pass --allow-base-change."
                )
            identity = stored or uuid.uuid4().hex
            if stored is None:
                async with self.workspace() as space:
                    self.store.set_identity(identity, space.folder("mark"))
            await self.catalogue.set_meta(identity, base)

    async def inspect(self, source: Source | Parts, space: Scratch, pack: bool) -> Plan:
        return await self.sandboxes.run(take_in, source, space, self.deployment, pack)

    async def register(
        self,
        tenant: str,
        name: str,
        plan: Plan,
        space: Scratch,
        strict: bool = False,
        activate: bool | None = None,
        dry_run: bool = False,
    ) -> Outcome:
        """Stores what `inspect` left in the workspace, unless the verdict is a refusal."""
        refusal = plan.verdict(strict or self.deployment.strict)
        if refusal is None and dry_run:
            assert plan.digest is not None
            return Outcome(
                plan, version=(await self.catalogue.record(tenant, name)).find(plan.digest)
            )
        if refusal is None:
            try:
                return await self._commit(tenant, name, plan, space, activate)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                refusal = Refusal("no_space", "The adapter store is full. Delete some adapters.")
                plan = refused_plan(refusal)
        if not dry_run:
            await self.catalogue.count_rejection(tenant, refusal.code)
            log.info("Refused %s of %s: %s: %r", name, tenant, refusal.code, refusal.message)
        return Outcome(plan, refusal)

    async def _commit(
        self, tenant: str, name: str, plan: Plan, space: Scratch, activate: bool | None
    ) -> Outcome:
        assert plan.digest is not None
        digest, key, lost = plan.digest, adapter_key(tenant, plan.digest), plan.lost
        fingerprint = self.deployment.fingerprint

        async def change(record: Record) -> Outcome:
            number = known = record.find(digest)
            if number is None:
                number = record.add(Version(digest, int(time.time()), plan.upload_bytes, [lost]))
            elif activate and not record.versions[number].allows(lost):
                record.versions[number].agreed.append(lost)
            if activate or (
                activate is None
                and (plan.is_full or not await self._serves_in_full(tenant, record, digest))
            ):
                record.traffic = {number: 100}
            active = number in record.traffic and record.versions[number].allows(lost)
            return Outcome(plan, None, number, known is None, active)

        async with self.catalogue.locked(key) as confirm_lock:
            await self.catalogue.mark(key)
            await asyncio.to_thread(self.store.put, space.folder("upload"), upload_folder(key))
            await asyncio.to_thread(
                self.store.put, space.folder("packed"), packed_folder(key, fingerprint)
            )
            await self.catalogue.set_summary(key, fingerprint, plan.summary())
            await confirm_lock()
            outcome = await self.catalogue.update(tenant, name, change)
        await self.catalogue.unmark(key)
        skipped = [module.path for module in plan.modules if not module.applied]
        log.info(
            "Registered %s@%d of %s. Applied: %s. Skipped: %s.",
            *(name, outcome.version, tenant),
            *(kinds([module.path for module in plan.applied]), kinds(skipped) or "nothing"),
        )
        return outcome

    async def _serves_in_full(self, tenant: str, record: Record, other_than: str) -> bool:
        for number in record.traffic:
            if (digest := record.versions[number].digest) != other_than:
                with contextlib.suppress(StoreDamage):  # then it serves nothing
                    if (await self.plan(adapter_key(tenant, digest)))[0].is_full:
                        return True
        return False

    def objection(self, plan: Plan, version: Version) -> Refusal | None:
        """Why a stored version cannot be served by today's deployment, if it cannot."""
        if refusal := plan.verdict(self.deployment.strict):
            return refusal
        if version.allows(plan.lost) or not (shortfall := plan.shortfall()):
            return None
        advice = "It covered more when it was registered. To accept this, register it again with"
        return Refusal(shortfall.code, f"{shortfall} {advice} activate=true.")

    async def plan(self, key: str) -> tuple[Plan, Text]:
        """The plan under today's flags, made again from the upload if there is none yet."""
        found = self._plans.get(key) or await asyncio.to_thread(self._read_plan, key)
        if found is None:
            async with self.catalogue.locked(key):
                found = await asyncio.to_thread(self._read_plan, key) or await self._replan(key)
        self._plans[key] = found
        return found

    def _read_plan(self, key: str) -> tuple[Plan, Text] | None:
        folder = packed_folder(key, self.deployment.fingerprint)
        try:
            plan = msgspec.json.decode(self.store.read(f"{folder}/{PLAN}"), type=Plan)
            if plan.refused:
                return plan, Text()
            return plan, msgspec.json.decode(self.store.read(f"{folder}/{TEXT}"), type=Text)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            log.warning("The stored plan of %s is damaged, and is made again: %s", key, error)
            return None

    async def _replan(self, key: str) -> tuple[Plan, Text]:
        damage = StoreDamage("The adapter's stored files are missing or damaged. Upload it again.")
        fingerprint = self.deployment.fingerprint
        async with self.workspace() as space:
            try:
                sizes = await asyncio.to_thread(self.store.sizes, upload_folder(key))
                await asyncio.to_thread(space.reserve, sum(sizes.values()))
                await asyncio.to_thread(self.store.get, upload_folder(key), space.folder("upload"))
            except FileNotFoundError:
                raise damage from None
            plan = await self.sandboxes.run(plan_upload, space, self.deployment, True)
            if adapter_key(key.partition("/")[0], plan.digest or "") != key:
                raise damage
            await asyncio.to_thread(
                self.store.put, space.folder("packed"), packed_folder(key, fingerprint)
            )
        await self.catalogue.set_summary(key, fingerprint, plan.summary())
        log.info("Planned %s again: %d modules apply.", key, sum(plan.summary().layers.values()))
        if (found := await asyncio.to_thread(self._read_plan, key)) is None:
            raise damage
        return found
