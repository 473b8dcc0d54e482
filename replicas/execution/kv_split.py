"""How the KV cache is split between full pages and the pages of sliding layers.

The split follows from the whole model and the flags, so stages need only agree on the full pages.
"""

import bisect
import math
from collections.abc import Container

import torch

from lorafleet.kernels.layout import PAGE
from lorafleet.registry.models.deployment import Deployment
from lorafleet.replicas.options import EngineOptions, Window

_WINDOW_BYTES = 3  # for each byte of full pages, at most, since most requests are short
_CACHED_SHARE = 16  # for so many full pages, one window page keeps the end of a cached prefix


class KvSplit:
    """Gives the window pages, and a stage's bytes, that go with a count of full pages.

    Its counts leave out page 0. `longest` is the most positions that a request may have.
    """

    def __init__(
        self, deployment: Deployment, options: EngineOptions, longest: int, on_gpu: bool
    ) -> None:
        spec, self._deployment, self._options = deployment.spec, deployment, options
        self._longest, self.window = math.ceil(longest / PAGE), None
        if 0 < spec.window < longest and not spec.recurrent:
            in_flight = (deployment.stages + 1) * options.step_tokens(on_gpu)
            self.window = Window(spec.window, in_flight)
        self.dtype = torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else deployment.dtype
        self._whole = self._page_bytes(None)

    def window_pages(self, pages: int) -> int:
        """Returns a count up to `pages`. If it is that many, one page table serves all layers."""
        if (window := self.window) is None:
            return pages
        options, (full, sliding) = self._options, self._whole
        wanted = window.least + options.max_num_seqs * window.span + pages // _CACHED_SHARE
        if not options.kv_cache_tokens:  # which promises room for so many, however they are divided
            ratio = max(_WINDOW_BYTES * full / sliding, window.span / self._longest)
            wanted = min(wanted, math.ceil(pages * ratio))
            if options.max_model_len and full:  # the full pages for that length come first
                wanted = min(wanted, window.least + pages - self._longest)
        return min(pages, max(window.least, wanted))

    def nbytes(self, pages: int, layers: range) -> int:
        """Returns what the cache of these layers takes, with page 0."""
        full, sliding = self._page_bytes(layers)
        return (pages + 1) * full + (self.window_pages(pages) + 1) * sliding

    def most_pages(self, room: float, layers: range) -> int:
        """Returns how many full pages fit in `room` bytes, up to what all lanes could fill."""
        counts = range(1, self._options.max_num_seqs * self._longest + 1)
        return bisect.bisect_right(counts, room, key=lambda pages: self.nbytes(pages, layers))

    def _page_bytes(self, layers: Container[int] | None) -> tuple[int, int]:
        """Returns the bytes of a full page and of a window page."""
        sizes = [0, 0]
        for block in self._deployment.spec.paged(layers).values():
            values = math.prod(block.cache_shape(PAGE))
            sizes[block.window > 0] += values * self.dtype.itemsize
        return sizes[0], sizes[1]
