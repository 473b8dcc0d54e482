"""Whatever PEFT saves, under whatever targets: equal to PEFT, partly so as reported, or refused."""

import collections
import random

import pytest
import torch

from lorafleet.replicas.messages import Task
from support import oracle
from support.jobs import CLASSIFIER, EMBEDDER, Job, save_mix
from support.models import LAYERS, VOCAB, deploy, prompt
from support.oracle import PROJECTIONS
from support.pipeline import Pipeline
from support.plans import plan_of

DRAWS = 200
MAX_RANK = 24
ENDS = ["embed_tokens", "lm_head"]
TOKENS = prompt(30)
UNSUPPORTED = [
    {"init_lora_weights": "pissa"},
    {"init_lora_weights": "olora"},
    {"layer_replication": [(0, 3), (2, 4)]},
    {"modules_to_save": ["layers.1.mlp"]},
]


def draw_options(draw):
    def some(names):
        return draw.sample(names, draw.randint(1, min(4, len(names))))

    targets = draw.choice(
        [some(PROJECTIONS), some(PROJECTIONS + ENDS * 2), "all-linear", r".*\.[12]\.(?!mlp).*_proj"]
    )
    options = {
        "target_modules": targets,
        "r": draw.choice([1, 3, 8, 17, 24, 25]),
        "lora_alpha": draw.choice([1, 4, 12.5]),
    }
    maybe = [
        (0.3, {"use_rslora": True}),
        (0.4, draw.choice([{"use_dora": True}, {"lora_bias": True}])),
        (0.25, {"bias": draw.choice(["all", "lora_only"])}),
        (
            0.3,
            {
                "rank_pattern": {
                    name: draw.randint(1, 20) for name in some([*PROJECTIONS, r"1\..*"])
                }
            },
        ),
        (
            0.3,
            {
                "alpha_pattern": {
                    name: draw.randint(1, 20) for name in some([*PROJECTIONS, r"1\..*", *ENDS])
                }
            },
        ),
        (
            0.3 * isinstance(targets, list),
            {"layers_to_transform": draw.choice([0, some(range(LAYERS))])},
        ),
        (0.15, {"exclude_modules": draw.choice([some(PROJECTIONS), r".*\.2\..*"])}),
        (0.3, {"modules_to_save": some([*ENDS, "model.norm", "input_layernorm"])[:2]}),
        (0.2, {"trainable_token_indices": draw.sample(sorted(set(TOKENS)), 5)}),
        (0.25, {"ensure_weight_tying": True}),
        (0.2, {"init_lora_weights": draw.choice([False, "gaussian"])}),
    ]
    for chance, option in maybe:
        options |= option if draw.random() < chance else {}
    unsupported = draw.random() < 0.1
    return options | (draw.choice(UNSUPPORTED) if unsupported else {}), unsupported


def changed_modules(peft, base):
    """The modules whose output PEFT changes, found by running each beside the base's own."""
    changed = set()
    for path, original in base.named_modules():
        if next(original.parameters(recurse=False), None) is not None:
            x = (
                torch.arange(VOCAB)
                if "embed" in path
                else torch.randn(3, original.weight.shape[-1])
            )
            if not torch.allclose(
                peft.base_model.model.get_submodule(path)(x), original(x), atol=1e-5
            ):
                changed.add(path)
    return changed


@pytest.mark.parametrize("draws", [60, pytest.param(DRAWS, marks=pytest.mark.long)])
def test_only_three_outcomes(model, tmp_path, draws):
    outcomes = collections.Counter()
    for seed in range(draws):
        draw = random.Random(seed)
        base, (options, unsupported) = (
            model(draw.choice(["llama", "qwen2", "qwen3"])),
            draw_options(draw),
        )
        names = [*PROJECTIONS, *ENDS, "qkv_proj", "gate_up_proj", "norm", r"re:.*\.[01]\..*"]
        targets = ("all",) if draw.random() < 0.4 else tuple(draw.sample(names, draw.randint(1, 4)))
        deployment = deploy(base, targets=targets, max_rank=MAX_RANK, stages=draw.choice([1, 2]))
        try:
            folder = oracle.save_adapter(base, tmp_path / str(seed), seed=seed, **options)
            peft = oracle.load_oracle(base, folder)
            oracle.logprobs(peft, TOKENS)
        except (ValueError, TypeError, AttributeError, IndexError):
            outcomes["PEFT cannot run it"] += 1
            continue
        try:
            outcomes[judge(plan_of(folder, deployment), folder, peft, deployment, unsupported)] += 1
        except AssertionError as error:
            error.add_note(f"seed {seed}: {base.name}, {options}, targets {targets}")
            raise
    print(dict(outcomes))
    assert min(outcomes[kind] for kind in ("full", "partial")) >= draws // 6
    assert min(outcomes[code] for code in ("unsupported", "rank_too_high", "applies_nowhere")) > 0


