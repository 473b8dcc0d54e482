"""The options that size a pipeline. Those that limit adapters are in registry.models.deployment."""

import math
from dataclasses import dataclass

from lorafleet.kernels.layout import PAGE

LOAD_SECONDS = 60.0
# A stage has measured its memory for a row of logits in each lane, and has room for this many.
LEAST_DRAFT_ROWS = 64
MOST_SLOTS = 4096  # in a pool by bytes, since each has a row in the kernels' table


@dataclass(frozen=True)
class EngineOptions:
    """What the operator asked for. A None is worked out at start, as its comment says."""

    max_model_len: int | None = None  # the model's, or as much of it as the KV cache holds
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # by device
    max_loras: int | None = 8  # only the pool's bytes limit them
    host_cache_gb: float | None = None  # by the machine's memory
    max_cpu_loras: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_tokens: int | None = None  # by the device's memory
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    device_share: float = 1.0  # this stage's fraction of a device that several stages use
    lora_load_timeout: float = LOAD_SECONDS
    kv_cache_dtype: str = "auto"  # or fp8
    tensor_parallel_size: int = 1  # shards in each stage
    stage_transport: str = "auto"  # or nccl or gloo
    speculative_tokens: int = 0
    lora_pool_gb: float | None = None  # by memory, or as `max_loras` of the largest adapters take
    exact_num_seqs: bool = False  # `max_num_seqs` was given, even if it equals the default
    large_step: int | None = None  # tokens while nobody decodes; by device and memory; 0 for none

    @property
    def slots(self) -> int:
        return MOST_SLOTS if self.max_loras is None else self.max_loras

    @property
    def pool_by_bytes(self) -> bool:
        """Whether an adapter takes its own size, where otherwise every slot has a fixed one."""
        return self.max_loras is None or self.lora_pool_gb is not None

    @property
    def may_lower_lanes(self) -> bool:
        """Whether `max_num_seqs` is only the default, which a stage fits to its memory."""
        return not self.exact_num_seqs and self.max_num_seqs == EngineOptions.max_num_seqs

    @property
    def decoding_rows(self) -> int:
        """The most tokens of one step that are not a prompt's. Drafts are among them."""
        return max(self.max_num_seqs, LEAST_DRAFT_ROWS if self.speculative_tokens else 0)

    def step_tokens(self, on_gpu: bool) -> int:
        """Returns the token budget of one step."""
        return self.max_num_batched_tokens or (2048 if on_gpu else 512)


class Window:
    """How many pages a request needs in layers that see only the last `tokens`.

    `in_flight` is the most tokens that all steps in flight can have together.
    """

    def __init__(self, tokens: int, in_flight: int) -> None:
        self.behind = math.ceil((tokens - 1) / PAGE)  # that a token may read, before its own page
        self.span = self.behind + 2  # while it decodes
        self.promise = self.span + math.ceil(in_flight / PAGE) + 1  # for a prompt of any length
        self.least = self.behind + self.promise  # for one that also starts from a cached prefix


@dataclass(frozen=True)
class Limits:
    """The bounds that the scheduler keeps to, once every stage has measured its memory."""

    max_len: int
    max_sequences: int
    max_tokens: int  # in one step
    stages: int = 1
    reuse_prefixes: bool = True
    slot_patience: float = 1.0  # seconds that a request waits before a slot is drained for it
    queue_seconds: float = 600.0  # and before it fails, if it has not begun by then
    load_seconds: float = LOAD_SECONDS  # that all stages have to load an adapter into a slot
    snapshots: int = 0  # of a recurrent model's state, which has some; 0 for any other model
    window: Window | None = None  # if sliding layers have a pool of their own
    window_pages: int = 0  # in that pool, with page 0
    drafts: int = 0  # the most that a request may have in a step
    large_step: int = 0  # tokens in a step of one tenant's prompts alone, if it may have more
