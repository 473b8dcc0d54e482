"""The plan of a stored adapter is read from the store, or made again from its upload."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import msgspec
from cachetools import LRUCache

from lorafleet.registry.adapter.tokenizer_files import TEXT, TextSettings
from lorafleet.registry.errors import StoreDamage
from lorafleet.registry.management.intake import plan_upload
from lorafleet.registry.management.isolation import GrowingPool, Queues, in_own_thread
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.plan import PLAN, Plan
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.plan_checksum import is_intact, seal
from lorafleet.registry.storage.store import Store, adapter_key, packed_folder, upload_folder
from lorafleet.registry.storage.stored_verdicts import StoredVerdict
from lorafleet.registry.uploads.sandbox import SandboxPool
from lorafleet.registry.uploads.scratch import Scratch

log = logging.getLogger(__name__)
PLANS_CACHED = 1024
READS_AT_ONCE = 8  # of one tenant
REPLANS_AT_ONCE = 8  # each of another tenant
_DAMAGED = "The adapter's stored files are missing or damaged. Upload it again."


class PlanCache:
    """Gives the plans of stored adapters under this deployment's flags, by adapter key.

    It keeps the latest in memory, since every call on an adapter needs its plan.
    """

    def __init__(
        self,
        deployment: Deployment,
        catalogue: Catalogue,
        store: Store,
        sandboxes: SandboxPool | GrowingPool,
        workspace: Callable[[], AbstractAsyncContextManager[Scratch]],
    ) -> None:
        self._deployment, self._catalogue, self._store = deployment, catalogue, store
        self._sandboxes, self._workspace = sandboxes, workspace
        self._cache: LRUCache[tuple[str, int], tuple[Plan, TextSettings]] = LRUCache(PLANS_CACHED)
        self._loading: dict[tuple[str, int], asyncio.Task[tuple[Plan, TextSettings]]] = {}
        self._queues = Queues()

    async def get(self, key: str, stored: int) -> tuple[Plan, TextSettings]:
        """Returns an adapter's plan and text settings, planning it again if the store has none.

        `stored` is the version's own, so that files that were removed and written anew are read
        anew.
        """
        if found := self._cache.get((key, stored)):
            return found
        # Calls share one load, which outlives them, so that hanging up starts no more work.
        if (key, stored) not in self._loading:
            self._loading[key, stored] = asyncio.create_task(self._load(key, stored))
        return await asyncio.shield(self._loading[key, stored])

    async def summarise(self, key: str) -> None:
        """Makes sure that a version in use has a plan, and the catalogue its summary."""
        async with self._catalogue.locked(key):
            if await self._catalogue.is_used(key):
                found = await self._read_in_turn(key)
                plan, _ = found or await self._replan(key)
                await self._set_summary(key, plan)

    async def put(self, key: str, plan: Plan, space: Scratch) -> None:
        """Stores the packed form in `space`, and its summary. The caller holds the files' lock."""
        fingerprint, folder = self._deployment.fingerprint, space.folder("packed")

        def write() -> None:
            seal(folder)
            self._store.put(folder, packed_folder(key, fingerprint))

        await in_own_thread(write)
        await self._set_summary(key, plan)

    async def _set_summary(self, key: str, plan: Plan) -> None:
        fingerprint = self._deployment.fingerprint
        await self._catalogue.set_summary(key, fingerprint, plan.summary(), StoredVerdict.of(plan))

    async def _load(self, key: str, stored: int) -> tuple[Plan, TextSettings]:
        try:
            if (found := await self._read_in_turn(key)) is None:
                async with self._catalogue.locked(key):
                    found = await self._read_in_turn(key) or await self._replan(key)
            self._cache[key, stored] = found
            return found
        finally:
            del self._loading[key, stored]

    async def _read_in_turn(self, key: str) -> tuple[Plan, TextSettings] | None:
        async with self._queues.of("reads", _tenant(key), at_once=READS_AT_ONCE):
            return await in_own_thread(self._read, key)

    def _read(self, key: str) -> tuple[Plan, TextSettings] | None:
        """Returns what the store has, or None if that is missing or damaged."""
        folder = packed_folder(key, self._deployment.fingerprint)
        try:
            stored = self._store.read(f"{folder}/{PLAN}")
            plan = msgspec.json.decode(stored, type=Plan)
            if plan.refused and is_intact(stored, b""):
                return plan, TextSettings()
            text = self._store.read(f"{folder}/{TEXT}")
            if not is_intact(stored, text):
                raise ValueError("its checksum is wrong")
            return plan, msgspec.json.decode(text, type=TextSettings)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, ValueError) as error:
            log.warning("The stored plan of %s is damaged, and is made again: %s", key, error)
            return None

    async def _replan(self, key: str) -> tuple[Plan, TextSettings]:
        """Plans an upload again. This queues behind no push, not even one of the same tenant."""
        async with (
            self._queues.of("replans", _tenant(key)),
            self._queues.of("replans", at_once=REPLANS_AT_ONCE),
            self._workspace() as space,
        ):
            try:
                sizes = await in_own_thread(self._store.sizes, upload_folder(key))
                await in_own_thread(space.reserve, sum(sizes.values()))
                await in_own_thread(self._store.get_upload, key, space.folder("upload"))
            except FileNotFoundError:
                raise StoreDamage(_DAMAGED) from None
            plan = await self._sandboxes.run(plan_upload, space, self._deployment, True)
            if adapter_key(_tenant(key), plan.digest or "") != key:
                raise StoreDamage(_DAMAGED)
            await self.put(key, plan, space)
        log.info("Planned %s again: %d modules apply.", key, sum(plan.summary().layers.values()))
        if (found := await self._read_in_turn(key)) is None:
            raise StoreDamage(_DAMAGED)
        return found


def _tenant(key: str) -> str:
    return key.partition("/")[0]
