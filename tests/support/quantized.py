"""Quantised checkpoints, each beside the 16-bit one that its format's own library makes of it."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.models import save_model

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
PROJECTION = re.compile(r"layers\.\d+\..*proj(_with_mqa|_qkv|_z)?\.weight$")
LEFT = "layers.1.self_attn.k_proj"  # stays in 16 bits, between q and v
FP8 = {"type": "float", "num_bits": 8}
BY_TOKEN = FP8 | {"strategy": "token", "dynamic": True}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(layout, weights, inputs=None, dtype=torch.float32):
    """compressed-tensors both writes the tensors and reads them back."""

    def write(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme, weight = QuantizationScheme(targets=["Linear"], weights=weights), weight.to(dtype)
        arguments, state = scheme.weights, {"weight": weight}
        height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        height = len(weight) if arguments.strategy == "tensor" else height
        blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        least, most = blocks.amin((1, 3)), blocks.amax((1, 3))
        if arguments.strategy == "tensor":
            least, most = least.flatten(), most.flatten()
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(least, most, arguments, state.get("weight_global_scale"))
        compressor = BaseCompressor.get_value_from_registry(layout)
        stored = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return stored, compressor.decompress(stored, scheme)["weight"]

    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}
    return config | {"quantization_status": "compressed", "ignore": ["lm_head"]}, write


def fp8_blocks(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).view_as(weight).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales)
    return {"weight": codes, "weight_scale_inv": scales}, values


def words(nibbles):
    """Packs the last axis into int32, lowest nibble first."""
    return (nibbles.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def asymmetric(weight):
    """Returns codes, zeros and float16 scales for groups of 32, each with the inputs first."""
    groups = weight.T.unflatten(0, (-1, 32))
    # With few bits in a scale, float16 holds each weight exactly, and float32 kernels can equal it.
    scales = ((groups.amax(1) - groups.amin(1)) / 15 * 64).to(torch.float8_e4m3fn).half() / 64
    zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
    codes = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15)
    return codes.flatten(0, 1), zeros, scales


def awq(weight):
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    codes, zeros, scales = asymmetric(weight)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    stored = {"qweight": words(codes[:, order]), "qzeros": words(zeros[:, order]), "scales": scales}
    codes, scales, zeros = AutoAWQConverter(group_size=32)._convert_gemm_module(
        stored["qweight"], scales, stored["qzeros"]
    )
    return stored, (codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)


def gptq(version, reordered):
    """GPTQModel has no wheel, so its values are those of the format's equation."""

    def write(weight):
        inputs = weight.shape[1]
        order = torch.arange(inputs)
        if reordered:  # like the real one, it is the same for projections of one input
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        (codes, zeros, scales), back = asymmetric(weight[:, order]), order.argsort()
        codes, group_of = codes[back], (torch.arange(inputs) // 32)[back]
        stored = {
            "qweight": words(codes.T).T,
            "qzeros": words(zeros) - (0x11111111 if version == "gptq" else 0),
            "scales": scales,
            "g_idx": group_of.int(),
        }
        return stored, ((codes - zeros[group_of]).half() * scales[group_of]).T

    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": reordered}
    return config | {"checkpoint_format": version, "sym": False, "damp_percent": 0.01}, write


def nf4(nested):
    def write(weight):
        from bitsandbytes import functional

        codes, state = functional.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=nested
        )
        stored = {f"weight.{key}": value.clone() for key, value in state.as_dict(True).items()}
        return stored | {"weight": codes}, functional.dequantize_4bit(codes, state)

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return config | {"bnb_4bit_use_double_quant": nested, "load_in_8bit": False}, write


def modelopt(weight):
    stored, values = FORMATS["nvfp4"][1](weight)
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": torch.ones(()),
    }, values


FORMATS = {
    "fp8-block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]},
        fp8_blocks,
    ),
    "fp8-ct-block": compressed(
        "float-quantized", FP8 | {"strategy": "block", "block_structure": [32, 32]}, BY_TOKEN
    ),
    "fp8-channel": compressed("float-quantized", FP8 | {"strategy": "channel"}, BY_TOKEN),
    "fp8-tensor": compressed("float-quantized", FP8 | {"strategy": "tensor"}),
    "w4a16": compressed("pack-quantized", INT4),
    "w4a16-bfloat16": compressed("pack-quantized", INT4, dtype=torch.bfloat16),
    "w4a16-zeros": compressed("pack-quantized", INT4 | {"symmetric": False}),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "gptq": gptq("gptq", reordered=True),
    "gptq-v2": gptq("gptq_v2", reordered=False),
    "nf4": nf4(nested=True),
    "nf4-single": nf4(nested=False),
    "nvfp4": compressed("nvfp4-pack-quantized", FP4 | {"scale_dtype": "torch.float8_e4m3fn"}),
    "nvfp4-modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt),
}


def write_pair(base, folder, config, stored, values):
    """Returns the folders of a quantised checkpoint and of its dequantised twin."""
    pair = folder / "quantized", folder / "dequantized"
    for place, tensors in zip(pair, (stored, values), strict=True):
        shutil.copytree(base, place)
        save_file(
            {k: t.contiguous().clone() for k, t in tensors.items()}, place / "model.safetensors"
        )
    declare(pair[0], config)
    return pair


def declare(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return folder


def save_quantized(name, form, folder, **changes):
    base, (config, write) = save_model(name, folder / "base", **SIZES | changes), FORMATS[form]
    values = load_file(base / "model.safetensors")
    stored = dict(values)
    for key in [key for key in values if PROJECTION.search(key) and LEFT not in key]:
        own, dequantized = write(stored.pop(key))
        stored |= {key.removesuffix("weight") + name: tensor for name, tensor in own.items()}
        values[key] = dequantized.float()
    return write_pair(base, folder, config, stored, values)


def save_mxfp4(folder):
    """gpt-oss as it is published. Any bytes are valid codes, and transformers reads them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    changes = {"intermediate_size": 96, "layer_types": None, "swiglu_limit": 7.0}
    base = save_model("gpt-oss", folder / "base", **SIZES | changes)
    values = load_file(base / "model.safetensors")
    stored = dict(values)
    for key in [
        key for key in values if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        experts, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return write_pair(base, folder, {"quant_method": "mxfp4"}, stored, values)


def save_unsloth_gpt_oss(folder, form="nf4"):
    """Unsloth's layout: two linear modules for each expert, and one inside the router."""
    base = save_model("gpt-oss", folder / "base", **SIZES | {"layer_types": None})
    (config, write), stored = FORMATS.get(form, (None, None)), {}
    values = load_file(base / "model.safetensors")
    for key, tensor in values.items():
        if ".experts." not in key:
            stored[key.replace(".router.", ".router.linear.")] = tensor
        elif key.endswith("_bias"):
            stored |= {f"{key.removesuffix('_bias')}s.{e}.bias": t for e, t in enumerate(tensor)}
        else:
            for e, weight in enumerate(tensor.mT):
                own, dequantized = (
                    write(weight.contiguous()) if write else ({"weight": weight}, weight)
                )
                stored |= {f"{key}s.{e}.{name}": part for name, part in own.items()}
                weight.copy_(dequantized)
    return write_pair(base, folder, config, stored, values)
