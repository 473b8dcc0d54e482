"""Adapters with the settings that public ones have are applied in full, on the published shapes.

Each base is cut to a few layers and experts. Where PEFT wrote the public file, PEFT chooses the
tensors here, on the meta device. The others' names are written out.
"""

import json
import re
import warnings

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from lorafleet.registry.planning.planner import make_plan
from support.published_configs import PUBLISHED, published
from support.published_tensors import expand

QWEN, QWEN_MOE = "Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-35B-A3B"
E2B, GEMMA_MOE, GEMMA = "google/gemma-4-E2B-it", "google/gemma-4-26B-A4B", "google/gemma-4-31B-it"
GPT_OSS, NEMOTRON = "openai/gpt-oss-20b, in bfloat16", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
RANK, LAYERS = 2, 8

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
QWEN_TOWER = ["qkv", "attn.proj", "linear_fc1", "linear_fc2"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def swift(names):
    return rf"^(model\.language_model(?=\.).*\.({'|'.join(names)}))$"


def unsloth(names):
    block, own = "(?:self_attn|attention|attn|mixer|mlp|feed_forward|ffn|dense)", "|".join(names)
    return (
        rf"(?:.*?(?:language|text).*?{block}.*?\.(?:{own}))|"
        rf"(?:\bmodel\.layers\.[\d]{{1,}}(?!.*\.experts\.\d)\..*?{block}.*?\.(?:(?:{own})))"
    )


AXOLOTL = (
    r"model.language_model.layers.[\d]+.(_checkpoint_wrapped_module.)?"
    r"(mlp|self_attn).(up|down|gate|q|k|v|o)_proj"
)

# The base, the config's settings, and how many sites of the cut base they come to.
BY_PEFT = {
    "qwen3.5 with its tower": (
        QWEN, {"target_modules": SEVEN + DELTA_NET + QWEN_TOWER}, 8 * 3 + 2 * 4 + 6 * 7 + 4 + 2,
    ),
    "qwen3.5 by ms-swift": (
        QWEN_MOE, {"target_modules": swift([*SEVEN, *DELTA_NET, "shared_expert_gate"])},
        8 * 4 + 2 * 4 + 6 * 7,
    ),
    "qwen3.5 by Unsloth": (QWEN, {"target_modules": unsloth(SEVEN)}, 8 * 3 + 2 * 4),
    "qwen3.5 by Axolotl": (
        QWEN_MOE, {"target_modules": ATTENTION, "target_parameters": EXPERTS}, 8 * 2 + 2 * 4,
    ),
    "gemma4 by Unsloth": (GEMMA, {"target_modules": unsloth(["q_proj", "v_proj", "o_proj"])}, 22),
    "gemma4 by Axolotl": (
        GEMMA_MOE, {"target_modules": AXOLOTL, "target_parameters": EXPERTS}, 8 * 9 - 2,
    ),
    "gemma4 without its towers": (
        E2B, {"target_modules": SEVEN, "exclude_modules": ".*vision_tower.*|.*audio_tower.*"},
        8 * 7 - 3 * 2,
    ),
    "gpt-oss by its cookbook": (
        GPT_OSS,
        {"target_modules": "all-linear", "target_parameters": [f"7.mlp.{p}" for p in EXPERTS]},
        8 * 4 + 2,
    ),
    "nemotron-h by Axolotl": (
        NEMOTRON, {"target_modules": ATTENTION, "target_parameters": ["up_proj", "down_proj"]},
        4 + 3 * 2,
    ),
}  # fmt: skip

# The base, the config's settings, each module with its inputs and outputs, and the sites.
BY_NAME = {
    "qwen3.5 as a text model": (
        QWEN, {"target_modules": ["in_proj_qkv", "q_proj"]}, """
model.layers.{0,1,2,4,5,6}.linear_attn.in_proj_qkv 4096 8192
model.layers.{3,7}.self_attn.q_proj 4096 8192""", 6 * 3 + 2,
    ),
    "qwen3.5 from Tinker": (
        QWEN, {"target_modules": "all-linear"}, """
model.layers.{0,1,2,4,5,6}.linear_attn.in_proj_{q,k} 4096 2048
model.layers.{0,1,2,4,5,6}.linear_attn.{in_proj_v,in_proj_z,out_proj} 4096 4096
model.unembed_tokens 4096 248320""", 6 * 5 + 1,
    ),
    "qwen3.5 as Tinker converts it": (
        QWEN_MOE, {"target_modules": ["in_proj_q", "in_proj_k", "in_proj_v", *SEVEN, "lm_head"]},
        """
model.language_model.layers.0.
  linear_attn.in_proj_{q,k} 2048 2048
  linear_attn.in_proj_v 2048 4096
  mlp.experts.{0..7}.{gate,up}_proj 2048 512
  mlp.experts.{0..7}.down_proj 512 2048
lm_head 2048 248320""", 3 + 2 + 1,
    ),
    "gpt-oss as Tinker converts it": (
        GPT_OSS, {"target_modules": SEVEN}, """
model.layers.0.self_attn.q_proj 2880 4096
model.layers.0.mlp.experts.{0..7}.{gate,up,down}_proj 2880 2880""", 3,
    ),
    "nemotron-h by its own code": (
        NEMOTRON, {"target_modules": r".*\.(in_proj|out_proj|up_proj|down_proj)$"}, """
backbone.layers.{0,2,4,7}.mixer.in_proj 2688 10304
backbone.layers.{0,2,4,7}.mixer.out_proj 4096 2688
backbone.layers.{1,3,6}.mixer.
  experts.{0..7}.up_proj 2688 1856
  experts.{0..7}.down_proj 1856 2688
  shared_experts.up_proj 2688 3712
  shared_experts.down_proj 3712 2688""", 4 * 2 + 3 * 4,
    ),
}  # fmt: skip


def cut(config):
    text = config.get("text_config", config)
    text["num_hidden_layers"] = LAYERS
    for key in text.keys() & {"layer_types", "hybrid_override_pattern"}:
        text[key] = text[key][:LAYERS]
    text |= dict.fromkeys(text.keys() & {"num_experts", "num_local_experts", "n_routed_experts"}, 8)
    text |= dict.fromkeys(text.keys() & {"num_kv_shared_layers"}, 3)
    if config["model_type"] == "gemma4":  # its last layer must be a global one
        text["layer_types"][-1] = "full_attention"
    for tower in filter(None, map(config.get, ("vision_config", "audio_config"))):
        tower["depth" if "depth" in tower else "num_hidden_layers"] = 1


def by_peft(name, folder, settings):
    """Returns the config that PEFT would save, and the shapes of its tensors."""
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        config = transformers.AutoConfig.from_pretrained(folder)
        base = getattr(transformers, PUBLISHED[name][1])(config)
        model = get_peft_model(base, LoraConfig(r=RANK, **settings))
        tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    return model.peft_config["default"].to_dict(), {key: t.shape for key, t in tensors.items()}


def by_name(listing):
    return {
        f"base_model.model.{module}.lora_{factor}.weight": shape
        for module, (inputs, outputs) in expand(listing).items()
        for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }


def plan_of(deployment, folder, config, shapes):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 16} | config
    (folder / "adapter_config.json").write_text(json.dumps(config, default=sorted))
    tensors = {key: torch.full(shape, 0.01) for key, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    plan = make_plan(folder, deployment)
    assert plan.refused is None, plan.refused
    assert plan.is_full
    return plan


def base(name, tmp_path):
    return published(name, tmp_path / "base", cut, random_weights=True)


@pytest.mark.parametrize("case", BY_PEFT)
def test_settings_of_a_public_adapter(tmp_path, case):
    name, settings, sites = BY_PEFT[case]
    deployment = base(name, tmp_path)
    plan = plan_of(deployment, tmp_path / "own", *by_peft(name, tmp_path / "base", settings))
    assert len(plan.applied) == sites
    assert {warning.code for warning in plan.warnings} <= {"base_model_name"}


@pytest.mark.parametrize("case", BY_NAME)
def test_names_in_a_public_adapter(tmp_path, case):
    name, settings, listing, sites = BY_NAME[case]
    plan = plan_of(base(name, tmp_path), tmp_path / "own", settings, by_name(listing))
    assert len(plan.applied) == sites


def test_gemma4_on_all_it_had_under_earlier_transformers(tmp_path):
    """Its layers then had keys and values that they never computed, and PEFT adapted those too."""
    deployment = base(E2B, tmp_path)
    _, shapes = by_peft(E2B, tmp_path / "base", {"target_modules": "all-linear"})
    dead = "model.language_model.layers.{5,6}.self_attn.{k,v}_proj 1536 256"
    plan = plan_of(
        deployment, tmp_path / "own", {"target_modules": "all-linear"}, shapes | by_name(dead)
    )
    modules = {re.fullmatch(r"base_model\.model\.(.*)\.lora_.\.weight", key)[1] for key in shapes}
    audio = {module for module in modules if "audio" in module}
    assert audio
    assert {module.path for module in plan.applied} == modules - audio
    assert plan.idle == dict.fromkeys(audio, "audio_tower") | dict.fromkeys(
        expand(dead), "shared_kv"
    )