def judge(plan, folder, peft, deployment, unsupported):
    code = plan.refused and plan.refused.code
    if unsupported:
        assert code == "unsupported"
        return code
    plain = oracle.load_oracle(deployment.files.name)
    changed = changed_modules(peft, plain)
    ranks = [module.r["default"] for module in peft.modules() if hasattr(module, "lora_A")]
    too_high, nowhere = max(ranks, default=0) > MAX_RANK, not changed & deployment.served.keys()
    assert code == ("rank_too_high" if too_high else "applies_nowhere" if nowhere else None), (
        plan.refused
    )
    if code:
        return code
    assert set(plan.lost) == changed - deployment.served.keys()
    for path in plan.lost:
        peft.base_model.model.set_submodule(path, plain.get_submodule(path))
    with Pipeline(deployment, max_loras=1) as pipeline:
        answer = pipeline.ask(TOKENS, pipeline.add(folder), max_tokens=3)
    oracle.assert_equals_oracle(peft, TOKENS, answer.tokens, answer.logprobs)
    return "partial" if plan.lost else "full"


JOBS = {
    "classify": (CLASSIFIER, {"task": Task.CLASSIFY}),
    "embed": (EMBEDDER, {"task": Task.EMBED}),
    "activated": ({}, {"active_from": 17}),
    "mix": ({}, {}),
}
NOT_PLAIN = {"use_dora", "bias", "modules_to_save", "trainable_token_indices"}


@pytest.mark.parametrize("draws", [32, pytest.param(DRAWS, marks=pytest.mark.long)])
def test_any_options_of_the_other_jobs_equal_peft_or_are_unsupported(model, tmp_path, draws):
    outcomes = collections.Counter()
    for seed in range(draws):
        draw, kind = random.Random(seed), [*JOBS][seed % len(JOBS)]
        base, (task, fields) = model(draw.choice(["llama", "qwen2", "qwen3"])), JOBS[kind]
        drawn = [draw_options(draw) for _ in range(1 + (kind == "mix"))]
        for options, _ in drawn:
            if kind == "activated":
                options["alora_invocation_tokens"] = TOKENS[17:20]
            if kind == "mix" or (kind == "activated" and draw.random() < 0.7):
                for name in NOT_PLAIN | {"ensure_weight_tying", "lora_bias" * (kind == "mix")}:
                    options.pop(name, None)
        if kind == "mix":  # PEFT's `cat` would apply the first one's filters to all
            for name in ("exclude_modules", "layers_to_transform"):
                drawn[0][0].pop(name, None)
        unsupported = any(refused for _, refused in drawn)
        try:
            parts = {
                oracle.save_adapter(
                    base, tmp_path / f"{seed}-{i}", seed=seed + i, **task, **options
                ): draw.uniform(-1, 2)
                for i, (options, _) in enumerate(drawn)
            }
            folder = next(iter(parts))
            peft = (
                oracle.mixed(base, parts)
                if kind == "mix"
                else oracle.load_oracle(base, folder, **task)
            )
            (oracle.pooled if task else oracle.logprobs)(peft, TOKENS)
        except (ValueError, TypeError, AttributeError, LookupError, RuntimeError):
            outcomes["PEFT cannot run it"] += 1
            continue
        if kind == "mix" and unsupported:  # such a part is never stored
            continue
        folder = save_mix(base, parts, tmp_path / str(seed)) if kind == "mix" else folder
        deployment = deploy(base, stages=draw.choice([1, 2]))
        try:
            if refused := plan_of(folder, deployment).refused:
                assert refused.code == "unsupported", refused
                assert unsupported or (kind == "activated" and acts_before_trigger(peft)), refused
            else:
                job = Job(folder, peft, fields)
                with Pipeline(deployment, max_loras=1, max_num_batched_tokens=16) as pipeline:
                    job.assert_exact(TOKENS, pipeline.answer(job.submit(pipeline, TOKENS)))
            outcomes["unsupported" if refused else kind] += 1
        except AssertionError as error:
            error.add_note(f"seed {seed}: {kind} on {base.name}, {drawn}")
            raise
    print(dict(outcomes))
    assert min(outcomes[kind] for kind in JOBS) >= draws // 16 and outcomes["unsupported"]


def acts_before_trigger(peft):
    plain = oracle.load_oracle(peft.peft_config["default"].base_model_name_or_path)
    return not torch.allclose(*(oracle.logprobs(m, TOKENS)[:17] for m in (peft, plain)), atol=1e-4)
