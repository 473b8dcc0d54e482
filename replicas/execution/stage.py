"""Assembles one stage of a pipeline on one device."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lorafleet.kernels.layout import BASE_SLOT
from lorafleet.kernels.ops import Ops, ops_for
from lorafleet.registry.limits import GIB
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.shard_view import ShardView, shard_view
from lorafleet.registry.storage.store import Store
from lorafleet.replicas.collectives import Collectives
from lorafleet.replicas.execution import memory, rehearsal
from lorafleet.replicas.execution.cards import Card
from lorafleet.replicas.execution.runner import Runner
from lorafleet.replicas.lora.host_cache import HostCache
from lorafleet.replicas.lora.loader import Loader
from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import Image, Pages, Step, StepResult
from lorafleet.replicas.model.decoder import Decoder
from lorafleet.replicas.model.split_vocabulary import SplitHead
from lorafleet.replicas.model.vision import VisionTower
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.sampling.grammar_masks import GrammarMasks
from lorafleet.replicas.sampling.sampler import Sampler
from lorafleet.replicas.sampling.step_outputs import SCORED_AT_ONCE, StepOutputs
from lorafleet.replicas.transfers import Pending

log = logging.getLogger(__name__)

LATE_COMPILE = "A kernel was compiled while serving"
_UNMEASURED_TOWER = 2 * GIB


class Stage:
    """Some of the model's layers, with their KV cache and slot pool.

    The first stage also has the vision tower, and the last the head and the sampler. With
    shards, each has a Stage for its own part, and only the first has the tower and the sampler.
    """

    def __init__(
        self,
        deployment: Deployment,
        index: int,
        options: EngineOptions,
        store: Store,
        device: torch.device,
        ops: Ops | None = None,
        image: Image | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        """`image` is the largest that may be sent, on which a GPU measures the vision tower.

        A stage's shards must be built at the same time, since they agree on their sizes.
        """
        self.deployment, self.index, self.device = deployment, index, device
        self.collectives = collectives = collectives or Collectives()
        shard, on_gpu = collectives.shard, device.type == "cuda"
        if shard.count != options.tensor_parallel_size:
            raise ValueError(f"{options.tensor_parallel_size} shards need their collectives.")
        self.name, view = shard.name(index), shard_view(deployment, shard)
        self.has_graphs = on_gpu and not options.enforce_eager and collectives.fit_graphs
        if on_gpu and not (options.enforce_eager or self.has_graphs or shard.index):
            log.warning("%s has no CUDA graphs, which cannot hold gloo's collectives.", self.name)
        if on_gpu:
            _report_compiles(False)
            Card.of(device).check(deployment.dtype_name, options.kv_cache_dtype)
        before = rehearsal.reserved_bytes(device) if on_gpu else 0
        budget = self._budget(view, options)
        self.most_pages = budget.count_pages()  # this refuses before any weight is read
        self.options = options = budget.options
        self.positions, self.split = budget.positions, budget.split
        self.window_pages: int | None = None  # once prepared, if sliding layers have their own
        self.pool = SlotPool(view, budget.layers, options.slots, device, budget.pool)
        cache = HostCache(memory.host_cache_bytes(options), options.max_cpu_loras)
        self.loader = Loader(view, index, store, self.pool, cache, options.lora_load_timeout)
        self.decoder = Decoder(
            view, self.pool, ops or ops_for(device), self.positions, self.split.dtype, collectives
        )
        self.snapshots = memory.count_snapshots(deployment, options)
        self.decoder.allocate_states(options.max_num_seqs, self.snapshots)
        self.runner = Runner(self.decoder, self.pool, options, self.positions)
        sees = deployment.spec.vision and index == shard.index == 0
        self.tower = VisionTower(deployment, self.pool) if sees else None
        head, self.split_head, self._outputs = self.decoder.weights.head, None, None
        if head is not None and isinstance(view, ShardView):
            self.split_head = SplitHead(view, head, self.pool, collectives)
        if head is not None and shard.index == 0:
            vocab, traits = deployment.spec.vocab + deployment.extra_vocab, deployment.spec.traits
            self._outputs = StepOutputs(
                head, traits.scales.logits, self.pool, Sampler(options.max_num_seqs, vocab, device),
                self.runner.latest, GrammarMasks(deployment), traits.soft_cap, self.split_head,
            )  # fmt: skip
        if on_gpu:
            loaded = rehearsal.reserved_bytes(device) - before
            with collectives.left_out():  # one that ran out of memory would leave the rest waiting
                self.most_pages = budget.count_pages(loaded, *self._measure(image))
        self.most_pages = collectives.least(self.most_pages)

    def _budget(self, view: Deployment, options: EngineOptions) -> memory.StageMemory:
        """Returns the budget for the fewest lanes and the smallest pool of any shard.

        All of them run the same graphs, and hold the same adapters.
        """
        budget, least = (
            memory.StageMemory(view, self.index, options, self.device),
            self.collectives.least,
        )
        lanes, pool = least(budget.options.max_num_seqs), budget.pool
        pool = None if pool is None else least(pool)
        if (lanes, pool) == (budget.options.max_num_seqs, budget.pool):
            return budget
        options = replace(options, max_num_seqs=lanes)
        return memory.StageMemory(view, self.index, options, self.device, pool_limit=pool)

    def _measure(self, image: Image | None) -> tuple[float, float]:
        """Returns the working space of the largest step, and what the tower needs beyond that.

        Graphs keep the layers' space for good. The other work takes turns in the same memory.
        """
        device, spec, head = self.device, self.deployment.spec, self._outputs
        self.runner.allocate_cache(1)  # padding needs only page 0
        layers = rehearsal.peak_bytes(self.runner.rehearse_largest, device)
        outputs = tower = 0.0
        if head:
            lanes = min(self.options.max_num_seqs, self.options.step_tokens(on_gpu=True))
            row = torch.zeros(spec.hidden, dtype=self.deployment.dtype, device=device)
            outputs = rehearsal.peak_bytes(
                partial(rehearsal.largest_outputs, head, lanes, row), device
            )
        elif self.split_head:
            slots = [BASE_SLOT] * max(SCORED_AT_ONCE, self.options.max_num_seqs)
            outputs = rehearsal.peak_bytes(partial(self.split_head.follow, slots), device)
        if self.tower and image:
            tower = rehearsal.peak_bytes(partial(self.tower.encode, image, BASE_SLOT), device)
        elif self.tower:
            tower = _UNMEASURED_TOWER
        log.info(
            "%s works in %.2f GiB for layers, %.2f for sampling and %.2f for images.",
            *(self.name, layers / GIB, outputs / GIB, tower / GIB),
        )
        shared = max(layers, outputs)  # the layers also run directly, just before each capture
        return shared + (layers if self.has_graphs else 0), max(0.0, tower - shared)

    def prepare(self, pages: int) -> None:
        """Allocates the KV cache and warms up. `pages` is what every stage has room for."""
        self.collectives.tell(Pages(pages))
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
        sliding = self.split.window_pages(pages - 1) + 1
        self.window_pages = sliding if sliding < pages else None
        self.runner.allocate_cache(pages, self.window_pages)
        if on_gpu:
            (self.runner.capture if self.has_graphs else self.runner.warm_up)()
            _report_compiles(True)
        self.collectives.least(pages)  # the stage is ready once all its shards are
        layers, shards = self.decoder.layers, self.collectives.shard.count
        log.info(
            "%s holds %slayers %d-%d (%.2f GiB) and %d pages%s on %s, %s CUDA graphs.",
            *(
                self.name,
                f"1/{shards} of " if shards > 1 else "",
                layers[0],
                layers[-1],
                self.decoder.weights.nbytes / GIB,
                pages,
                f" ({sliding} in sliding layers)" if self.window_pages else "",
                self.device,
                "with" if self.has_graphs else "without",
            ),
        )

    def run(
        self, step: Step, received: Tensor | None, features: Tensor | None = None
    ) -> Tensor | Pending[StepResult]:
        """Returns the next stage's input or, on the last stage, the step's results.

        `features` has a row for each token of the step that stands for an image. A stage's first
        shard passes it on to the others, as it does `received`.
        """
        self.collectives.tell(step)
        hidden = self.runner.run(step, received, features)
        return self._outputs.finish(step, hidden) if self._outputs else hidden


def _report_compiles(serving: bool) -> None:
    """Logs a warning for each kernel compiled while `serving`, as that stalls every request."""
    from triton import knobs

    def warn(**kernel: object) -> None:
        log.warning("%s: %s", LATE_COMPILE, kernel["repr"])

    knobs.runtime.jit_post_compile_hook = warn if serving else None
