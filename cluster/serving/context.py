"""This module holds what a router's routes share, and finds what serves a model's name."""

import re
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace

from lorafleet.cluster.accounting.call_counters import CallCounters
from lorafleet.cluster.accounting.quotas import Quotas
from lorafleet.cluster.accounting.refusals import Refusals
from lorafleet.cluster.accounting.tally import UsageTally
from lorafleet.cluster.accounting.usage import UsageLedger
from lorafleet.cluster.accounting.version_stats import VersionStats
from lorafleet.cluster.common.errors import ApiError, as_api_error
from lorafleet.cluster.common.turns import CURRENT, current_call, in_thread
from lorafleet.cluster.config.blueprint import Blueprint
from lorafleet.cluster.dispatch.pipeline_client import Pipeline, PipelineClient
from lorafleet.cluster.serving.canary import draw_version
from lorafleet.cluster.serving.pauses import Pauses
from lorafleet.cluster.text.images import Images
from lorafleet.cluster.text.tokenization import Dialect, Dialects
from lorafleet.registry.adapter.tasks import Tasks
from lorafleet.registry.management.inventory import Inventory
from lorafleet.registry.management.maintainer import Maintainer
from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.planning.report import report
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.record import Record, is_name
from lorafleet.registry.storage.record_patch import no_adapter, no_version
from lorafleet.registry.storage.store import adapter_key
from lorafleet.registry.storage.tenant_record import Tenant, name_of
from lorafleet.replicas.messages import AdapterRef

