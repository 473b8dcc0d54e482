"""A quantised base serves adapters as PEFT does on the weights that its own library gives."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorafleet.kernels import twins
from lorafleet.kernels.layout import Rounded
from lorafleet.kernels.ops import Ops
from lorafleet.registry.models.quantization.quantized import Quantized
from lorafleet.replicas.model import projections
from support import oracle
from support.models import deploy, prompt, save_model
from support.pipeline import SHARDED, Pipeline
from support.quantized import FORMATS, SIZES, save_mxfp4, save_quantized, save_unsloth_gpt_oss
from support.site_kinds import peft_sites

LONG = pytest.mark.long
EXPERTS = {"moe_intermediate_size": 64, "mlp_only_layers": [], "num_experts": 4}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
LATENT = {
    "q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "v_head_dim": 32,
    "moe_intermediate_size": 32,
}  # fmt: skip
CHANGES = {
    "llama": {},
    "qwen3-moe": EXPERTS | {"head_dim": 32},
    "qwen3_5-text": HYBRID,
    "deepseek-v3": LATENT,
}
CASES = [
    *(("llama", form) for form in FORMATS),
    *(pytest.param("qwen3-moe", form, marks=() if form == "gptq" else LONG) for form in FORMATS),
    ("qwen3_5-text", "awq"),
    ("deepseek-v3", "fp8-block"),
    ("gpt-oss", "mxfp4"),
]


def pair_of(name, form, folder):
    return (
        save_mxfp4(folder)
        if form == "mxfp4"
        else save_quantized(name, form, folder, **CHANGES[name])
    )


def adapters(base, folder):
    """A LoRA on every site, and a DoRA with saved norms."""
    sites = peft_sites(deploy(base))
    parameters = [s for s in sites if s.experts or s.name in ("gate", "router")]
    modules = [s.path for s in sites if s.kind == "linear" and s not in parameters]
    forms = [
        {"target_parameters": [s.weight_name for s in parameters]},
        {"use_dora": True, "modules_to_save": [s.path for s in sites if s.kind == "norm"]},
    ]
    return [
        oracle.save_adapter(base, folder / str(i), False, target_modules=modules, **form)
        for i, form in enumerate(forms)
    ]


def answers(deployment, folders, tokens, max_tokens=3, **options):
    with Pipeline(deployment, **options) as pipeline:
        refs = [folder and pipeline.add(folder) for folder in folders]
        asked = [pipeline.submit(tokens, ref, max_tokens=max_tokens) for ref in refs]
        return [pipeline.answer(request) for request in asked]


def assert_equals_peft(deployment, plain, folder, length=20, **options):
    folders, tokens = [None, *adapters(plain, folder)], prompt(length)
    found = answers(deployment, folders, tokens, **options)
    for own, answer in zip(folders, found, strict=True):
        peft = oracle.load_oracle(plain, own)
        oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)
        assert own is None or answer.logprobs != pytest.approx(found[0].logprobs, abs=0.02)


@pytest.mark.parametrize(("name", "form"), CASES)
def test_each_format_in_two_stages(tmp_path, name, form):
    quantized, plain = pair_of(name, form, tmp_path)
    assert_equals_peft(deploy(quantized, stages=2), plain, tmp_path)


@pytest.mark.parametrize("kept", [True, pytest.param(False, marks=LONG)])
def test_unsloths_gpt_oss_in_nf4_with_a_module_for_each_expert(tmp_path, kept):
    (quantized, plain), ops = save_unsloth_gpt_oss(tmp_path), Ops(triton=False)
    ops.keeps_codes = lambda: kept
    assert_equals_peft(deploy(quantized), plain, tmp_path, ops=ops)


@pytest.mark.parametrize(
    ("name", "form", "dense"), [("llama", "gptq", True), ("gpt-oss", "mxfp4", False)]
)
def test_only_dense_products_decide_loras_launch(tmp_path, name, form, dense):
    deployment, ops = deploy(pair_of(name, form, tmp_path)[0]), Ops(triton=False)
    ops.keeps_codes = lambda: True
    with Pipeline(deployment, ops=ops) as pipeline:
        assert pipeline.engine.stage.decoder.weights.dequantizing is dense


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tests cover it")
@pytest.mark.parametrize(
    ("name", "form"),
    [("llama", "gptq"), *(pytest.param(*case, marks=LONG) for case in CASES[-3:])],
)
def test_interpreted_kernels_keep_the_weights_quantised(tmp_path, name, form):
    quantized, plain = pair_of(name, form, tmp_path)
    assert_equals_peft(deploy(quantized), plain, tmp_path, 3, max_tokens=1, ops=Ops(triton=True))


def assert_as_without_shards(deployment, folders, shards, ops, alone_ops=None):
    asked = deployment, [None, *folders], prompt(20)
    alone = answers(*asked, ops=alone_ops)
    divided = answers(*asked, ops=ops, tensor_parallel_size=shards)
    for one, other in zip(alone, divided, strict=True):
        assert other.logprobs == pytest.approx(one.logprobs, abs=1e-4)


# Their libraries round each weight to bfloat16, which kept codes in float32 do not, with shards or
# without. So those are compared with each other.
ROUNDED_BY_LIBRARY = ("w4a16-bfloat16", "nvfp4", "nvfp4-modelopt")
EVERY_FORMAT = [
    *((name, form) for name in ("llama", "qwen3-moe") for form in FORMATS),
    *CASES[-3:],
]


@pytest.mark.parametrize(
    ("name", "form", "kept"),
    [
        pytest.param(*case, kept, marks=() if (*case, kept) == ("llama", "gptq", True) else LONG)
        for case in EVERY_FORMAT
        for kept in (False, True)
    ],
)
def test_each_format_in_shards(tmp_path, name, form, kept):
    """With `kept`, the codes are cut and laid out as on a GPU, and the twins multiply them."""
    (quantized, plain), ops = pair_of(name, form, tmp_path), Ops(triton=False)
    ops.keeps_codes = lambda: kept
    for shards, stages in SHARDED:
        deployment = deploy(quantized, stages=stages)
        if kept and form in ROUNDED_BY_LIBRARY:
            assert_as_without_shards(deployment, adapters(plain, tmp_path), shards, ops, ops)
        else:
            assert_equals_peft(deployment, plain, tmp_path, ops=ops, tensor_parallel_size=shards)


@pytest.mark.parametrize("flag", [pytest.param("fp8", marks=LONG), "nf4"])
def test_shards_quantise_at_load_as_one_process_does(tmp_path, flag):
    base, ops = save_model("qwen3-moe", tmp_path / "base", **SIZES | EXPERTS), Ops(triton=False)
    ops.keeps_codes = lambda: True
    assert_as_without_shards(deploy(base, quantize=flag), adapters(base, tmp_path), 4, ops)


def rounded_like(model, deployment):
    """Has torch round the input of each of the model's FP8 weights, a row at a time."""

    def round_input(module, inputs):
        x = inputs[0].flatten(0, -2)
        rounded = Rounded(
            x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x)).float()
        )
        twins.round_rows(x, rounded)
        return (rounded.codes.float() * rounded.scales[:, None]).to(x.dtype).view_as(inputs[0])

    for path, module in model.named_modules():
        name = path.removeprefix("base_model.model.").removesuffix(".base_layer") + ".weight"
        own = type(module) is torch.nn.Linear and name in deployment.base.shapes
        if own and isinstance(deployment.base.read_held(name), Quantized):
            module.register_forward_pre_hook(round_input)
    return model


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "form", "arithmetic", "lanes"),
    [
        *(("llama", f, False, 4) for f in ("w4a16-zeros", "gptq", "nf4", "nvfp4", "fp8-block")),
        *(("llama", form, True, 4) for form in ("fp8-channel", "fp8-block")),
        ("llama", "gptq", False, 1),  # a lone token has its own launch of LoRA
        ("qwen3-moe", "awq", False, 4),
        ("gpt-oss", "mxfp4", False, 4),
    ],
)
def test_in_graphs_in_bfloat16(tmp_path, monkeypatch, name, form, arithmetic, lanes):
    """By medians, since rounding now and then chooses another expert."""
    monkeypatch.setattr(projections, "has_fp8", lambda device: arithmetic)
    quantized, plain = pair_of(name, form, tmp_path)
    deployment, folders = (
        deploy(quantized, "bfloat16", max_rank=16),
        [None, *adapters(plain, tmp_path)],
    )
    options = {"device": "cuda", "max_num_batched_tokens": 256, "max_num_seqs": lanes}
    ratios = []
    for folder, answer in zip(
        folders, answers(deployment, folders, prompt(230), 64, **options), strict=True
    ):
        tokens, peft = (
            prompt(230) + answer.tokens,
            oracle.load_oracle(plain, folder, torch.bfloat16).cuda(),
        )
        exact = oracle.scores(oracle.load_oracle(plain, folder), tokens)
        theirs = oracle.scores(rounded_like(peft, deployment) if arithmetic else peft, tokens)
        ours, theirs = (torch.tensor(answer.logprobs) - exact).abs(), (theirs - exact).abs()
        ratios += [
            (ours[part].median() / theirs[part].median()).item()
            for part in (slice(230), slice(230, None))
        ]
    print(f"{name}, {form}, FP8 arithmetic {arithmetic}: worst ratio {max(ratios):.2f}")
    assert max(ratios) <= 2, ratios


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("llama", "nf4_single"),
        ("qwen3_5-moe-text", "nf4"),
        *(
            pytest.param(name, "nf4", marks=LONG)
            for name in ("gemma4-moe-text", "granite", "gpt-oss")
        ),
        ("qwen3_vl", "nf4"),
    ],
)
def test_nf4_at_load_gives_the_weights_of_load_in_4bit(model, name, flag):
    from bitsandbytes import functional

    deployment = deploy(model(name), quantize=flag)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=flag == "nf4"
    )
    auto = (
        transformers.AutoModelForImageTextToText
        if deployment.spec.vision
        else transformers.AutoModelForCausalLM
    )
    theirs = auto.from_pretrained(model(name), quantization_config=config, dtype=torch.float32)
    expected = {
        key: functional.dequantize_4bit(weight.data, weight.quant_state)
        for key, weight in theirs.named_parameters()
        if hasattr(weight, "quant_state")
    }
    found = {}
    for site in deployment.sites.values():
        if isinstance(held := deployment.base.read_held(site.weight_name), Quantized):
            key = f"{site.group}.weight" if site.sliced else site.weight_name
            found.setdefault(key, []).append(held.dequantize())
    assert found.keys() == expected.keys() and len(found) > 10
    for key, parts in found.items():
        torch.testing.assert_close(torch.cat(parts), expected[key], rtol=1e-5, atol=1e-7)


