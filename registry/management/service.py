"""The registry registers, changes and deletes adapters, keeping catalogue and store in step."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET, structs

from lorafleet.registry.adapter.tasks import Tasks
from lorafleet.registry.adapter.tokenizer_files import TextSettings
from lorafleet.registry.errors import Denied, Refusal, SetupError, StoreAway, StoreDamage
from lorafleet.registry.management.intake import refused_plan, take_in
from lorafleet.registry.management.isolation import GrowingPool, in_own_thread
from lorafleet.registry.management.plan_cache import PlanCache
from lorafleet.registry.management.workspaces import Workspaces
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.footprint import Footprints
from lorafleet.registry.planning.plan import Plan, Refused, Summary, kinds
from lorafleet.registry.planning.trained_on import verdict_on
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.change_feed import OPERATOR, AuditedAction
from lorafleet.registry.storage.record import Record, Version
from lorafleet.registry.storage.record_patch import RecordPatch, no_adapter, require_version
from lorafleet.registry.storage.storage_quota import QUOTA_EXCEEDED, no_slot_to_pin
from lorafleet.registry.storage.store import Store, adapter_key, is_full
from lorafleet.registry.storage.stored_verdicts import StoredVerdict
from lorafleet.registry.storage.tenant_record import DEFAULT_TENANT, name_of
from lorafleet.registry.uploads.sandbox import SandboxPool
from lorafleet.registry.uploads.scratch import Scratch
from lorafleet.registry.uploads.sources import Source, UploadedFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """Says how a registration ended: with a refusal, or with a version, new or known."""

    plan: Plan
    refusal: Refusal | None = None
    version: int | None = None
    created: bool = False
    active: bool = False
    objection: Refusal | None = None  # why today's flags bar the known version, if they do


class Registry:
    """This is the way in to a deployment's adapters. Every `tenant` is a tenant's id.

    A registration takes a `workspace`, lets `inspect` plan the adapter there, and ends in
    `register`. Files are durable before the catalogue names them, so a crash leaves only garbage.
    """

    def __init__(
        self,
        deployment: Deployment,
        catalogue: Catalogue,
        store: Store,
        scratch_root: Path,
        slots: int = 1,
        bases: Sequence[str] | None = None,
        footprints: Footprints | None = None,
    ) -> None:
        """`bases` is --require-base."""
        self.deployment, self.catalogue, self.store = deployment, catalogue, store
        self.scratch_root, self.slots, self._bases = scratch_root, slots, bases
        self.footprints = footprints or Footprints(deployment)
        self.sandboxes = GrowingPool(lambda: SandboxPool(1))
        self._spaces = Workspaces(scratch_root, catalogue)
        self.plans = PlanCache(deployment, catalogue, store, self.sandboxes, self._spaces.folder)

    async def close(self) -> None:
        self.sandboxes.close()
        await self.catalogue.close()

    def workspace(self, tenant: str = DEFAULT_TENANT) -> AbstractAsyncContextManager[Scratch]:
        """Opens a scratch folder for one of the tenant's uploads."""
        return self._spaces.for_upload(tenant)

    def download_space(self, tenant: str) -> AbstractAsyncContextManager[Scratch]:
        """Opens a scratch folder for one of the tenant's downloads."""
        return self._spaces.for_download(tenant)

    def turn(self, tenant: str) -> AbstractAsyncContextManager[None]:
        """Waits until the tenant may use one of `sandboxes` on files that are at hand."""
        return self._spaces.turn(tenant, UploadedFiles(()))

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
                    "The catalogue's adapters were registered on other base weights, or under "
                    "another --quantization. Serve that model, use another --state-dir, or pass "
                    "--allow-base-change."
                )
            identity = stored or uuid.uuid4().hex
            if stored is None:
                async with self._spaces.folder() as space:
                    self.store.set_identity(identity, space.folder("mark"))
            await self.catalogue.set_meta(identity, base)
            await self.catalogue.renew_fingerprint(self.deployment.fingerprint)

    async def inspect(
        self,
        source: Source | UploadedFiles,
        space: Scratch,
        pack: bool,
        tenant: str = DEFAULT_TENANT,
    ) -> Plan:
        """Fetches and plans an adapter in `space`, and with `pack` makes its packed form."""
        async with self._spaces.turn(tenant, source):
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
        actor: str = OPERATOR,
        replace: bool = True,
        pinned: bool | None = None,
        keep_versions: int | None = None,
        require_base: bool = False,
    ) -> Outcome:
        """Stores what `inspect` left in the workspace, unless the verdict is a refusal."""
        bases = self._bases or () if require_base else self._bases
        refusal = verdict_on(plan, self.deployment, strict, bases)
        if not plan.refused and (too_large := self.footprints.too_large(plan)):
            refusal = too_large
            plan = structs.replace(plan, refused=Refused(refusal.code, refusal.message))
        patch = RecordPatch(pinned=pinned, keep_versions=keep_versions or UNSET)
        change = functools.partial(self._add, tenant, name, plan, activate, replace, patch)
        update = functools.partial(
            self.catalogue.update,
            tenant,
            name,
            change,
            AuditedAction(actor, "register"),
            self.slots - 1,
        )
        try:
            if refusal and refusal.code == QUOTA_EXCEEDED:  # its files outgrew the workspace
                raise Denied(refusal.code, refusal.status, refusal.message)
            if refusal is None:
                outcome = await update(rehearse=True)
                if dry_run:
                    known = None if outcome.created else outcome.version
                    return Outcome(plan, version=known, objection=outcome.objection)
                async with self._storing(adapter_key(tenant, plan.digest or ""), plan, space):
                    outcome = await update()
                skipped = kinds([module.path for module in plan.modules if not module.applied])
                log.info(
                    "Registered %s@%d of %s. Applied: %s. Skipped: %s.",
                    *(name, outcome.version, name_of(tenant)),
                    *(kinds([module.path for module in plan.applied]), skipped or "nothing"),
                )
                return outcome
        except Denied as denied:
            if denied.code == QUOTA_EXCEEDED and not dry_run:
                await self.catalogue.count_rejection(tenant, denied.code)
            raise
        except OSError as error:
            if not is_full(error):
                raise
            refusal = Refusal("no_space", "The adapter store is full. Delete some adapters.")
            plan = refused_plan(refusal)
        if not dry_run:
            await self.catalogue.count_rejection(tenant, refusal.code)
            log.info("Refused %s of %s: %s: %r", name, name_of(tenant), refusal.code, str(refusal))
        return Outcome(plan, refusal)

    async def amend(self, tenant: str, name: str, amendment: RecordPatch, actor: str) -> Record:
        """Applies a patch to a name. It gives no traffic to a version that cannot be served."""

        async def change(record: Record) -> Record:
            before, was_pinned = record.traffic, record.pinned
            amendment.apply(name, record)
            if amendment.traffic is not None:
                await self.check_traffic(tenant, record, before)
            if len(record.traffic) > 1 and record.traffic.keys() - before.keys():
                await self._require_one_task(tenant, name, record)
            if record.pinned and not was_pinned and record.current:
                plan, _ = await self.plan_of(tenant, record.versions[record.current])
                await self._leave_room(plan)
            return record

        deed = AuditedAction(actor, "change")
        return await self.catalogue.update(tenant, name, change, deed, self.slots - 1)

    async def delete(self, tenant: str, name: str, number: int | None, actor: str) -> None:
        """Deletes one version, or all. It touches no file, so a full or damaged store is no bar."""

        async def change(record: Record) -> None:
            if not record.versions:
                raise no_adapter(name)
            if number is not None:
                require_version(name, record, number)
            if number in record.traffic:
                advice = f"Activate another version, or delete {name}."
                raise Denied("version_in_use", 409, f"{name}@{number} has traffic. {advice}")
            for doomed in [n for n in record.versions if number in (None, n)]:
                record.remove(doomed)

        await self.catalogue.update(tenant, name, change, AuditedAction(actor, "delete"))

    async def forget(self, tenant: str, name: str, actor: str) -> None:
        """Deletes a name with its record, so that its next version would be number 1 again."""

        async def change(record: Record) -> None:
            if not record.versions:
                raise no_adapter(name)
            record.forget()

        await self.catalogue.update(tenant, name, change, AuditedAction(actor, "delete"))

    async def check_traffic(self, tenant: str, record: Record, before: dict[int, int]) -> None:
        """Refuses a split that sends calls to a barred version, unless fewer than `before` did.

        A version that had traffic is not held up by a store that is away, so a canary can be ended.
        """
        total, total_before = sum(record.traffic.values()), sum(before.values())
        for number, weight in record.traffic.items():
            if weight * total_before >= before.get(number, 0) * total:
                version = record.versions[number]
                with contextlib.suppress(*[StoreAway] if number in before else []):
                    plan, _ = await self.plan_of(tenant, version)
                    if objection := self.objection(plan, version):
                        raise Denied(objection.code, 409, f"Version {number}: {objection}")

    def objection(
        self, plan: Plan | StoredVerdict, version: Version, summary: Summary | None = None
    ) -> Refusal | None:
        """Says why today's deployment cannot serve a stored version, or returns None if it can."""
        if refusal := plan.verdict(self.deployment.strict):
            return refusal
        sized = plan if isinstance(plan, Plan) else summary
        if sized and (refusal := self.footprints.too_large(sized)):
            return refusal
        if version.allows(plan.lost) or not (shortfall := plan.shortfall()):
            return None
        advice = 'To serve the rest, PATCH this version with {"accept_coverage": true}.'
        return Refusal(shortfall.code, f"{shortfall} It covered more when registered. {advice}")

    async def plan(self, key: str, stored: int = 0) -> tuple[Plan, TextSettings]:
        """Returns the plan under today's flags, made again from the upload if there is none yet."""
        return await self.plans.get(key, stored)

    async def plan_of(self, tenant: str, version: Version) -> tuple[Plan, TextSettings]:
        return await self.plan(adapter_key(tenant, version.digest), version.stored)

    @contextlib.asynccontextmanager
    async def _storing(self, key: str, plan: Plan, space: Scratch) -> AsyncIterator[None]:
        """Stores an adapter's files, and keeps the collector off them while the block commits."""
        async with self.catalogue.locked(key) as confirm_lock:
            await self.catalogue.mark(key)
            await in_own_thread(self.store.put_upload, space.folder("upload"), key)
            await self.plans.put(key, plan, space)
            await confirm_lock()
            yield
        await self.catalogue.unmark(key)

    async def _add(
        self,
        tenant: str,
        name: str,
        plan: Plan,
        activate: bool | None,
        replace: bool,
        patch: RecordPatch,
        record: Record,
    ) -> Outcome:
        """Puts the content into `record` as a version, and decides whether it gets the traffic.

        Unless `activate` says, it does, except where it would replace full coverage with less, or
        is a known version that today's flags bar.
        """
        assert plan.digest is not None
        digest, lost = plan.digest, plan.lost
        number = known = record.find(digest)
        if not replace and record.traffic.keys() - {known}:
            raise Denied("name_in_use", 400, f"{name} is served already, with other content.")
        if number is None:
            number = record.add(Version(digest, int(time.time()), plan.upload_bytes, [lost]))
        elif activate and not record.versions[number].allows(lost):
            record.versions[number].agreed.append(lost)
        record.versions[number].mix = plan.mix or record.versions[number].mix
        record.versions[number].stored = time.time_ns() // 1000
        objection = self.objection(plan, record.versions[number])
        if activate or (
            activate is None
            and not objection
            and (plan.is_full or not await self._serves_in_full(tenant, record, digest))
        ):
            record.traffic = {number: 100}
        if patch.pinned and not record.pinned:
            await self._leave_room(plan)
        patch.apply(name, record)
        if number in record.surplus:  # this very write would prune it, so it comes back as new
            anew = structs.replace(record.versions.pop(number), created=int(time.time()))
            anew.metadata_bytes = 0
            number, known = record.add(anew), None
        active = number in record.traffic and not objection
        return Outcome(plan, None, number, known is None, active, objection)

    async def _require_one_task(self, tenant: str, name: str, record: Record) -> None:
        """Refuses a split under which every route would fail for a share of its calls."""
        firsts: dict[Tasks, int] = {}
        for number in record.traffic:
            with contextlib.suppress(StoreDamage, StoreAway):  # `check_traffic` has judged that
                if not (plan := (await self.plan_of(tenant, record.versions[number]))[0]).refused:
                    firsts.setdefault(plan.tasks, number)
        if firsts and not set.intersection(*map(set, firsts)):
            own = ", and ".join(f"{name}@{n} is to {tasks[0]}" for tasks, n in firsts.items())
            message = f"A split needs versions that answer the same route, but {own}."
            raise Denied("wrong_task", 400, message)

    async def _serves_in_full(self, tenant: str, record: Record, other_than: str) -> bool:
        """Says whether the name's traffic goes to some other content that applies in full."""
        for version in (record.versions[number] for number in record.traffic):
            if version.digest != other_than:
                with contextlib.suppress(StoreDamage):  # then it serves nothing
                    if (await self.plan_of(tenant, version))[0].is_full:
                        return True
        return False

    async def _leave_room(self, plan: Plan) -> None:
        """Refuses a pin that would take more than half of a pool, or else the last wide slot."""
        if not ((pools := self.footprints.pools()) or plan.wide):
            return
        plans = [plan]
        for key in await self.catalogue.pinned():
            with contextlib.suppress(StoreDamage):  # then it holds no slot
                plans.append((await self.plan(key))[0])
        if pools:
            taken = map(sum, zip(*map(self.footprints.sizes, plans), strict=True))
            if any(2 * size > pool for size, pool in zip(taken, pools, strict=True)):
                message = "Pinned adapters may take half of --lora-pool-gb. Unpin another first."
                raise Denied("no_slot_to_pin", 409, message)
        elif sum(own.wide for own in plans) >= self.deployment.saved_module_slots:
            raise no_slot_to_pin("--saved-module-slots")
