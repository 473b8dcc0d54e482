"""One stage's share of the model, on one device: layers, KV cache and slot pool."""

import logging

import torch
from torch import Tensor

from lorafleet.kernels.ops import Ops, ops_for
from lorafleet.registry.deployment import Deployment
from lorafleet.registry.store import Store
from lorafleet.replicas import memory
from lorafleet.replicas.decoder import Decoder
from lorafleet.replicas.guides import Guides
from lorafleet.replicas.loader import Loader
from lorafleet.replicas.messages import Step, StepResult
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.pool import SlotPool
from lorafleet.replicas.results import Finisher
from lorafleet.replicas.runner import Runner
from lorafleet.replicas.sampler import Sampler
from lorafleet.replicas.shares import HostCache
from lorafleet.replicas.tower import Tower
from lorafleet.replicas.transfers import Pending

log = logging.getLogger(__name__)

LATE_COMPILE = "A kernel was compiled while serving"


class Stage:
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
        self.pool = SlotPool(deployment, deployment.stage_layers[index], options.max_loras, device)
        cache = HostCache(memory.host_cache_bytes(options), options.max_cpu_loras)
        self.loader = Loader(deployment, index, store, self.pool, cache)
        self.decoder = Decoder(deployment, self.pool, ops or ops_for(device), self.positions)
        self.runner = Runner(self.decoder, self.pool, options, self.positions)
        self.tower = Tower(deployment, self.pool) if deployment.spec.vision and index == 0 else None
        self._finisher = None
        if (head := self.decoder.weights.head) is not None:
            vocab = deployment.spec.vocab + deployment.extra_vocab
            sampler = Sampler(options.max_num_seqs, vocab, device)
            scale, latest = deployment.spec.traits.scales.logits, self.runner.latest
            self._finisher = Finisher(head, scale, self.pool, sampler, latest, Guides(deployment))

    def prepare(self, pages: int) -> None:
        """`pages` is what the smallest stage of the pipeline has room for."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
        self.decoder.allocate_cache(pages)
        if on_gpu:
            (self.runner.capture if self.has_graphs else self.runner.warm_up)()
            _report_compiles(True)
        layers = self.decoder.layers
        log.info(
            "Stage %d holds layers %d-%d and %d pages on %s, %s CUDA graphs.",
            *(
                self.index,
                layers[0],
                layers[-1],
                pages,
                self.device,
                "with" if self.has_graphs else "without",
            ),
        )

    def run(
        self, step: Step, received: Tensor | None, features: Tensor | None = None
    ) -> Tensor | Pending[StepResult]:
        """`features` has a row for each token of the step that stands for an image."""
        hidden = self.runner.run(step, received, features)
        return self._finisher.finish(step, hidden) if self._finisher else hidden


def _report_compiles(serving: bool) -> None:
    """A kernel that is compiled in service stalls every request."""
    from triton import knobs

    def warn(**kernel: object) -> None:
        log.warning("%s: %s", LATE_COMPILE, kernel["repr"])

    knobs.runtime.jit_post_compile_hook = warn if serving else None
