"""Moves adapters from the store, through the host cache, into slots, beside the running steps."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from lorafleet.registry.deployment import Deployment
from lorafleet.registry.plan import kinds
from lorafleet.registry.store import Store
from lorafleet.replicas.messages import Failure, Load, Loaded
from lorafleet.replicas.pool import SlotPool
from lorafleet.replicas.shares import BadShare, HostCache, read_share

log = logging.getLogger(__name__)


class Loader:
    def __init__(
        self, deployment: Deployment, stage: int, store: Store, pool: SlotPool, cache: HostCache
    ) -> None:
        self.cache = cache
        self._deployment, self._stage, self._store, self._pool = deployment, stage, store, pool
        device = pool.view.table.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._threads = ThreadPoolExecutor(4, "loader")

    def start(self, load: Load, done: Callable[[Loaded], None]) -> None:
        self._threads.submit(lambda: done(self._load(load)))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _load(self, load: Load) -> Loaded:
        try:
            return Loaded(load.slot, self._stage, self._fill(load))
        except BadShare as error:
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

    def _fill(self, load: Load) -> int:
        began, key, planned = time.monotonic(), load.adapter.key, load.adapter.counts[self._stage]
        share = cached = self.cache.get(key)
        if share is None:
            layers = self._deployment.stage_layers[self._stage]
            share = read_share(self._store, self._deployment, layers, key, self._stream is not None)
        if len(share.sites) != planned:
            raise BadShare(f"it holds {len(share.sites)} modules where the plan has {planned}")
        if self._stream is None:
            written = self._pool.fill(load.slot, share)
        else:
            with torch.cuda.stream(self._stream):
                written = self._pool.fill(load.slot, share)
            self._stream.synchronize()
        if written != planned:
            raise BadShare(f"{written} modules were written where the plan has {planned}")
        self.cache.put(key, share)
        log.info(
            "Stage %d loaded %s into slot %d from the %s in %.0f ms: %s",
            *(self._stage, key, load.slot, "host cache" if cached else "store"),
            *(1000 * (time.monotonic() - began), kinds([s.path for s in share.sites]) or "nothing"),
        )
        return written
