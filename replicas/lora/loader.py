"""Moves adapters from the store, through the host cache, into slots, beside the running steps."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakSet

from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.storage.store import Store
from lorafleet.replicas.lora.gpu_copy import GpuCopier, lock_pages
from lorafleet.replicas.lora.host_cache import AdapterShare, BadShare, HostCache, read_share
from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import Failure, Load, Loaded

log = logging.getLogger(__name__)

_READERS, _READERS_BESIDE_STEPS = 8, 2  # threads for one adapter


class Loader:
    """Carries out one stage's loads and reads ahead on threads, so that no step waits for one."""

    def __init__(
        self, deployment: Deployment, stage: int, store: Store, pool: SlotPool, cache: HostCache
    ) -> None:
        self.cache = cache
        self._deployment, self._stage, self._store, self._pool = deployment, stage, store, pool
        device = pool.view.table.device
        self._uploader = GpuCopier(device) if device.type == "cuda" else None
        self._threads = ThreadPoolExecutor(4, "loader")
        self._ahead = ThreadPoolExecutor(1, "fetcher")
        self._unfinished: set[Future[None]] = set()
        self.to_lock: WeakSet[AdapterShare] = WeakSet()
        self._resting = False

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def start(self, load: Load, done: Callable[[Loaded], None]) -> None:
        """Begins a load. `done` is called from another thread, also when the load fails."""
        self._track(self._threads.submit(lambda: done(self._try(load))))

    def fetch(self, key: str) -> None:
        """Reads an adapter into the host cache, while its request waits for a slot."""
        self._track(self._ahead.submit(self._fetch, key))

    def rest(self) -> None:
        """Uses an idle spell, until `wake`, to page-lock cached shares, which then load faster."""
        if self.to_lock and not self.busy:
            self._resting = True
            self._track(self._ahead.submit(self._lock, list(self.to_lock)))

    def wake(self) -> None:
        self._resting = False

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)
        self._threads.shutdown(cancel_futures=True)
        if self._uploader:
            self._uploader.close()

    def _track(self, job: Future[None]) -> None:
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.discard)

    def _lock(self, shares: list[AdapterShare]) -> None:
        while shares and self._resting:
            self._lock_one(shares.pop())

    def _lock_one(self, share: AdapterShare) -> None:
        try:
            lock_pages(share.data)
        except Exception as error:  # noqa: BLE001 (it loads without, only more slowly)
            log.warning("Stage %d cannot lock an adapter's pages: %r", self._stage, error)
        self.to_lock.discard(share)

    def _fetch(self, key: str) -> None:
        try:
            if self.cache.get(key) is None:
                self.cache.put(key, self._read(key, beside_steps=True))
        except Exception as error:  # noqa: BLE001 (the load that follows tells the request)
            log.warning("Stage %d cannot read %s ahead: %r", self._stage, key, error)

    def _try(self, load: Load) -> Loaded:
        """Loads, and turns any error into a failure that the request can be told."""
        try:
            return self._load(load)
        except BadShare as error:
            self.cache.drop(load.adapter.key)
            log.error("Stage %d refuses %s: %s", self._stage, load.adapter.key, error)
            failure = Failure(
                "adapter_damaged", f"The stored adapter is damaged: {error}. Upload it again."
            )
        except Exception as error:
            log.exception("Stage %d cannot load %s", self._stage, load.adapter.key)
            failure = Failure(
                "adapter_unavailable", f"The adapter could not be loaded: {type(error).__name__}."
            )
        return Loaded(load.slot, self._stage, 0, failure)

    def _load(self, load: Load) -> Loaded:
        began, key = time.monotonic(), load.adapter.key
        cached = self.cache.get(key)
        share = cached or self._read(key, load.beside_steps)
        written = self._fill(load, share)
        if cached is None:
            self.cache.put(key, share)
        from_host, seconds = cached is not None, time.monotonic() - began
        log.info(
            "Stage %d loaded %s into slot %d from the %s in %.0f ms: %s",
            *(self._stage, key, load.slot, "host cache" if from_host else "store"),
            *(1000 * seconds, share.description),
        )
        return Loaded(load.slot, self._stage, written, from_host=from_host, seconds=seconds)

    def _read(self, key: str, beside_steps: bool) -> AdapterShare:
        # A remote store's readers mostly wait, and fewer would only make the load longer.
        readers = _READERS_BESIDE_STEPS if beside_steps and self._store.local else _READERS
        layers = self._deployment.stage_layers[self._stage]
        share = read_share(self._store, self._deployment, layers, key, readers)
        if self._uploader:
            self.to_lock.add(share)
        return share

    def _fill(self, load: Load, share: AdapterShare) -> int:
        """Writes a share into its slot, and checks the count of modules against the plan's."""
        planned = load.adapter.counts[self._stage]
        if len(share.sites) != planned:
            raise BadShare(f"it holds {len(share.sites)} modules where the plan has {planned}")
        if self._uploader is None:
            written = self._pool.fill(load.slot, share)
        else:
            if not load.beside_steps and share in self.to_lock:
                self._lock_one(share)
            with self._uploader.copying() as copy:
                written = self._pool.fill(load.slot, share, copy)
        if written != planned:
            raise BadShare(f"{written} modules were written where the plan has {planned}")
        return written
