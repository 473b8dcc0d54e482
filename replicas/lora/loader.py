"""Moves adapters from the store, through the host cache, into slots, beside the running steps."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakSet

from lorafleet.registry.models.cuts import Shard
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.shard_view import ShardView
from lorafleet.registry.storage.store import Store
from lorafleet.replicas.lora.cutting import cut_share
from lorafleet.replicas.lora.gpu_copy import GpuCopier, lock_pages
from lorafleet.replicas.lora.host_cache import AdapterShare, BadShare, HostCache, read_share
from lorafleet.replicas.lora.job_pool import Job, JobPool
from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import Failure, Load, Loaded, load_timeout
from lorafleet.replicas.options import LOAD_SECONDS

log = logging.getLogger(__name__)

_READERS, _READERS_BESIDE_STEPS = 8, 2  # threads for one adapter
MOST_STUCK = 64  # reads that outlive their deadline, each of which keeps a thread and its buffer
_CLOSING_SECONDS = 2.0


class _TooLate(Exception):
    """A load's deadline has passed, or its slot has gone to another adapter."""


class Loader:
    """Carries out one stage's loads and reads ahead on threads, so that no step waits for one.

    The scheduler gives up a load after `seconds` and reuses its slot, so a late load writes
    nothing. Given a shard's view of the deployment, it keeps only that shard's part of each.
    """

    def __init__(
        self,
        deployment: Deployment,
        stage: int,
        store: Store,
        pool: SlotPool,
        cache: HostCache,
        seconds: float = LOAD_SECONDS,
    ) -> None:
        self.cache = cache
        self._view = deployment if isinstance(deployment, ShardView) else None
        self._deployment = self._view.whole if self._view else deployment
        self._stage, self._store, self._pool = stage, store, pool
        self._name = (self._view.part.shard if self._view else Shard()).name(stage)
        device = pool.view.table.device
        self._uploader = GpuCopier(device) if device.type == "cuda" else None
        self._seconds = seconds
        self._loads, self._fetches = JobPool("loader", 4, seconds), JobPool("fetcher", 1, seconds)
        self._latest: dict[int, Job] = {}  # by slot, the only load that may still write into it
        self._slot_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._writing: dict[int, float] = {}  # by slot, when its write began
        self._keeping = threading.Lock()  # so that no read puts back what `forget` has dropped
        self._ahead = ThreadPoolExecutor(1, "locker")  # locks pages ahead of their loads
        self._locking: Future[None] | None = None
        self.to_lock: WeakSet[AdapterShare] = WeakSet()
        self._resting = False

    @property
    def busy(self) -> bool:
        locking = self._locking is not None and not self._locking.done()
        return locking or self._loads.busy or self._fetches.busy

    def start(self, load: Load, done: Callable[[Loaded], None]) -> None:
        """Begins a load. `done` is called from another thread, also when the load fails."""
        lock = self._slot_locks[load.slot]
        job = self._job(load.adapter.key, lambda job: done(self._try(load, job, lock)))
        for slot in (load.slot, *load.emptied):
            if earlier := self._latest.pop(slot, None):
                earlier.dropped = True
        self._latest[load.slot], sizes = job, load.adapter.sizes
        self._pool.reserve(load.slot, sizes[self._stage] if sizes else 0, load.emptied)
        self._loads.submit(job)

    def fetch(self, key: str) -> None:
        """Reads an adapter into the host cache, while its request waits for a slot."""
        self._fetches.submit(self._job(key, self._fetch))

    def forget(self, key: str) -> None:
        """Drops an adapter from the host cache, and gives up its loads and reads."""
        with self._keeping:
            self._loads.drop(key)
            self._fetches.drop(key)
            self.cache.drop(key)

    def check_health(self) -> None:
        """Raises if loads have hung in a way that only a new process can mend."""
        for slot, began in self._writing.copy().items():
            if (seconds := time.monotonic() - began) > self._seconds:
                raise RuntimeError(
                    f"{self._name} has been writing slot {slot} for {seconds:.0f} s."
                )
        if (stuck := self._loads.stuck + self._fetches.stuck) >= MOST_STUCK:
            raise RuntimeError(f"{self._name} has {stuck} reads that never ended.")

    def rest(self) -> None:
        """Uses an idle spell, until `wake`, to page-lock cached shares, which then load faster."""
        if self.to_lock and not self.busy:
            self._resting = True
            self._locking = self._ahead.submit(self._lock, list(self.to_lock))

    def wake(self) -> None:
        self._resting = False

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)
        for jobs in (self._fetches, self._loads):
            jobs.drop()
            jobs.join(_CLOSING_SECONDS)
        if self._uploader and not self._writing:
            self._uploader.close()

    def _job(self, key: str, work: Callable[[Job], None]) -> Job:
        return Job(key, work, time.monotonic() + self._seconds)

    def _lock(self, shares: list[AdapterShare]) -> None:
        while shares and self._resting:
            self._lock_one(shares.pop())

    def _lock_one(self, share: AdapterShare) -> None:
        try:
            lock_pages(share.data)
        except Exception as error:  # noqa: BLE001 (it loads without, only more slowly)
            log.warning("%s cannot lock an adapter's pages: %r", self._name, error)
        self.to_lock.discard(share)

    def _fetch(self, job: Job) -> None:
        try:
            if not job.over and self.cache.get(job.key) is None:
                self._keep(job, self._read(job.key, beside_steps=True))
        except Exception as error:  # noqa: BLE001 (the load that follows tells the request)
            log.warning("%s cannot read %s ahead: %r", self._name, job.key, error)

    def _keep(self, job: Job, share: AdapterShare) -> None:
        with self._keeping:
            if not job.dropped:
                self.cache.put(job.key, share)

    def _try(self, load: Load, job: Job, slot_lock: threading.Lock) -> Loaded:
        """Loads, and turns any error into a failure that the request can be told."""
        name = _named(load)
        try:
            return self._load(load, job, slot_lock)
        except _TooLate:
            log.warning("%s has given up loading %s.", self._name, name)
            failure = load_timeout(self._stage, self._seconds)
        except BadShare as error:
            self.cache.drop(load.adapter.key)
            log.error("%s refuses %s: %s", self._name, name, error)
            failure = Failure(
                "adapter_damaged", f"The stored adapter is damaged: {error}. Upload it again."
            )
        except Exception as error:
            log.exception("%s cannot load %s", self._name, name)
            failure = Failure(
                "adapter_unavailable", f"The adapter could not be loaded: {type(error).__name__}."
            )
        return Loaded(load.slot, self._stage, 0, failure, ticket=load.ticket)

    def _load(self, load: Load, job: Job, slot_lock: threading.Lock) -> Loaded:
        began, key = time.monotonic(), load.adapter.key
        if job.over:
            raise _TooLate
        cached = self.cache.get(key)
        share = cached or self._read(key, load.beside_steps)
        # The slot's next load drops this one before it asks for the lock. So this one either
        # writes nothing, or has finished writing before the next begins.
        with slot_lock, self._pool.writing(load.slot):
            if job.over:
                raise _TooLate
            self._writing[load.slot] = time.monotonic()
            try:
                written = self._fill(load, share)
            finally:
                del self._writing[load.slot]
        if cached is None:
            self._keep(job, share)
        from_host, seconds = cached is not None, time.monotonic() - began
        log.info(
            "%s loaded %s into slot %d from the %s in %.0f ms: %s",
            *(self._name, _named(load), load.slot, "host cache" if from_host else "store"),
            *(1000 * seconds, share.description),
        )
        return Loaded(load.slot, self._stage, written, None, from_host, seconds, load.ticket)

    def _read(self, key: str, beside_steps: bool) -> AdapterShare:
        # A remote store's readers mostly wait, and fewer would only make the load longer.
        readers = _READERS_BESIDE_STEPS if beside_steps and self._store.local else _READERS
        layers = self._deployment.stage_layers[self._stage]
        share = read_share(self._store, self._deployment, layers, key, readers)
        if self._view:
            share = cut_share(share, self._view)
        if self._uploader:
            self.to_lock.add(share)
        return share

    def _fill(self, load: Load, share: AdapterShare) -> int:
        """Writes a share into its slot, and checks the count of modules against the plan's."""
        planned = load.adapter.counts[self._stage] - share.elsewhere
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


def _named(load: Load) -> str:
    return load.adapter.label or load.adapter.key
