"""Reads a `quantization_config`, and refuses by name each format or option that is not served."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from lorafleet.registry.errors import SetupError, brief
from lorafleet.registry.models.quantization import formats
from lorafleet.registry.models.quantization.formats import Format

_Config = dict[str, Any]
_SERVED = "FP8, W4A16, AWQ, GPTQ, bitsandbytes NF4, MXFP4 and NVFP4"
# Which modules are quantised is read from the tensors themselves.
_COMMON = "quant_method modules_to_not_convert modules_in_block_to_quantize ignored_layers backend "
# These record how the weights were calibrated, or steer another program's kernels.
_CALIBRATION = """ damp_percent damp_auto_increment dataset tokenizer true_sequential static_groups
    mse meta model_name_or_path model_file_base_name batch_size block_name_to_quantize pad_token_id
    model_seqlen module_name_preceding_first_block cache_block_outputs max_input_length use_exllama
    disable_exllama exllama_config use_cuda_fp16 act_group_aware hyb_act method do_fuse
    fuse_max_seq_len modules_to_fuse lm_head sym desc_act group_size provider autoround_version amp
    data_type iters nsamples seqlen lr minmax_lr enable_minmax_tuning enable_quanted_input
    gradient_accumulate_steps low_gpu_mem_usage scale_dtype to_quant_block_names"""


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantised. Any of its modules may still be in 16 bits."""

    name: str
    method: str  # the config's own word for it
    formats: tuple[Format, ...]
    rounds_activations: bool = False  # on a card with FP8 arithmetic


def read_scheme(config: _Config) -> Scheme:
    method = str(config.get("quant_method") or "").lower()
    try:
        if method not in _READERS:
            raise SetupError(f"Of quantised checkpoints, lorafleet serves {_SERVED}.")
        return _READERS[method](config)
    except (AttributeError, TypeError, ValueError, KeyError) as error:
        raise SetupError(f"Its quantization_config cannot be read: {error!r}.") from error
    except SetupError as error:
        advice = "Serve the float32, bfloat16 or float16 model that it was made from."
        raise SetupError(f"{error} {advice}") from None


def _check(config: _Config, harmless: str, **allowed: Container[object]) -> None:
    """Refuses a value that is not `allowed`, and any other option that is set."""
    known = (_COMMON + harmless).split()
    for key, value in config.items():
        plain = value.lower() if isinstance(value, str) else value
        if value is not None and (
            plain not in allowed[key] if key in allowed else value and key not in known
        ):
            raise SetupError(f"Its quantisation has {key} = {brief(value)}, which is not served.")


def _group(config: _Config) -> int:
    return max(0, int(config.get("group_size") or 0))


def _fp8(config: _Config) -> Scheme:
    _check(
        config,
        "weight_block_size modules_to_convert activation_scale_ub weight_per_tensor act_per_tensor",
        activation_scheme=("dynamic", "static"),
        fmt=("e4m3",),
        scale_fmt=("float", "ue8m0"),
        expert_dtype=("fp8",),
    )
    height, width = config.get("weight_block_size") or (1, 0)
    return Scheme("fp8", config["quant_method"], (formats.Fp8(int(width), int(height)),), True)


def _awq(config: _Config) -> Scheme:
    gemm = ("gemm",)
    _check(
        config, _CALIBRATION, bits=(4,), zero_point=(True,), version=gemm, format=gemm,
        checkpoint_format=gemm, pack_dtype=("int32",),
    )  # fmt: skip
    return Scheme("awq", "awq", (formats.Awq(_group(config)),))


def _gptq(config: _Config) -> Scheme:
    versions = ("gptq", "gptq_v2")
    for own in (config, *filter(None, (config.get("dynamic") or {}).values())):
        _check(
            own, f"dynamic {_CALIBRATION}", bits=(4,), format=versions,
            checkpoint_format=versions, pack_dtype=("int32",),
        )  # fmt: skip
    stored = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    return Scheme("gptq", "gptq", (formats.Gptq(_group(config), 1 + versions.index(stored)),))


def _bitsandbytes(config: _Config) -> Scheme:
    _check(
        {"bnb_4bit_quant_type": "fp4"} | config if config.get("load_in_4bit") else config,
        """load_in_4bit _load_in_4bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_use_double_quant llm_int8_threshold llm_int8_skip_modules
        llm_int8_enable_fp32_cpu_offload""",
        bnb_4bit_quant_type=("nf4",),
    )
    return Scheme("nf4", "bitsandbytes", (formats.Nf4(64),))


def _mxfp4(config: _Config) -> Scheme:
    _check(config, "")
    return Scheme("mxfp4", "mxfp4", (formats.Mxfp4(32),))


def _modelopt(config: _Config) -> Scheme:
    _check(
        config,
        "exclude_modules ignore producer config_groups kv_cache_quant_algo kv_cache_scheme",
        quant_algo=("nvfp4", "fp8"),
        group_size=(16,),
    )
    if config["quant_algo"].lower() == "fp8":
        return Scheme("fp8", "modelopt", (formats.Fp8(),), True)
    return Scheme("nvfp4", "modelopt", (formats.ModelOptFp4(16),))


def _compressed_tensors(config: _Config) -> Scheme:
    _check(
        config,
        """config_groups ignore global_compression_ratio quantization_status version
        kv_cache_scheme sparsity_config""",
        format=_COMPRESSED,
    )
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise SetupError(f"Its sparsity_config stores weights as {brief(sparse)}.")
    groups = [*config["config_groups"].values()]
    if not (found := dict(map(_compressed_group, groups))):
        raise SetupError("Its config_groups are empty.")
    if len(set(map(type, found))) < len(found):
        raise SetupError("Its config_groups have one format with several group sizes.")
    rounds = any(group.get("input_activations") for group in groups)
    return Scheme("+".join(sorted(found.values())), "compressed-tensors", tuple(found), rounds)


_COMPRESSED = (
    "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip


def _compressed_group(group: _Config) -> tuple[Format, str]:
    _check(group, "targets weights input_activations", format=_COMPRESSED)
    weights, inputs = group["weights"], group.get("input_activations")
    _check(
        weights,
        """type num_bits group_size block_structure symmetric actorder observer observer_kwargs
        scale_dtype zp_dtype""",
        strategy=("tensor", "channel", "group", "block", "tensor_group"),
    )
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    rounded = f"{inputs.get('type', 'int')}{inputs.get('num_bits', 8)}" if inputs else "16-bit"
    match kind, rounded:
        case "float8", "float8" | "16-bit":
            height, width = weights.get("block_structure") or (1, _group(weights))
            return formats.Fp8(int(width), int(height)), "fp8"
        case "int4", "16-bit":
            return formats.PackedInt4(_group(weights)), "w4a16"
        case "float4", "float4" | "16-bit" if (size := _group(weights)) in (16, 32):
            return formats.PackedFp4(size), "nvfp4" if size == 16 else "mxfp4"
    raise SetupError(f"It has {kind} weights with {rounded} activations, which is not served.")


_READERS: dict[str, Callable[[_Config], Scheme]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
