"""Other values of a family's options than its tiny model has: equal to transformers, or refused."""

import json

import pytest
import transformers

from lorafleet.registry.errors import SetupError
from support import oracle, vision
from support.models import MODELS, deploy, prompt, randomise, save_model
from support.pipeline import Pipeline

LONG = pytest.mark.long
SLIDING, FULL = "sliding_attention", "full_attention"
PLAIN = {"rope_type": "default", "rope_theta": 1000.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
BIASED = {"attention_bias": True, "rms_norm_eps": 0.01}


def global_rope(**options):
    return {"rope_parameters": {SLIDING: PLAIN, FULL: PLAIN | options}}


def changed_config(base, folder, changes):
    """A folder with only the config, in which the language model's options are changed."""
    config = json.loads((base / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def build_again(base, change):
    config = transformers.AutoConfig.from_pretrained(base)
    change(config)
    randomise(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(base)
    return base


def assert_equals_transformers(base):
    deployment, tokens, shown, inputs = deploy(base), prompt(30), None, {}
    if deployment.spec.vision:
        shown = vision.place(deployment, [7, vision.IMAGE, *tokens], [vision.picture()])
        tokens, inputs = shown.tokens, vision.picture_inputs(base, [vision.picture()])
    with Pipeline(deployment, max_num_batched_tokens=vision.small_step(deployment, 19)) as pipeline:
        answer = pipeline.ask(tokens, shown=shown, max_tokens=2)
    expected = oracle.load_oracle(base)
    oracle.assert_equals_oracle(expected, tokens, answer.tokens, answer.logprobs, **inputs)


SLOWER = [
    ("qwen3_5-text", BIASED | {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2}),
    ("qwen3_5", {"rope_parameters": YARN | {"mrope_section": [2, 1, 1]}}),
    ("gemma3-text", BIASED | {"rope_scaling": YARN, "tie_word_embeddings": False}),
    ("gemma4-text", BIASED | {"attention_k_eq_v": True, "num_kv_shared_layers": 5}),
    ("gemma4", {"use_bidirectional_attention": "vision"}),
    ("gemma4_unified", {"use_bidirectional_attention": None}),
    ("gpt-oss", {"attention_bias": False, "swiglu_alpha": 1.0, "num_experts_per_tok": 1}),
    ("nemotron-h-moe", {"n_group": 2, "norm_topk_prob": False, "mlp_bias": True, "n_groups": 4}),
    ("smollm3", BIASED | {"no_rope_layers": [0, 1, 0, 0], "rope_parameters": YARN}),
    ("glm4-moe-lite", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
    ("mistral3", {"model_type": "mistral", "sliding_window": 8, "rope_parameters": PLAIN}),
]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_vl_moe", {"sliding_window": 8}),  # which its class does not read
        *(pytest.param(*case, marks=LONG) for case in SLOWER),
    ],
)
def test_other_options_equal_transformers(tmp_path, name, changes):
    save = save_model if name in MODELS else vision.save_vision_model
    assert_equals_transformers(save(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3_5", {"is_causal": False}, "is_causal"),
        ("mistral3", {"is_causal": False}, "is_causal"),
        ("gemma3-text", global_rope(partial_rotary_factor=0.5), "whole heads"),
        ("gemma4-text", global_rope(partial_rotary_factor=0.5), "whole heads"),
        ("olmo3", global_rope(partial_rotary_factor=0.5), "whole heads"),
        ("gemma4", {"pad_token_id": None}, "pad_token_id"),
        ("olmo2", {"per_layer_config": {"1": {"intermediate_size": 40}}}, "intermediate_size"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "cannot be read"),
    ],
)
def test_an_option_that_is_not_computed_is_refused(model, tmp_path, name, changes, words):
    with pytest.raises(SetupError, match=f"This model is .*{words}"):
        deploy(changed_config(model(name), tmp_path, changes))


def test_longrope_in_the_global_layers_alone_still_ends_requests(model, tmp_path):
    factors = {"short_factor": [1.0] * 12, "long_factor": [4.0] * 12}
    changes = global_rope(**YARN | factors | {"rope_type": "longrope"})
    folder = changed_config(model("gemma3-text"), tmp_path, changes)
    assert deploy(folder).spec.rope.max_positions == 128


@pytest.mark.parametrize(
    ("name", "indexes"), [("qwen3_5", [0, 1]), pytest.param("qwen3_vl", [1, 5], marks=LONG)]
)
def test_only_the_deep_features_that_the_tower_gives_are_added(tmp_path, name, indexes):
    """Qwen3.5's tower ignores the key, and Qwen3-VL's a layer that it does not have."""
    base = vision.save_vision_model(name, tmp_path)
    build_again(base, lambda c: c.vision_config.update({"deepstack_visual_indexes": indexes}))
    assert_equals_transformers(base)


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=LONG)])
def test_without_a_tower_the_outer_config_still_decides_tying(tmp_path, tied):
    base = vision.save_vision_model("gemma4-moe", tmp_path, tie_word_embeddings=not tied)
    build_again(base, lambda c: c.update({"vision_config": None, "tie_word_embeddings": tied}))
    assert_equals_transformers(base)
