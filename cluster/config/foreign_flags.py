"""Lists the flags of vLLM and SGLang that are not ours, so that their command lines carry over.

Each is another name for one of our settings, or is accepted with a line that says why it has no
effect, or is refused with what to use instead. One that could change an answer, or that was meant
to protect the server, is never merely accepted.
"""

from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from lorafleet.registry.errors import SetupError

# Another server's name for a setting, and ours.
ALIASES = {
    "api_server_count": "routers",
    "chunked_prefill_size": "max_num_batched_tokens",
    "context_length": "max_model_len",
    "data_parallel_size": "pipelines",
    "disable_cuda_graph": "enforce_eager",
    "disable_radix_cache": "enable_prefix_caching",
    "dp": "pipelines",
    "dp_size": "pipelines",
    "lora_paths": "lora_modules",
    "max_loaded_loras": "max_cpu_loras",
    "max_loras_per_batch": "max_loras",
    "max_running_requests": "max_num_seqs",
    "max_total_tokens": "kv_cache_tokens",
    "mem_fraction_static": "gpu_memory_utilization",
    "model_path": "model",
    "pp": "pipeline_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "tokenizer_path": "tokenizer",
    "tp": "tensor_parallel_size",
    "tp_size": "tensor_parallel_size",
}
# The aliases that say the opposite of their setting.
NEGATED = {"disable_radix_cache"}
SHORT_FLAGS = {
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "pipelines": "-dp",
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
}


@dataclass(frozen=True)
class ForeignFlag:
    """A flag for which there is no setting here, with the reason or what to use instead.

    `harmless` are the values that ask for nothing but what happens anyway. None stands for all.
    """

    takes_value: bool
    harmless: tuple[str, ...] | None
    why: str

    def judge(self, origin: str, value: object) -> str:
        """Returns the line that says why this value has no effect, or raises a SetupError."""
        if not self.takes_value:
            value = read_switch(origin, value)
        if self.harmless is None or str(value).lower() in self.harmless:
            return f"{origin} has no effect here: {self.why}."
        what = "cannot be turned off" if value is False else "is not supported"
        if self.takes_value and self.harmless:
            what = f"can only be {self.harmless[0]}"
        raise SetupError(f"{origin} {what}: {self.why}.")


def read_switch(origin: str, value: object) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise SetupError(f"{origin} must be true or false.") from None


