"""A stage's share of an adapter: read from the store, checked, and kept in host memory.

Python that runs for each site competes with the steps for the interpreter. So what follows from a
share's arrangement alone is worked out once, for all the adapters that have it.
"""

import contextlib
import itertools
import math
import mmap
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import msgspec
import torch
from cachetools import LRUCache, cached

from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning import packed
from lorafleet.registry.planning.plan import kinds
from lorafleet.registry.storage.store import Store, adapter_key, packed_folder

ARRANGEMENTS = 256  # that a stage remembers
_READ = 16 << 20
_LEAST_FOR_A_READER = 8 << 20
_TOGETHER = ({"a", "b"}, {"rows", "index"})


class BadShare(Exception):
    """The stored form is not what the plan and this stage's sites call for."""


@dataclass(frozen=True, eq=False)
class AdapterShare:
    """One stage's piece of an adapter: its packed sites, and their bytes in one run."""

    sites: list[packed.PackedSite]
    data: torch.Tensor  # bytes, from the first site's offset on
    vocab: int
    elsewhere: int = 0  # of a shard's part: the stage's modules that it has nothing of

    @cached_property
    def arrangement(self) -> bytes:
        return packed.arrangement(self.sites, self.vocab)

    @property
    @cached(LRUCache(ARRANGEMENTS), lambda share: share.arrangement, threading.Lock())
    def description(self) -> str:
        """The kinds of module that it adapts, for the log."""
        return kinds([site.path for site in self.sites]) or "nothing"


def read_share(
    store: Store, deployment: Deployment, layers: range, key: str, readers: int = 1
) -> AdapterShare:
    """Reads the sites in `layers` from the store, on `readers` threads.

    It checks every shape and checksum, and raises BadShare before anything reaches the device.
    """
    folder = packed_folder(key, deployment.fingerprint)
    try:
        manifest = msgspec.json.decode(
            store.read(f"{folder}/{packed.MANIFEST}"), type=packed.Manifest
        )
        named = adapter_key(key.partition("/")[0], manifest.digest), manifest.fingerprint
        if named != (key, deployment.fingerprint):
            raise BadShare("its manifest is another adapter's")
        sites = [site for site in manifest.sites if site.layer in layers]
        data = own_pages(_checked_size(deployment, sites, manifest.vocab))
        _read_sites(store, f"{folder}/{packed.WEIGHTS}", sites, data.numpy().data, readers)
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise BadShare("its packed files are missing or unreadable") from error
    return AdapterShare(sites, data, manifest.vocab)


def own_pages(size: int) -> torch.Tensor:
    """Allocates bytes on their own memory pages: huge ones, the quickest to fault in and lock."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):  # a system without them is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _read_sites(
    store: Store, path: str, sites: list[packed.PackedSite], view: memoryview, readers: int
) -> None:
    span = max(len(view) // readers + 1, _LEAST_FOR_A_READER)
    reads = []
    for _, run in itertools.groupby(sites, lambda s: (s.offset - sites[0].offset) // span):
        own = list(run)
        into = view[own[0].offset - sites[0].offset :][: sum(site.size for site in own)]
        reads.append(partial(_read_run, store, path, own, into))
    if len(reads) == 1:
        return reads[0]()
    with ThreadPoolExecutor(readers, "reader") as threads:
        list(threads.map(operator.call, reads))


def _read_run(store: Store, path: str, sites: list[packed.PackedSite], view: memoryview) -> None:
    start = sites[0].offset
    with store.open(path) as file:
        file.seek(start)
        for at in range(0, len(view), _READ):
            block = view[at : at + _READ]
            if file.readinto(block) != len(block):  # type: ignore[attr-defined]
                raise BadShare("its weights are cut short")
    for site in sites:
        if packed.checksum(view[site.offset - start :][: site.size], site.parts) != site.checksum:
            raise BadShare(f"the checksum of {site.path} is wrong")


@cached(
    LRUCache(ARRANGEMENTS),
    lambda deployment, sites, vocab: (deployment.fingerprint, packed.arrangement(sites, vocab)),
    threading.Lock(),
)
def _checked_size(deployment: Deployment, sites: list[packed.PackedSite], vocab: int) -> int:
    """Returns the bytes of these sites, or raises BadShare unless they are a run of good ones."""
    start = end = sites[0].offset if sites else 0
    for site in sites:
        if site.offset != end:
            raise BadShare(f"{site.path} is out of place")
        _check_site(site, deployment, vocab)
        end += site.size
    return end - start


def _check_site(stored: packed.PackedSite, deployment: Deployment, vocab: int) -> None:
    """Raises BadShare unless a stored site has the tensors and shapes that this stage expects."""
    site = deployment.applies(stored.path)
    if site is None or site.layer != stored.layer:
        raise BadShare(f"{stored.path} is no site of this stage")
    parts = stored.parts
    counted = parts.get("weight" if site.kind == "score" else "rows")
    rows = counted.shape[0] if counted else 0
    halves = site.halves if stored.split else 1
    shapes, end = packed.part_shapes(site, stored.rank, vocab, rows, halves), 0
    for part, (offset, shape) in ((name, (p.offset, p.shape)) for name, p in parts.items()):
        if shapes.get(part) != shape or offset != end:
            raise BadShare(f"the part {part} does not fit {stored.path}")
        end += packed.part_bytes(part, shape, deployment.dtype)
    resized = site.is_end and vocab != deployment.spec.vocab
    if (
        end != stored.size
        or stored.rank > deployment.max_rank
        or any(0 < len(pair & parts.keys()) < 2 for pair in _TOGETHER)
        or (resized and "weight" not in parts)
    ):
        raise BadShare(f"the parts of {stored.path} do not belong together")


class HostCache:
    """Keeps shares in host memory, by adapter key. The one used least recently goes first."""

    def __init__(self, most_bytes: float, most_shares: int | None) -> None:
        self.bytes = 0
        self._most_bytes = most_bytes
        self._most_shares = math.inf if most_shares is None else most_shares
        self._shares: OrderedDict[str, AdapterShare] = OrderedDict()
        self._lock = threading.Lock()
        self.on_change: Callable[[str, bool], None] = lambda key, held: None

    def keys(self) -> list[str]:
        with self._lock:
            return list(self._shares)

    def get(self, key: str) -> AdapterShare | None:
        with self._lock:
            if key in self._shares:
                self._shares.move_to_end(key)
            return self._shares.get(key)

    def put(self, key: str, share: AdapterShare) -> None:
        with self._lock:
            self._drop(key)
            if len(share.data) <= self._most_bytes:
                self._shares[key] = share
                self.bytes += len(share.data)
                self.on_change(key, True)
            while self.bytes > self._most_bytes or len(self._shares) > self._most_shares:
                self._drop(next(iter(self._shares)))

    def drop(self, key: str) -> None:
        with self._lock:
            self._drop(key)

    def _drop(self, key: str) -> None:
        if share := self._shares.pop(key, None):
            self.bytes -= len(share.data)
            self.on_change(key, False)
