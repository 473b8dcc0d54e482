"""Sliding layers in the engine, where a window page turns to NaN as soon as it is given back."""

import pytest
import torch

from lorafleet.kernels.layout import PAGE
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline

UNSCORED = {"prompt_logprobs": None}  # a prompt that is scored is never taken from the cache
LONG = pytest.mark.long


def poison(pipeline):
    """Spoils a window page on every stage once it is neither held nor cached."""
    pool = pipeline.engine.scheduler._cache._windows
    decoders = [worker.stage.decoder for worker in pipeline.workers]
    caches = [c for d in decoders for i, c in d.caches.items() if d.spec.stack[i].mixer.window]
    assert caches and all(cache.shape[1] == (pool.capacity + 1) * PAGE for cache in caches)
    release, take = pool.release, pool.take

    def spoil(pages):
        for page in pages:
            for cache in caches:
                cache[:, page * PAGE : (page + 1) * PAGE] = torch.nan
        return pages

    pool.take = lambda count: spoil(take(count))
    pool.release = lambda pages: release(pages) or spoil(set(pages) & set(pool._blank))
    return pool


@pytest.fixture(
    params=[
        ("gemma3-text", "cpu", 1),
        ("mistral", "cpu", 2),
        pytest.param(("gemma4-text", "cpu", 2), marks=LONG),
        pytest.param(("gpt-oss", "cpu", 1), marks=LONG),
        pytest.param(("gemma4-text", "cuda", 1), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def serve(request, model, adapter):
    """Returns a pipeline with the least window pool, an adapter on it, and a check against PEFT."""
    name, device, stages = request.param
    base = model(name)
    folder = adapter(base, target_modules=["q_proj", "k_proj", "o_proj"])
    peft = oracle.load_oracle(base, folder)

    def check(tokens, answer):
        expected = oracle.scores(peft, tokens + answer.tokens)[-len(answer.logprobs) :].tolist()
        assert answer.tokens and answer.logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)

    def start(**options):
        with pytest.MonkeyPatch.context() as patch:
            least = "lorafleet.replicas.execution.kv_split.KvSplit.window_pages"
            patch.setattr(least, lambda split, pages: split.window.least)
            pipeline = Pipeline(deploy(base, stages=stages), device, max_num_seqs=4, **options)
        return pipeline, pipeline.add(folder), poison(pipeline), check

    return start


def test_prompts_far_longer_than_the_pool_are_cut_anywhere_and_preempted(serve):
    pipeline, ref, pool, check = serve(max_num_batched_tokens=13, enable_prefix_caching=False)
    prompts = [prompt(length, length) for length in (14, 15, 16, 13, 230)]
    with pipeline:
        asked = [pipeline.submit(tokens, ref, max_tokens=24) for tokens in prompts]
        for tokens, request in zip(prompts, asked, strict=True):
            check(tokens, pipeline.answer(request))
    assert pool.capacity * PAGE < 200 and pipeline.engine.scheduler.preemptions


def test_prefix_is_reused_only_where_its_window_is_cached(serve):
    pipeline, ref, _, check = serve(max_num_batched_tokens=23)
    system, first = prompt(70), prompt(70) + prompt(200, 1)
    turns = [
        (first, [0]),
        (first + prompt(20, 2), [256]),
        (first[:130] + prompt(5, 3), range(128)),  # its full pages are cached, but not that window
        (first[:130] + prompt(9, 4), [128]),
    ]
    with pipeline:
        for tokens, cached in turns:
            answer = pipeline.ask(tokens, ref, max_tokens=2, **UNSCORED)
            assert answer.cached in cached
            check(tokens, answer)
        assert pipeline.ask(system, ref, tenant="other", max_tokens=1, **UNSCORED).cached == 0
