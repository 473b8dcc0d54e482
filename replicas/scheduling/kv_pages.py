"""The KV cache's pages: who holds them, and which prefixes they can serve again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import Image


def root_hash(tenant: str, adapter_key: str | None, salt: str = "") -> bytes:
    """Returns the hash from which a request's page hashes start.

    It confines a cached prefix to one tenant's requests on the same weights, with the same salt.
    """
    return hashlib.sha256(repr((tenant, adapter_key, salt)).encode()).digest()


def extend_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    images: Sequence[Image],
    activation: tuple[int, str] | None = None,
) -> None:
    """Appends to `hashes`, which starts with the root, a hash for each further whole page.

    Each hash covers its page and all before it, with their images. `activation` has the position
    from which an adapter acts, and its key: the pages before that one's are the base's.
    """
    for start in range((len(hashes) - 1) * PAGE, len(tokens) - PAGE + 1, PAGE):
        page = array("i", tokens[start : start + PAGE]).tobytes()
        page += b"".join(i.digest for i in images if start <= i.positions[0] < start + PAGE)
        if activation and start <= activation[0] < start + PAGE:
            page += repr(activation).encode()
        hashes.append(hashlib.sha256(hashes[-1] + page).digest())


class PagePool:
    """Hands out KV pages and counts their holders. It is also the prefix cache.

    A published page keeps its content after its last holder has gone, until it is needed.
    """

    def __init__(self, count: int) -> None:
        self.capacity = count - 1  # page 0 takes what padding rows write
        self.promised = 0  # pages that are not free, though nobody has taken them yet
        self._blank = list(range(count - 1, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # reusable; the oldest goes first
        self._holders = [0] * count
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle) - self.promised

    def has(self, digest: bytes) -> bool:
        return digest in self._page_of

    def take(self, count: int) -> list[int]:
        """Takes hold of free pages: blank ones first, then the cached ones idle longest."""
        pages = []
        for _ in range(count):
            page = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
            self._holders[page] = 1
            pages.append(page)
        return pages

    def reuse(self, hashes: Iterable[bytes]) -> list[int]:
        """Takes hold of the longest cached run of these pages."""
        pages = []
        for digest in hashes:
            if (page := self._page_of.get(digest)) is None:
                break
            self._idle.pop(page, None)
            self._holders[page] += 1
            pages.append(page)
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Lets other requests reuse a full page, under the hash of its prefix."""
        if digest not in self._page_of:
            self._page_of[digest], self._hash_of[page] = page, digest

    def demote(self, page: int) -> None:
        """Makes a cached page that nobody holds the first of those to be taken."""
        if page in self._idle:
            self._idle.move_to_end(page, last=False)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is of no use without its start
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
