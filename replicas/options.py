"""The options that size a pipeline. Those that limit adapters are in registry.models.deployment."""

from dataclasses import dataclass

LOAD_SECONDS = 60.0


@dataclass(frozen=True)
class EngineOptions:
    """What the operator asked for. A None is worked out at start, as its comment says."""

    max_model_len: int | None = None  # the model's, or as much of it as the KV cache holds
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # by device
    max_loras: int = 8
    host_cache_gb: float | None = None  # by the machine's memory
    max_cpu_loras: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_tokens: int | None = None  # by the device's memory
    enforce_eager: bool = False
    enable_prefix_caching: bool = True
    device_share: float = 1.0  # this stage's fraction of a device that several stages use
    lora_load_timeout: float = LOAD_SECONDS

    def step_tokens(self, on_gpu: bool) -> int:
        """Returns the token budget of one step."""
        return self.max_num_batched_tokens or (2048 if on_gpu else 512)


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
