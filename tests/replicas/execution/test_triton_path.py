"""The engine on its Triton kernels: on a GPU with CUDA graphs, or else in the interpreter."""

import pytest
import torch

from lorafleet.kernels.ops import Ops
from support import oracle
from support.forms import FORMS
from support.models import MODELS, VOCAB, deploy, prompt, save_model
from support.pipeline import Pipeline


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests below run the compiled kernels")
def test_interpreted_kernels_serve_a_mixed_batch(tmp_path, adapter):
    base = save_model("qwen3", tmp_path, num_hidden_layers=1, attention_bias=True)
    options = {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "r": 18}
    folders = [
        None,
        adapter(base, **options),
        adapter(base, use_dora=True, modules_to_save=["norm"]),
    ]
    with Pipeline(deploy(base), ops=Ops(triton=True)) as pipeline:
        refs = [folder and pipeline.add(folder) for folder in folders]
        asked = [pipeline.submit(prompt(18), ref, max_tokens=2) for ref in refs]
        for folder, answer in zip(folders, map(pipeline.answer, asked), strict=True):
            peft = oracle.load_oracle(base, folder)
            oracle.assert_equals_oracle(peft, prompt(18), answer.tokens, answer.logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("base", FORMS)
def test_all_forms_in_one_batch_equal_peft_in_float32(model, adapter, base, eager):
    folders = {form: adapter(model(base), **options) for form, options in FORMS[base].items()}
    deployment = deploy(model(base), saved_module_slots=8)
    options = {"max_loras": 24, "max_num_batched_tokens": 200, "kv_cache_tokens": 1024}
    with Pipeline(deployment, "cuda", enforce_eager=eager, **options) as pipeline:
        refs = {form: pipeline.add(folder) for form, folder in folders.items()} | {None: None}
        tokens = prompt(37, vocab=VOCAB - 8)
        asked = {form: pipeline.submit(tokens, ref, max_tokens=30) for form, ref in refs.items()}
        for form, request in asked.items():
            answer, vocab = pipeline.answer(request), FORMS[base].get(form, {}).get("vocab")
            peft = oracle.load_oracle(model(base), folders.get(form), vocab=vocab)
            oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)
        assert (pipeline.engine.stage.runner.replays == 0) == eager


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_family_equals_transformers(model, name):
    with Pipeline(deploy(model(name)), "cuda") as pipeline:
        answer = pipeline.ask(prompt(150), max_tokens=20)
    oracle.assert_equals_oracle(
        oracle.load_oracle(model(name)), prompt(150), answer.tokens, answer.logprobs
    )
