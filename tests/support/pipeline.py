"""A pipeline without Ray: each stage, or each shard, a thread, talking over real gloo links."""

import collections
import dataclasses
import itertools
import queue
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from lorafleet.registry.planning.footprint import Footprints
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.storage.store import Store, adapter_key, packed_folder
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import AdapterRef, Request, Sampling
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.pipeline.assembly import Place

SHARDED = [(2, 1), (4, 1), (2, 2)]  # shards in a stage, and stages


@dataclasses.dataclass
class Answer:
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)  # of the prompt, then of `tokens`
    finish: str | None = None
    failure: object = None
    cached: int = 0
    pooled: object = None


class Pipeline:
    def __init__(self, deployment, device="cpu", ops=None, **options):
        self.deployment = deployment
        self.folder = Path(tempfile.mkdtemp())
        self.store = Store(str(self.folder / "store"))
        self._queues = collections.defaultdict(queue.SimpleQueue)
        self._ids = itertools.count()
        defaults = {"max_num_seqs": 32, "max_num_batched_tokens": 48, "kv_cache_tokens": 4096}
        options, device = EngineOptions(**defaults | options), torch.device(device)
        self._footprints = Footprints(deployment, options.tensor_parallel_size)
        rendezvous, count = dist.HashStore(), deployment.stages * options.tensor_parallel_size

        def join(rank):
            return Place(rendezvous, rank, deployment, options, "127.0.0.1", device)

        def build(place):
            own = deployment, place.stage, options, self.store, device, ops
            return place.worker(Stage(*own, collectives=place.collectives), self._emit)

        with ThreadPoolExecutor(count) as threads:
            places = list(threads.map(join, range(count)))
            # A GPU measures each stage's memory alone, but shards must be built together.
            self.workers = list((threads.map if count > deployment.stages else map)(build, places))
            list(threads.map(lambda worker: worker.start(), self.workers))
        self.engine = self.workers[0]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.engine.stop()
        for worker in self.workers:
            worker.join(30)
        shutil.rmtree(self.folder)
        for worker in self.workers:
            worker.check_health()

    def _emit(self, outputs):
        for output in outputs:
            self._queues[output.id].put(output)

    def add(self, adapter, tenant="default"):
        output = Path(tempfile.mkdtemp(dir=self.folder))
        plan = make_plan(adapter, self.deployment, output)
        assert plan.refused is None, plan.refused
        key = adapter_key(tenant, plan.digest)
        self.store.put(output, packed_folder(key, self.deployment.fingerprint))
        counts = tuple(plan.summary().count(layers) for layers in self.deployment.stage_layers)
        return AdapterRef(key, counts, plan.wide, sizes=self._footprints.sizes(plan))

    def submit(self, prompt, adapter=None, tenant="default", shown=None, job=None, **sampling):
        """`job` has further fields of the request, such as its task."""
        request_id = str(next(self._ids))
        self._queues[request_id] = queue.SimpleQueue()
        sampling = Sampling(**{"max_tokens": 6, "logprobs": 0, "prompt_logprobs": 0} | sampling)
        images = ()
        if shown:  # the oracle cannot take an image token that stands for no image
            sampling = msgspec.structs.replace(
                sampling, logit_bias={shown.tokens[shown.images[0].positions[0]]: -100}
            )
            images = shown.images, shown.coordinates
        job = job or {}
        sampling = Sampling() if "task" in job else sampling
        self.engine.submit(Request(request_id, tenant, prompt, sampling, adapter, *images, **job))
        return request_id

    def next_output(self, request_id):
        return self._queues[request_id].get(timeout=120)

    def answer(self, request_id):
        answer = Answer()
        while not (answer.finish or answer.failure):
            output = self.next_output(request_id)
            answer.logprobs += [scored.logprob for scored in output.prompt_scores]
            answer.tokens += [] if output.token is None else [output.token]
            answer.logprobs += [output.scored.logprob] if output.scored else []
            answer.finish, answer.failure = output.finish, output.failure
            answer.cached += output.cached_tokens
            if output.pooled:
                answer.pooled = torch.frombuffer(bytearray(output.pooled), dtype=torch.float32)
        return answer

    def ask(self, prompt, adapter=None, **sampling):
        return self.answer(self.submit(prompt, adapter, **sampling))