_ANY, _ON, _OFF = None, ("true",), ("false",)
_BY_ADAPTER = "the base both generates and embeds, and each adapter has the task of its config"
# The names in a row have one reason. A name that ends in "=" takes a value.
_ROWS: list[tuple[str, tuple[str, ...] | None, str]] = [
    # The model
    ("trust-remote-code", _ANY, "no code from a model's folder is ever run, and none is needed "
     "for the families that are served"),
    ("seed= random-seed=", _ANY, "each request draws a seed of its own, so put `seed` in the "
     "request to repeat an answer"),
    ("code-revision=", _ANY, "no code from a model's folder is ever run"),
    ("tokenizer-revision=", (), "use --revision, or give --tokenizer a folder"),
    ("tokenizer-mode=", ("auto", "hf"), "the tokenizer is read from tokenizer.json"),
    ("config-format=", ("auto", "hf"), "the model is read from config.json"),
    ("model-impl=", ("auto", "vllm", "sglang"), "every family runs on lorafleet's own decoder"),
    ("download-dir=", (), "set the variable HF_HUB_CACHE"),
    ("hf-token=", (), "set the variable HF_TOKEN"),
    ("hf-overrides= json-model-override-args= rope-scaling= rope-theta=", ("{}",),
     "change config.json in a copy of the model's folder"),
    ("disable-sliding-window", _OFF, "attention is computed as the model's "
     "config.json says, so leave the flag out"),
    ("generation-config= sampling-defaults=", ("auto", "model"), "defaults come from the "
     "generation_config.json of the base and the adapter, and a request may set its own"),
    ("override-generation-config= preferred-sampling-params=", ("{}",), "change "
     "generation_config.json in a copy of the model's folder, or set the values in requests"),
    ("task= runner= convert=", ("auto", "generate", "none", "pooling", "embed", "embedding",
     "classify"), _BY_ADAPTER),
    ("is-embedding", _ANY, _BY_ADAPTER),
    ("skip-tokenizer-init", _OFF, "leave it out, and send token ids with return_token_ids"),
    ("limit-mm-per-prompt= limit-mm-data-per-request=", (), "use --max-images"),
    ("mm-processor-kwargs=", ("{}",), "change preprocessor_config.json in a copy of the model's "
     "folder, or refuse large images with --max-image-pixels"),
    ("enable-multimodal", _ON, "a vision model takes images unless --max-images is 0"),
    ("allowed-local-media-path=", (), "send images as data URLs, or use --allowed-media-domains"),
    # Adapters
    ("enable-lora-embedding-modules", _ON, "the embedding and the head are adapted unless "
     "--lora-target-modules leaves them out"),
    ("lora-dtype=", ("auto",), "adapters have the type that --dtype gives"),
    ("fully-sharded-loras", _ANY, "a shard always holds only its own part of an adapter"),
    ("lora-backend= max-lora-chunk-size=", _ANY, "there is one set of LoRA kernels"),
    ("lora-eviction-policy=", _ANY, "the scheduler chooses which adapter leaves a slot, and "
     "`lorafleet adapters set NAME --pinned` keeps one in"),
    # Memory and scheduling
    ("enable-chunked-prefill enable-mixed-chunk", _ANY, "prompts are always cut into chunks of "
     "--max-num-batched-tokens, and run beside decoding"),
    ("max-prefill-tokens= long-prefill-token-threshold= max-num-partial-prefills=", _ANY,
     "--max-num-batched-tokens is the one budget of a step"),
    ("async-scheduling disable-overlap-schedule num-scheduler-steps= "
     "num-continuous-decode-steps= schedule-conservativeness=", _ANY,
     "the scheduler has no such setting"),
    ("scheduling-policy= schedule-policy=", ("fcfs", "lpm"), "tenants take turns by weight, which "
     "`lorafleet tenants set NAME --weight` sets"),
    ("block-size= page-size=", _ANY, "a page of the KV cache has a fixed size"),
    ("swap-space=", _ANY, "a preempted request is computed again, and is never swapped out"),
    ("cpu-offload-gb=", ("0",), "make room with --pipeline-parallel-size"),
    ("kv-cache-memory-bytes= num-gpu-blocks-override=", (), "use --kv-cache-tokens"),
    ("prefix-caching-hash-algo=", _ANY, "the prefix cache has one hash, and tenants never meet "
     "in it"),
    ("enable-hierarchical-cache", _OFF, "the KV cache stays on the device, so leave the flag out"),
    # Kernels and processes
    ("attention-backend= sampling-backend= compilation-config= optimization-level= "
     "disable-cascade-attn "
     "enable-torch-compile cuda-graph-max-bs= cuda-graph-sizes= cudagraph-capture-sizes= "
     "max-cudagraph-capture-size= max-seq-len-to-capture=", _ANY,
     "the kernels and CUDA graphs are fixed, and --enforce-eager turns the graphs off"),
    ("guided-decoding-backend= grammar-backend=", _ANY, "llguidance enforces every grammar"),
    ("structured-outputs-config=", ("{}",), "llguidance enforces every grammar, and "
     "--reasoning-parser says how reasoning is marked"),
    ("distributed-executor-backend=", _ANY, "stages always run on Ray, which is a private one "
     "without --ray-address"),
    ("disable-custom-all-reduce enable-p2p-check", _ANY, "every all-reduce is NCCL's or gloo's, "
     "and each link is tried at start"),
    ("enable-expert-parallel enable-dp-attention", _OFF, "use --tensor-parallel-size"),
    ("ep-size= expert-parallel-size=", ("1",), "use --tensor-parallel-size"),
    ("nnodes=", ("1",), "several machines need --ray-address"),
    ("node-rank=", ("0",), "several machines need --ray-address"),
    ("dist-init-addr= master-addr=", (), "several machines need --ray-address"),
    ("base-gpu-id=", ("0",), "set the variable CUDA_VISIBLE_DEVICES"),
    ("skip-server-warmup watchdog-timeout=", _ANY, "warming up and health checks are fixed"),
    ("speculative-config= speculative-model= num-speculative-tokens= speculative-algorithm= "
     "speculative-draft-model-path= speculative-num-steps= speculative-num-draft-tokens= "
     "speculative-eagle-topk=", (), "no draft model is run; --speculative-tokens drafts from "
     "prompts and earlier answers"),
    ("kv-transfer-config= disaggregation-mode=", ("null",), "every pipeline runs both prompts "
     "and decoding, so add more with --pipelines"),
    ("enable-sleep-mode enable-memory-saver", _OFF, "stop the server to free its GPU, or let "
     "--max-pipelines scale it"),
    # HTTP and logs
    ("ssl-keyfile= ssl-certfile= ssl-ca-certs=", (), "put a proxy before the server for TLS"),
    ("allowed-origins= allowed-methods= allowed-headers= middleware= root-path= uds=", (),
     "put a proxy before the server for that"),
    ("allow-credentials", _OFF, "put a proxy before the server for CORS"),
    ("admin-api-key=", (), "use --admin-key"),
    ("tool-parser-plugin=", (), "choose one of the values of --tool-call-parser"),
    ("enable-reasoning", _ON, "reasoning is parsed unless --reasoning-parser is none"),
    ("chat-template-content-format=", ("auto",), "the format follows from the chat template"),
    ("default-chat-template-kwargs=", ("{}",), "put chat_template_kwargs in requests"),
    ("response-role=", ("assistant",), "a reply always has the role assistant"),
    ("return-tokens-as-token-ids", _OFF, "put return_token_ids in requests"),
    ("max-logprobs=", _ANY, "a request may ask for up to 20"),
    ("enable-prompt-tokens-details enable-cache-report", _ANY, "usage always has cached_tokens"),
    ("enable-request-id-headers", _ANY, "every reply has X-Request-Id"),
    ("enable-metrics disable-log-stats", _ANY, "figures are always at /metrics, and not logged"),
    ("return-sampling-mask enable-scale-out", _ANY, "/inference/v1/generate is always served, with "
     "sampling masks"),
    ("weight-transfer-config=", _ANY, "trainers push adapters, and never whole weights"),
    ("disable-log-requests enable-log-requests log-requests max-log-len= log-level= "
     "log-level-http= uvicorn-log-level= disable-uvicorn-access-log decode-log-interval=", _ANY,
     "each request logs one line, without its prompt, to standard error or --log-file"),
]  # fmt: skip

FOREIGN_FLAGS = {
    name.rstrip("=").replace("-", "_"): ForeignFlag(name.endswith("="), harmless, why)
    for names, harmless, why in _ROWS
    for name in names.split()
}
