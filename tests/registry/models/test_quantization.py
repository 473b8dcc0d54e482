"""What a quantised checkpoint may declare, what is refused by name, and what owners are told."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafleet.cluster.config.blueprint import describe
from lorafleet.cluster.config.settings import load_settings
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.quantization.quantized import Quantized
from lorafleet.registry.planning.trained_on import base_warnings
from support.models import deploy, save_model
from support.quantized import FORMATS, INT4, compressed, declare, save_quantized

Q = "model.layers.0.self_attn.q_proj"
BNB, W4A16 = FORMATS["nf4"][0], FORMATS["w4a16"][0]


@pytest.fixture
def plain(model, tmp_path):
    return shutil.copytree(model("llama"), tmp_path / "plain")


def edit(folder, change):
    tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            {"quant_method": "hqq"},
            "quantised as hqq. Of quantised checkpoints, lorafleet serves FP8",
        ),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point = False"),
        ({"quant_method": "gptq", "bits": 8}, "bits = 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 3}}}, "bits = 3"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation = 'hadamard'"),
        (BNB | {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type = 'fp4'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit = True"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": 3}, "cannot be read"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
        (W4A16 | {"format": "marlin-24"}, "format = 'marlin-24'"),
        (W4A16 | {"transform_config": {"config_groups": 1}}, "transform_config"),
        (W4A16 | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (compressed("pack-quantized", INT4 | {"num_bits": 8})[0], "int8 weights"),
        (compressed("pack-quantized", INT4, {"num_bits": 8})[0], "int4 weights with int8 activ"),
    ],
)
def test_another_format_or_option_is_refused_by_name(plain, config, words):
    with pytest.raises(SetupError, match=words):
        deploy(declare(plain, config))


def test_modelopts_own_file_declares_a_checkpoint(plain):
    own = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    (plain / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))
    assert deploy(plain).quantization == "nvfp4"


@pytest.mark.parametrize(
    ("form", "change", "words"),
    [
        ("fp8-block", lambda t: t.pop(f"{Q}.weight_scale_inv"), "q_proj.weight .* is missing"),
        ("fp8-block", lambda t: t.update({f"{Q}.weight_scale_inv": torch.ones(3, 3)}), "q_proj"),
        ("gptq", lambda t: t[f"{Q}.g_idx"].fill_(1), "g_idx does not make groups of 32"),
        ("awq", lambda t: t.update({f"{Q}.pre_quant_scale": torch.ones(3)}), "pre_quant_scale"),
        ("awq", lambda t: t.update({f"{Q}.qzeros": t[f"{Q}.qzeros"][:1].clone()}), "zero points"),
    ],
)
def test_a_damaged_weight_is_named(tmp_path, form, change, words):
    folder, _ = save_quantized("llama", form, tmp_path)
    edit(folder, change)
    with pytest.raises(SetupError, match=words):
        deploy(folder).base.read(f"{Q}.weight")


def test_the_config_and_the_tensors_must_agree(plain):
    with pytest.raises(SetupError, match="none of its weights is quantised"):
        _ = deploy(declare(plain, BNB)).base_identity
    edit(plain, lambda t: t.update({f"{Q}.weight": t[f"{Q}.weight"].to(torch.float8_e4m3fn)}))
    with pytest.raises(SetupError, match="as F8_E4M3, which no quantization_config"):
        _ = deploy(declare(plain, None)).base_identity


def test_autogptqs_biases_count_only_if_they_are_not_zero(tmp_path):
    folder, _ = save_quantized("llama-tied", "gptq", tmp_path)
    identity = deploy(folder).base_identity
    edit(folder, lambda t: t.update({f"{Q}.bias": torch.zeros(128)}))
    assert deploy(folder).base_identity == identity
    edit(folder, lambda t: t[f"{Q}.bias"].fill_(0.1))
    with pytest.raises(SetupError, match=r"q_proj\.bias"):
        _ = deploy(folder).base_identity


def test_each_quantisation_is_another_base(tmp_path):
    folder, _ = save_quantized("llama", "w4a16", tmp_path)
    identities = {deploy(folder).base_identity}
    edit(folder, lambda t: t[f"{Q}.weight_scale"][0].mul_(2))
    identities.add(deploy(folder).base_identity)
    for flag in (None, "fp8", "nf4", "nf4_single"):
        identities.add(deploy(tmp_path / "base", quantize=flag).base_identity)
    assert len(identities) == 6


@pytest.mark.parametrize(
    ("stored", "flag", "outcome"),
    [
        (None, "FP8", "fp8"),
        (None, "bitsandbytes", "nf4"),
        (None, "None", None),
        ("awq", "awq_marlin", "awq"),
        ("w4a16", "compressed-tensors", "w4a16"),
        (None, "awq", SetupError("cannot be made from a 16-bit checkpoint")),
        ("awq", "fp8", SetupError("already quantised as awq")),
    ],
)
def test_the_flag_quantises_or_names_the_checkpoints_own_format(plain, stored, flag, outcome):
    declare(plain, stored and FORMATS[stored][0])
    settings = load_settings({"model": str(plain), "quantization": flag})
    if isinstance(outcome, SetupError):
        with pytest.raises(SetupError, match=str(outcome)):
            describe(settings, False)
    else:
        assert describe(settings, False).quantization == outcome


def test_random_weights_take_the_configs_format(plain):
    base = deploy(declare(plain, W4A16), random_weights=True).base
    held = base.read_held(f"{Q}.weight")
    assert isinstance(held, Quantized) and (held.code, held.group) == ("int4", 32)
    assert base.read(f"{Q}.weight").std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("trained_on", "served", "words"),
    [
        ("unsloth/Qwen3-8B-bnb-4bit", None, "ask for --quantization nf4"),
        ("unsloth/Qwen3-8B-bnb-4bit", "fp8", "served in fp8"),
        ("unsloth/Qwen3-8B-bnb-4bit", "nf4", None),
        ("unsloth/qwen3-8b-unsloth-bnb-4bit", "nf4", "unsloth-bnb-4bit' as the model"),
        ("/cache/models--unsloth--Qwen3-8B-bnb-4bit/snapshots/0a1b", None, "--quantization nf4"),
        ("Qwen/Qwen3-8B-AWQ", None, "trained on awq weights"),
        ("Qwen/Qwen3-8B", None, None),
        ("Qwen/Qwen3-8B", "nf4", "load_in_4bit, those are the right weights"),
        ("Qwen/Qwen3-8B", "fp8", "16-bit checkpoint without --quantization"),
    ],
)
def test_an_owner_is_told_of_other_weights_than_it_trained_on(plain, trained_on, served, words):
    deployment = deploy(plain, quantize=served, names=("Qwen/Qwen3-8B",))
    warnings = base_warnings({"base_model_name_or_path": trained_on}, deployment)
    assert [notice.code for notice in warnings] == ["base_quantization"] * bool(words)
    assert not words or words in warnings[0].message


@pytest.mark.parametrize(
    ("trained_on", "served", "form", "words"),
    [
        ("Qwen3-8B-bnb-4bit", "Qwen3-8B-AWQ", "awq", "nf4 on a 16-bit checkpoint"),
        ("Qwen3-8B-bnb-8bit", "Qwen3-8B-AWQ", "awq", "serves no int8"),
        ("Qwen3-8B-bnb-4bit", "Qwen3-8B-unsloth-bnb-4bit", "nf4", "quantised otherwise"),
    ],
)
def test_the_advice_on_a_quantised_checkpoint_can_be_followed(
    plain, trained_on, served, form, words
):
    deployment = deploy(declare(plain, FORMATS[form][0]), names=(f"org/{served}",))
    [notice] = base_warnings({"base_model_name_or_path": f"org/{trained_on}"}, deployment)
    assert notice.code == "base_quantization" and words in notice.message


def test_an_adapter_of_the_quantised_checkpoint_itself_gets_no_warning(plain):
    deployment = deploy(declare(plain, {"quant_method": "mxfp4"}), names=("openai/gpt-oss-20b",))
    assert not base_warnings({"base_model_name_or_path": "openai/gpt-oss-20b"}, deployment)
    [notice] = base_warnings({"base_model_name_or_path": "unsloth/gpt-oss-20b-BF16"}, deployment)
    assert notice.code == "base_quantization"


def gemma4_with_packed_experts(folder, apart):
    """Returns a checkpoint whose experts are in W4A16, and their values by name."""
    base = save_model("gemma4-moe-text", folder, moe_intermediate_size=32, num_experts=2)
    written = {}

    def pack(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            block, _, name = key.rpartition(".experts.")
            stored, values = zip(
                *map(FORMATS["w4a16"][1], weights := tensors.pop(key)), strict=True
            )
            written[key] = torch.stack(values)
            if not apart:
                for part in ("_packed", "_scale"):
                    tensors[key + part] = torch.stack([own[f"weight{part}"] for own in stored])
                continue
            names = ["down_proj"] if name == "down_proj" else ["gate_proj", "up_proj"]
            for e, weight in enumerate(weights):
                for own, rows in zip(names, weight.chunk(len(names)), strict=True):
                    for part, tensor in FORMATS["w4a16"][1](rows)[0].items():
                        tensors[f"{block}.moe.experts.{e}.{own}.{part}"] = tensor

    edit(base, pack)
    return declare(base, W4A16), written


@pytest.mark.parametrize("apart", [True, False])
def test_gemma4s_experts_apart_under_moe_or_fused_without_a_shape(tmp_path, apart):
    folder, written = gemma4_with_packed_experts(tmp_path, apart)
    base = deploy(folder).base
    assert written and all(base.read(name).equal(values) for name, values in written.items())
