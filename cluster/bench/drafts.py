"""The level `drafts` times a step that verifies drafts, and what drafts cost where they fail.

Random weights have no habits, so answers are forced: to one token, or to draws from a few dozen.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, driving, store_of
from lorafleet.cluster.bench.reference import Reference, WrongOutput
from lorafleet.cluster.bench.rig import Rig
from lorafleet.kernels.layout import PAGE
from lorafleet.registry.errors import SetupError
from lorafleet.replicas.messages import AdapterRef, Request

_DRAFTS, _CONTENTS = 4, 2
_DRAWN_FROM = tuple(range(10, 74))  # so few that a guess is always found, and seldom right


def measure(rig: Rig) -> None:
    if rig.deployment.spec.recurrent:
        raise SetupError("The level `drafts` needs a model without recurrent layers.")
    deployment, method, add = replace(rig.deployment, max_rank=16), rig.method, rig.figures.add
    count, contents = method.batches[1], [RandomAdapter(seed) for seed in range(_CONTENTS)]
    reference = Reference(rig, contents)
    rig.doing("Storing adapters")
    stored = stock(deployment, store_of(rig), contents, count)
    tokens = (1 + _DRAFTS) * method.long
    longest = max(method.prompt, len(reference.prompt)) + tokens + PAGE
    start = functools.partial(
        driving,
        *(rig, deployment),
        max_loras=count,
        max_model_len=longest,
        kv_cache_tokens=2 * count * longest,
    )
    with start() as plain, start(speculative_tokens=_DRAFTS) as drafting:
        errors = [driver.check(reference, stored) for driver in (plain, drafting)]
        add("drafts, error over an adapter's effect", max(errors))

        def in_turns(time: Callable[..., float], *arguments: object) -> list[float]:
            rounds = [
                [time(driver, [*stored], *arguments) for driver in (plain, drafting)]
                for _ in range(1 + method.repeats)
            ]
            return [statistics.median(own) for own in zip(*rounds[1:], strict=True)]

        rig.doing("Timing drafts that are accepted")
        usual, verifying = in_turns(_step_seconds, reference.token, tokens)
        counters = drafting.engine.scheduler.counters()
        if counters.accepted_drafts < counters.generated_tokens / 2:
            raise WrongOutput("The predictions were right, and their drafts were not accepted.")
        add("drafts, plain, step ms", 1000 * usual)
        add("drafts, verifying, step ms", 1000 * verifying)
        add("drafts, verifying over plain", verifying / usual)
        rig.doing("Timing drafts that fail")
        usual, failing = in_turns(_failing_seconds, tokens)
        add("drafts, failing, % more", 100 * (failing / usual - 1))


def _step_seconds(driver: Driver, refs: Sequence[AdapterRef], token: int, tokens: int) -> float:
    """Returns the median step of requests that repeat one token, as their predictions say."""
    requests = _requests(driver, refs, tokens, logit_bias={token: 100.0})
    run = driver.run(
        [msgspec.structs.replace(own, prediction=[token] * tokens) for own in requests]
    )
    return statistics.median(gap for gap in run.gaps if gap)  # a step's tokens arrive together


def _failing_seconds(driver: Driver, refs: Sequence[AdapterRef], tokens: int) -> float:
    return driver.run(_requests(driver, refs, tokens, allowed=_DRAWN_FROM, temperature=1e3)).seconds


def _requests(
    driver: Driver, refs: Sequence[AdapterRef], tokens: int, **sampling: object
) -> list[Request]:
    """Each request has a seed of its own, so that no answer repeats an earlier one."""
    return [
        driver.request(own.adapter, own.prompt, max_tokens=tokens, seed=int(own.id), **sampling)
        for own in driver.requests(refs, [tokens])
    ]
