"""Assembles one stage of a pipeline on one device."""

import logging

import torch
from torch import Tensor

from lorafleet.kernels.ops import Ops, ops_for
from lorafleet.registry.limits import GIB
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.storage.store import Store
from lorafleet.replicas.execution import memory
from lorafleet.replicas.execution.kv_split import KvSplit
from lorafleet.replicas.execution.runner import Runner
from lorafleet.replicas.lora.host_cache import HostCache
from lorafleet.replicas.lora.loader import Loader
from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import Step, StepResult
from lorafleet.replicas.model.decoder import Decoder
from lorafleet.replicas.model.vision import VisionTower
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.sampling.grammar_masks import GrammarMasks
from lorafleet.replicas.sampling.sampler import Sampler
from lorafleet.replicas.sampling.step_outputs import StepOutputs
from lorafleet.replicas.transfers import Pending

log = logging.getLogger(__name__)

LATE_COMPILE = "A kernel was compiled while serving"


class Stage:
    """Some of the model's layers, with their KV cache and slot pool.

    The first stage also has the vision tower, and the last the head and the sampler.
    """

    def __init__(
        self,
        deployment: Deployment,
        index: int,
        options: EngineOptions,
        store: Store,
        device: torch.device,
        ops: Ops | None = None,
    ) -> None:
        self.deployment, self.index, self.options, self.device = deployment, index, options, device
        self.has_graphs = device.type == "cuda" and not options.enforce_eager
        if device.type == "cuda":
            _report_compiles(False)
        self.most_pages = memory.count_pages(deployment, index, options, device)
        self.positions = memory.longest_request(deployment, options)
        self.split = KvSplit(deployment, options, self.positions, device.type == "cuda")
        self.window_pages: int | None = None  # once prepared, if sliding layers have their own
        self.pool = SlotPool(deployment, deployment.stage_layers[index], options.max_loras, device)
        cache = HostCache(memory.host_cache_bytes(options), options.max_cpu_loras)
        self.loader = Loader(deployment, index, store, self.pool, cache, options.lora_load_timeout)
        self.decoder = Decoder(deployment, self.pool, ops or ops_for(device), self.positions)
        self.snapshots = memory.count_snapshots(deployment, options)
        self.decoder.allocate_states(options.max_num_seqs, self.snapshots)
        self.runner = Runner(self.decoder, self.pool, options, self.positions)
        self.tower = (
            VisionTower(deployment, self.pool) if deployment.spec.vision and index == 0 else None
        )
        self._outputs = None
        if (head := self.decoder.weights.head) is not None:
            vocab = deployment.spec.vocab + deployment.extra_vocab
            sampler = Sampler(options.max_num_seqs, vocab, device)
            traits, latest, masks = (
                deployment.spec.traits,
                self.runner.latest,
                GrammarMasks(deployment),
            )
            self._outputs = StepOutputs(
                head, traits.scales.logits, self.pool, sampler, latest, masks, traits.soft_cap
            )

    def prepare(self, pages: int) -> None:
        """Allocates the KV cache and warms up. `pages` is what every stage has room for."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
        sliding = self.split.window_pages(pages - 1) + 1
        self.window_pages = sliding if sliding < pages else None
        self.runner.allocate_cache(pages, self.window_pages)
        if on_gpu:
            (self.runner.capture if self.has_graphs else self.runner.warm_up)()
            _report_compiles(True)
        layers = self.decoder.layers
        log.info(
            "Stage %d holds layers %d-%d (%.2f GiB) and %d pages%s on %s, %s CUDA graphs.",
            *(
                self.index,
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

        `features` has a row for each token of the step that stands for an image.
        """
        hidden = self.runner.run(step, received, features)
        return self._outputs.finish(step, hidden) if self._outputs else hidden


def _report_compiles(serving: bool) -> None:
    """Logs a warning for each kernel compiled while `serving`, as that stalls every request."""
    from triton import knobs

    def warn(**kernel: object) -> None:
        log.warning("%s: %s", LATE_COMPILE, kernel["repr"])

    knobs.runtime.jit_post_compile_hook = warn if serving else None
