"""Gemma's image sides compute what transformers and PEFT do, however a trainer named them."""

import shutil

import pytest
import torch
from peft.tuners.lora import LoraModel
from safetensors.torch import load_file, save_file

from lorafleet.registry.errors import SetupError
from lorafleet.registry.planning.plan import kinds
from support import oracle, vision
from support.models import deploy, prompt
from support.pipeline import Pipeline
from support.plans import assert_refused, packed, plan_of
from support.vision import GEMMA_VISION_MODELS, IMAGE

PICTURES = [vision.picture(1), vision.picture(2, 24, 40)]
TOWER_QV = r".*vision_tower.*\.(q|v)_proj"


def on_the_whole_tower(deployment):
    """PEFT's options for adapters that between them have every form, on the image side alone."""
    sites = [site for site in deployment.sites.values() if site.tower]
    modules, norms = ([s.path for s in sites if s.kind == kind] for kind in ("linear", "norm"))
    return [
        {"target_modules": modules, "use_dora": True, "modules_to_save": norms},
        {"target_modules": modules, "lora_bias": True, "bias": "lora_only", "use_rslora": True},
    ]


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", GEMMA_VISION_MODELS)
def test_two_images_in_small_steps_and_from_the_prefix_cache(model, tmp_path, name, stages):
    base = model(name)
    deployment = deploy(base, stages=stages)
    trained = [oracle.train(base, **form) for form in on_the_whole_tower(deployment)]
    tokens = [*prompt(9), IMAGE, 9, IMAGE, *prompt(4, 1)]
    # The second differs in its last image alone, and the third is the first again.
    albums = [PICTURES, [PICTURES[0], vision.picture(3, 24, 40)], PICTURES]
    step = vision.small_step(deployment, 19)
    with Pipeline(deployment, max_num_batched_tokens=step, max_num_seqs=4) as pipeline:
        for i, peft in enumerate(trained):
            peft.save_pretrained(tmp_path / str(i))
            ref, answers = pipeline.add(tmp_path / str(i)), []
            for pictures in albums[: 1 if i else 3]:
                shown = vision.place(deployment, tokens, pictures)
                scored = {"prompt_logprobs": None} if answers else {}
                answer = pipeline.ask(shown.tokens, ref, shown=shown, max_tokens=3, **scored)
                inputs = vision.picture_inputs(base, pictures)
                expected = oracle.scores(peft, shown.tokens + answer.tokens, **inputs)
                assert (answer.failure, len(answer.tokens)) == (None, 3)
                assert answer.logprobs == pytest.approx(
                    expected[-len(answer.logprobs) :].tolist(), abs=oracle.TOLERANCE
                )
                answers.append(answer)
            oracle.assert_has_effect(peft, oracle.load_oracle(base), shown.tokens, **inputs)
            if not i:
                assert (
                    0 < answers[1].cached <= shown.images[1].positions[0] < answers[2].cached + 16
                )


def test_the_tiny_towers_reach_their_clamps(model):
    """Otherwise a LoRA outside the clamp, or bounds that were never read, would pass too."""
    base, loose = model("gemma4"), oracle.load_oracle(model("gemma4"))
    for module in loose.modules():
        module.use_clipped_linears = False
    tokens = vision.place(deploy(base), [IMAGE, 9], PICTURES[:1]).tokens
    inputs = vision.picture_inputs(base, PICTURES[:1])
    oracle.assert_has_effect(loose, oracle.load_oracle(base), tokens, **inputs)


def with_names(base, folder, rename):
    shutil.copytree(base, folder)
    tensors = load_file(base / "model.safetensors")
    renamed = {rename(key): tensor for key, tensor in tensors.items()}
    save_file({k: t for k, t in renamed.items() if k}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gemma3", "vision_tower.vision_model.encoder.layers.0.mlp.fc1.bias"),
        ("gemma3", "multi_modal_projector.mm_input_projection_weight"),
        ("gemma4_unified", "model.vision_embedder.pos_embedding"),
        ("gemma4_unified", "model.embed_vision.embedding_projection.weight"),
    ],
)
def test_a_checkpoint_is_the_same_under_its_published_names_and_todays(
    model, tmp_path, name, published
):
    todays = {k: t.clone() for k, t in oracle.load_base(model(name)).state_dict().items()}
    if deploy(model(name)).spec.tied:
        del todays["lm_head.weight"]
    shutil.copytree(model(name), tmp_path / "today")
    save_file(todays, tmp_path / "today" / "model.safetensors")

    def as_published(key):
        if key.startswith("vision_tower.") and ".vision_model." not in key:
            return key.replace("vision_tower.", "vision_tower.vision_model.")
        return key

    older = with_names(model(name), tmp_path / "older", as_published)
    assert published in load_file(older / "model.safetensors").keys() - todays.keys()
    assert deploy(older).base_identity == deploy(tmp_path / "today").base_identity