def test_fp8_at_load_rounds_each_row_but_leaves_routers_and_gates(tmp_path):
    base = save_model("qwen3-moe", tmp_path / "base", **SIZES | EXPERTS)
    deployment, values = deploy(base, quantize="fp8"), load_file(base / "model.safetensors")
    for key in [key for key in values if key.endswith("_proj.weight")]:
        scales = values[key].abs().amax(1, keepdim=True) / 448
        values[key] = (values[key] / scales).to(torch.float8_e4m3fn).float() * scales
    plain = save_model("qwen3-moe", tmp_path / "plain", **SIZES | EXPERTS)
    save_file(values, plain / "model.safetensors")
    assert_equals_peft(deployment, plain, tmp_path)


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_fp8_cache_holds_twice_the_tokens_and_equals_a_model_that_rounds_alike(
    model, name, monkeypatch
):
    monkeypatch.setattr("lorafleet.replicas.execution.memory._CPU_CACHE", 1 << 20)
    tokens, found, pages = prompt(40), {}, {}
    for kind in ("auto", "fp8"):
        options = {"kv_cache_dtype": kind, "kv_cache_tokens": None, "max_num_seqs": 64}
        with Pipeline(deploy(model(name), "bfloat16"), **options) as pipeline:
            pages[kind] = pipeline.engine.stage.most_pages
        with Pipeline(deploy(model(name)), **options) as pipeline:
            found[kind] = pipeline.ask(tokens)
    assert pages["fp8"] >= 2 * pages["auto"]
    assert found["fp8"].logprobs[:39] != pytest.approx(found["auto"].logprobs[:39], abs=1e-2)

    def rounded(self, keys, values, *rest, **more):
        return update(
            self, *(t.to(torch.float8_e4m3fn).float() for t in (keys, values)), *rest, **more
        )

    update = transformers.DynamicCache.update
    monkeypatch.setattr(transformers.DynamicCache, "update", rounded)
    theirs = oracle.scores(oracle.load_oracle(model(name)), tokens)
    errors = {k: (torch.tensor(a.logprobs[:39]) - theirs).abs().median() for k, a in found.items()}
    assert errors["fp8"] < oracle.TOLERANCE < errors["auto"]
