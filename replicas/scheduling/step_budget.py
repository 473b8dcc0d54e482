"""Divides one step's tokens among the running requests. These functions change nothing."""

import math
from collections import defaultdict

from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling.fairness import Priority, TenantAccount, priority
from lorafleet.replicas.scheduling.sequence import Sequence

Work = list[tuple[Sequence, int]]  # each with a count of tokens

_IMAGE_TURN = 8  # one in so many steps begins with the oldest request that waits at an image
_HEAVIEST, _LIGHT_CONTEXT = 8, 2048  # see `_weight`
_LEAST_CHARGED = 64  # tokens of a costly chunk, which reads its whole context however short it is


def divide(
    ready: Work, running: int, limits: Limits, level: float, step: int = 0, shared: bool = False
) -> tuple[Work, float]:
    """Returns the work of the next step, and the level at which tenants are now being served.

    Decoding goes before prompts, but leaves up to half the step to tenants who have had less.
    The level is the account of the first tenant left wanting. While none is, it rises from
    `level` to the highest account, so that tokens which nobody else wanted are no debt.

    An image that may not be cut might never fit in what is left. It therefore has turns to go
    first, and a tenant who has had less may take every other step in place of half of each.

    If the pipeline is `shared` by tenants, costly tokens count for more, so that no step is long.
    """
    budget, stages = limits.max_tokens, limits.stages
    prompts = [pair for pair in ready if pair[1] > 1]
    decoding = [pair for pair in ready if pair[1] == 1] if prompts else ready
    wanting: Work = []
    image_turn = step % _IMAGE_TURN == 0
    if prompts:
        prompts.sort(key=_priority)
        if image_turn and (images := [pair for pair in prompts if pair[0].least() > 1]):
            oldest = min(images, key=lambda pair: pair[0].order)
            prompts.sort(key=lambda pair: pair is not oldest)
    if shared and len(decoding) > budget // _HEAVIEST:
        decoding = _with_few_scored(decoding, max(1, budget // _HEAVIEST))
    if stages > 1:  # leave work for the steps that keep the other stages busy
        decoding = _split(decoding, math.ceil((running - len(prompts)) / stages))[0]
        if sum(count for _, count in prompts) < stages * budget:
            prompts, wanting = _split(prompts, math.ceil(running / stages))
    highest = max([sequence.account.served for sequence, _ in decoding]) if decoding else 0.0
    if not prompts and len(decoding) <= budget:
        return decoding, max(level, highest)

    owed = sum(count for sequence, count in prompts if sequence.account.served < highest)
    kept = min(owed, budget // 2)
    if prompts and (image := prompts[0][0].least()) > 1:
        owed_turn = step % 2 == 0 and prompts[0][0].account.served < highest
        kept = max(kept, image) if image_turn or owed_turn else kept
    work, left_out = _split(decoding, budget - kept)
    budget -= len(work)
    for sequence, wanted in prompts:
        highest = max(highest, sequence.account.served)
        weight = _weight(sequence) if shared else 1
        most = max(budget // weight, min(sequence.least(), budget)) if weight > 1 else budget
        if count := sequence.fit(min(wanted, most)):
            work.append((sequence, count))
            charged = max(count, _LEAST_CHARGED) * weight if weight > 1 else count
            budget = max(0, budget - charged)
        if count < wanted:
            wanting.append((sequence, wanted))
            if not budget:
                break
    work += left_out[:budget]  # what an image was too large for
    wanting += left_out[budget : budget + 1]
    return work, min(
        (sequence.account.served for sequence, _ in wanting), default=max(level, highest)
    )


def large_step(ready: Work, limits: Limits) -> Work:
    """Returns a step of `limits.large_step` tokens, if nobody decodes and a prompt can fill it."""
    size = limits.large_step
    if not size or any(count == 1 for _, count in ready):
        return []
    sequence, wanted = min(ready, key=_priority)
    return [(sequence, size)] if wanted >= size and sequence.fit(size) == size else []


def backlog(running: list[Sequence]) -> dict[TenantAccount, int]:
    """Returns the tokens that each tenant's running requests could have in the next steps."""
    tokens: dict[TenantAccount, int] = defaultdict(int)
    for sequence in running:
        if not (sequence.pending or sequence.alone):
            tokens[sequence.account] += sequence.unscheduled(run_ahead=False)
    return tokens


def first_probe(probes: Work, limits: Limits) -> Work:
    """Returns a probe's step. Its chunks are always whole, so that two probes round alike."""
    sequence, count = min(probes, key=_priority)
    return [(sequence, sequence.fit(min(count, limits.max_tokens)))]


def _weight(sequence: Sequence) -> int:
    """Returns for how many tokens each of its next ones counts.

    A scored token needs the head and a pass over the vocabulary. Any token attends to all before.
    """
    if sequence.scored < len(sequence.request.prompt) - 1:
        return _HEAVIEST
    return min(_HEAVIEST, 1 + sequence.scheduled // _LIGHT_CONTEXT)


def _with_few_scored(decoding: Work, most: int) -> Work:
    """Of those that want log-probabilities, keeps only the `most` that are first in line."""
    scored = [pair for pair in decoding if pair[0].sampling.logprobs is not None]
    later = {sequence for sequence, _ in _split(scored, most)[1]}
    return [pair for pair in decoding if pair[0] not in later]


def _split(work: Work, count: int) -> tuple[Work, Work]:
    """Returns the `count` that are first in line, and the rest."""
    if len(work) > count:
        work = sorted(work, key=_priority)
    return work[:count], work[count:]


def _priority(pair: tuple[Sequence, int]) -> Priority:
    return priority(pair[0])
