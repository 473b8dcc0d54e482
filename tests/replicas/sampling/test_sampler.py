"""Sampling against transformers' own logits processors."""

import pytest
import torch
from transformers.generation import logits_process as reference

from lorafleet.replicas.messages import Sample, Sampling
from lorafleet.replicas.sampling.sampler import Sampler

LOGITS = torch.tensor([2.0, 1.6, 1.0, 0.4, 0.0, -0.5, -1.0, -3.0])
DRAWS = 20_000


def choose(samples, sampler=None):
    sampler = sampler or Sampler(len(samples), len(LOGITS), torch.device("cpu"))
    finite = torch.ones(len(samples), dtype=torch.bool)
    return sampler.choose(LOGITS.repeat(len(samples), 1), finite, samples, range(len(samples)))


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [reference.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [reference.TopKLogitsWarper(3)]),
        ({"top_p": 0.8}, [reference.TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [reference.MinPLogitsWarper(0.1)]),
        (
            {"top_k": 4, "top_p": 0.75},
            [reference.TopKLogitsWarper(4), reference.TopPLogitsWarper(0.75)],
        ),
        ({"repetition_penalty": 2.0}, [reference.RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_draws_follow_the_distribution(options, processors):
    scores = reference.LogitsProcessorList(processors)(torch.tensor([[0, 5]]), LOGITS[None].clone())
    expected, sampling = scores.softmax(1)[0], Sampling(**{"temperature": 1.0} | options)
    tokens = choose([Sample(sampling, i, ([0], [5])) for i in range(DRAWS)])
    found = tokens.bincount(minlength=len(LOGITS)) / DRAWS
    assert not found[expected == 0].any()
    torch.testing.assert_close(found, expected, atol=0.015, rtol=0)


def test_seed_gives_the_same_draws_in_any_batch():
    own = [Sample(Sampling(temperature=1.0, seed=3), i, None) for i in range(50)]
    others = [Sample(Sampling(temperature=t, top_k=2), 0, None) for t in (0.0, 2.0)]
    assert choose(others + own)[2:].tolist() == choose(own).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 2, 0, 0]),
        ({"frequency_penalty": 1.5}, [0, 1, 2, 0, 3]),
        ({"logit_bias": {7: 10.0}}, [7] * 5),
        ({"min_tokens": 2, "stop_ids": (0, 1)}, [2, 2, 0, 0, 0]),
    ],
)
def test_penalties_count_generated_tokens_and_not_the_prompt(options, expected):
    sampler, sampling = Sampler(1, len(LOGITS), torch.device("cpu")), Sampling(**options)
    samples = [Sample(sampling, i, None if i else ([0, 0, 1], [])) for i in range(5)]
    assert [choose([sample], sampler).item() for sample in samples] == expected