@pytest.mark.parametrize(("name", "buffer"), [("gemma4", "input_max"), ("gemma4-moe", "std_bias")])
def test_a_checkpoint_without_a_stored_buffer_stops_the_start(model, tmp_path, name, buffer):
    cut = with_names(model(name), tmp_path / "cut", lambda key: "" if buffer in key else key)
    with pytest.raises(SetupError, match=buffer):
        _ = deploy(cut).base_identity


def rekeyed(folder, copy, old, new):
    shutil.copytree(folder, copy)
    return oracle.edit_tensors(copy, lambda ts: {k.replace(old, new): t for k, t in ts.items()})


@pytest.mark.parametrize("older", ["model.vision_tower.vision_model", "vision_tower.vision_model"])
def test_an_adapter_from_before_siglip_lost_a_level_is_renamed(model, adapter, tmp_path, older):
    deployment, today = deploy(model("gemma3")), adapter(model("gemma3"))
    old = rekeyed(today, tmp_path / "old", "model.model.vision_tower", f"model.{older}")
    assert len(plan_of(old, deployment).renamed) == 8
    assert packed(old, deployment) == packed(today, deployment)


def test_unsloths_config_names_the_wrapper_and_its_factors_lie_inside(model, adapter, monkeypatch):
    base, create = model("gemma4"), LoraModel._create_and_replace
    inside = {"target_modules": rf"{TOWER_QV}\.linear", "alpha_pattern": {"q_proj.linear": 20}}
    by_peft = adapter(base, **inside)
    # In PEFT a pattern for the wrapper does not reach the module inside it.
    ignored = adapter(base, **inside | {"alpha_pattern": {"v_proj": 3, "q_proj.linear": 20}})

    def on_the_inner_module(self, config, name, target, target_name, parent, **options):
        create(self, config, name, target.linear, "linear", target, **options)

    monkeypatch.setattr(LoraModel, "_create_and_replace", on_the_inner_module)
    by_unsloth = adapter(base, target_modules=TOWER_QV, alpha_pattern={"q_proj": 20})
    found = [packed(each, deploy(base)) for each in (by_peft, ignored, by_unsloth)]
    assert found[0] == found[1] == found[2]


def test_a_lora_on_the_wrapper_is_served_only_where_that_clamps_nothing(model, adapter, tmp_path):
    inside, unwrapped = {}, {}
    for name in ("gemma4", "gemma4-moe"):
        inside[name] = adapter(model(name), target_modules=rf"{TOWER_QV}\.linear")
        own = rekeyed(inside[name], tmp_path / name, ".linear.", ".")
        unwrapped[name] = oracle.edit_config(own, target_modules=TOWER_QV)
    free = deploy(model("gemma4-moe"))
    assert packed(unwrapped["gemma4-moe"], free) == packed(inside["gemma4-moe"], free)
    plan = plan_of(unwrapped["gemma4"], deploy(model("gemma4")))
    assert_refused(plan, "unknown_module", "wrapper that clamps", "_proj.linear")


def test_a_projections_usual_name_selects_it_inside_its_wrapper(model):
    served = deploy(model("gemma4"), targets=("o_proj",)).served
    assert kinds([*served]) == "vision o_proj (layers 0-1), o_proj (layers 0-7)"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"modules_to_save": ["multi_modal_projector"]}, "Train with it frozen"),
        ({"target_parameters": ["mm_input_projection_weight"]}, "bare parameter"),
        ({"target_modules": ["position_embedding"]}, "adapts a table"),
    ],
)
def test_what_no_site_holds_is_refused_for_that_reason(model, adapter, options, words):
    plan = plan_of(adapter(model("gemma3"), **options), deploy(model("gemma3")))
    assert_refused(plan, "unknown_module", words)


@pytest.mark.parametrize("name", GEMMA_VISION_MODELS)
def test_in_bfloat16_a_tower_errs_no_more_than_twice_as_much_as_transformers(model, name):
    base, deployment = model(name), deploy(model(name), "bfloat16")
    (image,) = vision.place(deployment, [IMAGE], PICTURES[:1]).images
    inputs = vision.picture_inputs(base, PICTURES[:1])
    with Pipeline(deployment) as pipeline, torch.no_grad():
        ours = pipeline.engine.stage.tower.encode(image, 0)[:, 0]
        exact, theirs = (
            oracle.load_base(base, dtype)
            .model.get_image_features(**inputs, return_dict=True)
            .pooler_output[0]
            for dtype in (torch.float32, torch.bfloat16)
        )
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()
