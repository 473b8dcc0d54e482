"""The later families in brief: one batch with the base and with adapters on all sites at once."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import oracle, vision
from support.models import EXPERT_MODELS, MORE_MODELS, deploy, prompt
from support.pipeline import SHARDED, Pipeline
from support.site_kinds import peft_sites
from support.vision import IMAGE, MORE_VISION_MODELS, VISION_MODELS

MORE = [*MORE_MODELS, *MORE_VISION_MODELS, *vision.GEMMA_VISION_MODELS]
QUICK = [("gemma4-text", 2), ("gpt-oss", 1), ("nemotron-h-moe", 2)]


def forms_on_every_site(deployment):
    """PEFT's options for three adapters, which between them have every part that a site takes."""
    sites = peft_sites(deployment)
    parameters = [s for s in sites if s.experts or s.name in ("gate", "router")]
    modules = [s.path for s in sites if s.kind == "linear" and s not in parameters]
    norms = [s.path for s in sites if s.kind == "norm"]
    ends = [s.path for s in sites if s.kind in ("embedding", "head")]
    return [
        {
            "target_modules": modules + ends,
            "target_parameters": [s.weight_name for s in parameters],
        },
        {"target_modules": modules, "use_dora": True, "modules_to_save": norms},
        {"target_modules": modules, "lora_bias": True, "trainable_token_indices": prompt(9)},
    ]


def assert_serves_every_form(base, folder, stages, length=40, **options):
    deployment = deploy(base, stages=stages)
    trained = [oracle.train(base, **form) for form in forms_on_every_site(deployment)]
    folders = [None, *(folder / str(i) for i in range(len(trained)))]
    for peft, own in zip(trained, folders[1:], strict=True):
        peft.save_pretrained(own, save_embedding_layers=False)
    tokens, shown, inputs = prompt(length), None, {}
    if deployment.spec.vision:
        shown = vision.place(deployment, [7, IMAGE, *tokens], [vision.picture()])
        tokens, inputs = shown.tokens, vision.picture_inputs(base, [vision.picture()])
    step = vision.small_step(deployment, 29)
    with Pipeline(deployment, **{"max_num_batched_tokens": step} | options) as pipeline:
        refs = [own and pipeline.add(own) for own in folders]
        asked = [pipeline.submit(tokens, ref, shown=shown, max_tokens=3) for ref in refs]
        answers = [pipeline.answer(request) for request in asked]
    for peft, answer in zip([oracle.load_oracle(base), *trained], answers, strict=True):
        oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs, **inputs)
    plain, *adapted = (torch.tensor(answer.logprobs[: len(tokens) - 1]) for answer in answers)
    assert all((own - plain).abs().max() > 20 * oracle.TOLERANCE for own in adapted)


@pytest.mark.parametrize("name", MORE)
def test_every_form_on_every_site_equals_peft(model, tmp_path, name):
    assert_serves_every_form(model(name), tmp_path, stages=2)


QUICK_IN_FOUR = (
    "olmo2",
    "gpt-oss",
    "gemma4-moe-text",
    "qwen3_5-moe-text",
    "nemotron-h",
    "qwen3_vl",
)


@pytest.mark.parametrize(
    ("name", "shards", "stages"),
    [
        pytest.param(
            name, n, stages, marks=[pytest.mark.long] * (n < 4 or name not in QUICK_IN_FOUR)
        )
        for name in (*EXPERT_MODELS, *VISION_MODELS, *MORE)
        for n, stages in SHARDED
    ],
)
def test_every_form_on_every_site_equals_peft_in_shards(model, tmp_path, name, shards, stages):
    assert_serves_every_form(model(name), tmp_path, stages, tensor_parallel_size=shards)


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        pytest.param(name, stages, marks=() if (name, stages) in QUICK else pytest.mark.long)
        for name in MORE
        for stages in (1, 2)
    ],
)
def test_steps_cut_anywhere_with_a_reused_prefix_and_preemption(model, tmp_path, name, stages):
    deployment, start = deploy(model(name), stages=stages), prompt(37)
    peft = oracle.train(model(name), **forms_on_every_site(deployment)[0])
    peft.save_pretrained(tmp_path, save_embedding_layers=False)
    prompts = [start, start + prompt(4, 1), prompt(35, 2)]
    with Pipeline(deployment, max_num_batched_tokens=7, kv_cache_tokens=112) as pipeline:
        ref = pipeline.add(tmp_path)
        answers = [pipeline.ask(start, ref, max_tokens=1)]
        asked = [pipeline.submit(p, ref, max_tokens=32, prompt_logprobs=None) for p in prompts[1:]]
        answers += map(pipeline.answer, asked)
        assert answers[1].cached >= 32 and pipeline.engine.scheduler.preemptions
    for tokens, answer in zip(prompts, answers, strict=True):
        expected = oracle.scores(peft, tokens + answer.tokens)[-len(answer.logprobs) :]
        assert answer.logprobs == pytest.approx(expected.tolist(), abs=oracle.TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MORE)
def test_every_form_on_every_site_equals_peft_in_cuda_graphs(model, tmp_path, name, monkeypatch):
    """The steps are long enough for the kernels that take many tokens."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    options = {"device": "cuda", "max_num_batched_tokens": 448, "max_num_seqs": 4}
    assert_serves_every_form(model(name), tmp_path, 1, 230, **options)


def test_an_image_becomes_the_tokens_that_pixtrals_own_processor_gives_it(model):
    pytest.importorskip("torchvision", reason="Pixtral's processor needs torchvision")
    base, pictures = model("mistral3"), [vision.picture(1, 50, 21), vision.picture(2, 70, 130)]
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessorPil.from_pretrained(base),
        transformers.AutoTokenizer.from_pretrained(base),
        patch_size=4,
        spatial_merge_size=2,
        image_token="<image>",
    )
    expected = processor(text="<image>" * 2, images=pictures)["input_ids"][0].tolist()
    assert vision.place(deploy(base), [IMAGE] * 2, pictures).tokens == expected


def test_experts_are_read_the_same_whichever_way_round_they_were_saved(tmp_path):
    base = vision.save_vision_model("qwen3_vl_moe", tmp_path)
    identity, file = deploy(base).base_identity, base / "model.safetensors"
    tensors = {k: t.mT.contiguous() if ".experts." in k else t for k, t in load_file(file).items()}
    save_file(tensors, base / "turned")
    (base / "turned").replace(file)
    assert deploy(base).base_identity == identity