_VERSION = re.compile(r"[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Target:
    """A target is what a call runs on: the base model, or one version of a tenant's adapter."""

    tenant: str
    adapter: AdapterRef | None
    dialect: Dialect
    headers: dict[str, str]
    name: str | None = None
    version: int | None = None
    weight: float = 1.0  # the tenant's, against other tenants on a busy pipeline
    fingerprint: str | None = None  # a reply's `system_fingerprint`
    tasks: Tasks = ("generate", "embed")  # the base's
    trigger: tuple[int, ...] = ()  # of an activated LoRA
    aborts: int | None = None  # how often its tenant had aborted its calls when this one began


def _no_pipeline() -> ApiError:
    return ApiError(503, "no_pipeline", "No pipeline is running. Try again shortly.")


class FleetContext:
    """The context holds one router's services, so that routes need no global state."""

    def __init__(self, blueprint: Blueprint, stages: Any) -> None:
        self.settings, self.deployment = blueprint.settings, blueprint.deployment
        self.cluster = blueprint.cluster
        self.pipelines = PipelineClient(stages)
        self.registry = blueprint.registry(measured=lambda: self.pipelines.pools())
        redis = self.registry.catalogue.redis
        self.accounts, self.mirror = TenantAdmin(self.registry.catalogue), Mirror(redis)
        self.inventory = Inventory(self.registry, self.mirror)
        self.maintainer = Maintainer(self.registry, self.mirror, self.inventory)
        self.quotas, self.ledger = Quotas(redis, self.mirror), UsageLedger(redis)
        self.meters = CallCounters(redis, blueprint.cluster, retries=lambda: self.pipelines.retries)
        self.stats, self.pauses = VersionStats(redis), Pauses(self.mirror)
        self.refusals = Refusals(redis, blueprint.cluster)
        self.registry.catalogue.on_superseded = lambda keys: self.pipelines.demote(keys)
        self.dialects = Dialects(blueprint.deployment, blueprint.chat_template)
        self.images = (
            Images(self.deployment, self.settings) if self.deployment.spec.vision else None
        )
        self.in_use: Counter[str] = Counter()  # running calls by adapter key, for file leases
        self._tallied: WeakSet[ExitStack] = WeakSet()  # of the calls that `admit` will count

    async def close(self) -> None:
        await self.pipelines.close()
        await self.registry.close()
        self.dialects.close()

    async def find(self, tenant: str, reference: str, code: str) -> tuple[str, Record, int | None]:
        """Looks up NAME or NAME@VERSION, and returns the name, its record and the version if given.

        If there is no such adapter or version, it raises a 404 with the error code `code`.
        """
        name, at, digits = reference.partition("@")
        record = await self.mirror.record(tenant, name) if is_name(name) else Record()
        asked = int(digits) if _VERSION.fullmatch(digits) else None
        number = asked if asked in record.versions else None
        if not record.versions:
            raise no_adapter(name, code)
        if at and number is None:
            raise no_version(name, digits, record, code, 404)
        return name, record, number

    async def target(
        self, tenant: str, model: str, stack: ExitStack, session: str | None = None
    ) -> Target:
        """Resolves a request's `model`: the base's name, an adapter's, or BASE:ADAPTER."""
        if model in self.settings.base_names:
            await self._enter(stack, tenant)
            weight = self.mirror.known(tenant).weight
            return Target(tenant, None, self.dialects.base, {}, weight=weight)
        reference = self.settings.without_base(model)
        return await self.adapter_target(tenant, reference, stack, "model_not_found", session)

    async def adapter_target(
        self,
        tenant: str,
        reference: str,
        stack: ExitStack,
        code: str,
        session: str | None = None,
        is_call: bool = True,
    ) -> Target:
        """Resolves an adapter's name to one version, drawn by the traffic split if none is given.

        A file lease keeps the version's files until `stack` closes, even if it is deleted
        meanwhile. Only what `is_call` comes under the quotas and is counted.
        """
        name, record, number = await self.find(tenant, reference, code)
        if number is None:
            if not record.traffic:
                hint = f"Ask for {name}@{max(record.versions)}, or register it with activate=true."
                raise ApiError(404, code, f"No version of {name} is active. {hint}")
            number = draw_version(record.traffic, name, session)
        version = record.versions[number]
        key = adapter_key(tenant, version.digest)
        self.lease_files(key, stack)
        if is_call:
            await self._enter(stack, tenant, name, number, key)

        plan, text = await self.registry.plan(key, version.stored)
        if objection := self.registry.objection(plan, version):
            body = report(plan, self.deployment, name, number)
            raise ApiError(409, objection.code, objection.message, report=body)
        summary = plan.summary()
        counts = tuple(summary.count(layers) for layers in self.deployment.stage_layers)
        headers = {"X-Lorafleet-Adapter": f"{name}@{number}"}
        if plan.lost:
            headers["X-Lorafleet-Coverage"] = "partial"
        quick = self.dialects.is_quick(text)
        dialect = await in_thread(self.dialects.of_adapter, text, plan.vocab, quick=quick)
        pinned = record.pinned and number == record.current
        label = f"{name}@{number} of {name_of(tenant)}"
        sizes = self.registry.footprints.sizes(plan)
        adapter = AdapterRef(key, counts, plan.wide, pinned, label, sizes)
        weight = self.mirror.known(tenant).weight
        fingerprint = f"{name}@{number}+{version.digest.removeprefix('sha256:')[:12]}"
        version_of = name, number, weight, fingerprint
        return Target(tenant, adapter, dialect, headers, *version_of, plan.tasks, plan.trigger)

    def lease_files(self, key: str, stack: ExitStack) -> None:
        """Keeps an adapter's files from the collector until `stack` closes."""
        self.in_use[key] += 1
        stack.callback(self._release, key)

    async def enter(self, tenant: str) -> None:
        """Gives the request a place among its tenant's running ones, or raises a 429.

        This comes before any work on it, so a call that is over the quota costs nothing.
        """
        with ExitStack() as stack:
            await self._enter(stack, tenant)

    async def admit(self, target: Target, tally: UsageTally, stack: ExitStack) -> None:
        """Admits a call under its tenant's quota, and records its `tally` when `stack` closes."""
        self.ledger.follow(target.tenant, tally)
        stack.callback(self._count, target, tally)
        self._tallied.add(stack)
        try:
            tenant = self.mirror.known(target.tenant)
            if current_call().admitted:
                tenant = self._without(target.tenant, "concurrent_requests")
            await self.quotas.admit(tenant, tally, stack)
        except ApiError as error:
            tally.outcome = error.code
            raise

    async def keep_pinned(self) -> None:
        """Brings the pipelines' pins into line with the catalogue."""
        await self.pipelines.keep_pinned(await self.registry.catalogue.pinned())

    def longest_request(self) -> int:
        """Returns the most tokens that any ready pipeline takes."""
        if not (ready := self.pipelines.ready):
            raise _no_pipeline()
        return max(pipeline.max_len for pipeline in ready)

    def pipeline_for(self, target: Target) -> Pipeline:
        if (pipeline := self.pipelines.choose(target.adapter)) is None:
            raise _no_pipeline()
        return pipeline

    def _without(self, tenant_id: str, limit: str) -> Tenant:
        """Returns the tenant with one limit lifted, which is checked at another moment."""
        tenant = self.mirror.known(tenant_id)
        return replace(tenant, quota=replace(tenant.quota, **{limit: None}))

    async def _enter(
        self,
        stack: ExitStack,
        tenant: str,
        name: str | None = None,
        version: int | None = None,
        key: str | None = None,
    ) -> None:
        """Does as `enter`, and has the metrics count any error that ends `stack` before `admit`."""
        tally = UsageTally(tenant, name, version, time.monotonic())

        def count_refusal(kind: object, error: BaseException | None, traceback: object) -> None:
            if isinstance(error, Exception) and stack not in self._tallied:
                tally.outcome = as_api_error(error, logged=False).code
                self.meters.record(tally)
                if key:
                    self.stats.record(tally, key)

        stack.push(count_refusal)
        if (call := CURRENT.get()) and not call.admitted:
            await self.quotas.admit(self._without(tenant, "tokens_per_minute"), tally, call.stack)
            call.admitted = True

    def _count(self, target: Target, tally: UsageTally) -> None:
        self.ledger.add(target.tenant, tally)
        self.meters.record(tally, partial="X-Lorafleet-Coverage" in target.headers)
        if target.adapter:
            self.stats.record(tally, target.adapter.key)

    def _release(self, key: str) -> None:
        self.in_use[key] -= 1
        if not self.in_use[key]:
            del self.in_use[key]
