"""Every served form equals PEFT, alone and in one batch with all the others."""

import pytest

from support import oracle
from support.forms import FORMS
from support.models import MODELS, MORE_MODELS, VOCAB, deploy, prompt
from support.pipeline import SHARDED, Pipeline


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    made = {}

    def get(base, form):
        if (base, form) not in made:
            options = FORMS[base][form]
            folder = oracle.save_adapter(model(base), tmp_path_factory.mktemp(form), **options)
            peft = oracle.load_oracle(model(base), folder, vocab=options.get("vocab"))
            tokens = prompt(37, len(made), VOCAB - 8)
            oracle.assert_has_effect(peft, oracle.load_oracle(model(base)), tokens)
            tokens[5] = options.get("vocab", VOCAB) - 1  # an added token, if it has any
            made[base, form] = folder, peft, tokens
        return made[base, form]

    return get


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(("base", "form"), [(base, form) for base in FORMS for form in FORMS[base]])
def test_form_alone_equals_peft(model, saved, base, form, stages):
    folder, peft, tokens = saved(base, form)
    with Pipeline(deploy(model(base), stages=stages)) as pipeline:
        answer = pipeline.ask(tokens, pipeline.add(folder))
    oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)


@pytest.mark.parametrize(
    ("base", "shards", "stages"),
    [
        pytest.param(*case, marks=[pytest.mark.long] * (case[1] > 1 and case != ("qwen2", 2, 2)))
        for case in [(base, *layout) for base in FORMS for layout in [(1, 1), (1, 2), *SHARDED]]
    ],
)
def test_all_forms_and_the_base_in_one_batch_equal_peft(model, saved, base, shards, stages):
    cases = [saved(base, form) for form in FORMS[base]]
    cases.append((None, oracle.load_oracle(model(base)), prompt(30)))
    deployment = deploy(model(base), stages=stages, saved_module_slots=6)
    options = {"max_loras": 24, "max_num_batched_tokens": 200, "tensor_parallel_size": shards}
    with Pipeline(deployment, **options) as pipeline:
        refs = [folder and pipeline.add(folder) for folder, _, _ in cases]
        asked = [
            pipeline.submit(case[2], ref, max_tokens=12)
            for case, ref in zip(cases, refs, strict=True)
        ]
        for (_, peft, tokens), answer in zip(cases, map(pipeline.answer, asked), strict=True):
            oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n in MORE_MODELS)) for n in MODELS]
)
def test_family_equals_transformers_over_three_stages(model, adapter, name):
    folder, tokens = adapter(model(name), target_modules="all-linear"), prompt(150)
    stages = 2 if name == "gemma4-text" else 3  # half of its layers share a cache, and so a stage
    with Pipeline(deploy(model(name), stages=stages)) as pipeline:
        for source in (None, folder):
            answer = pipeline.ask(tokens, source and pipeline.add(source), max_tokens=20)
            peft = oracle.load_oracle(model(name), source)
            oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("base", ["llama", "llama-tied"])
def test_keys_of_tinker_and_of_wrapped_models_equal_peft(model, adapter, base):
    options = {"target_modules": ["q_proj", "lm_head"], "save_embedding_layers": False}
    folder, tokens = adapter(model(base), **options), prompt(20)
    peft = oracle.train(model(base), target_modules=options["target_modules"])
    oracle.assert_has_effect(peft, oracle.load_oracle(model(base)), tokens)

    def respell(key):
        return "module.base_model.model." + key.replace("lm_head", "model.unembed_tokens")

    oracle.edit_tensors(folder, lambda tensors: {respell(k): t for k, t in tensors.items()})
    oracle.edit_config(folder, target_modules="all-linear", peft_type="lora")
    with Pipeline(deploy(model(base))) as pipeline:
        answer = pipeline.ask(tokens, pipeline.add(folder))
    oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)
