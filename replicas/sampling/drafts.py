"""Verifies drafts by sampling after each of them, and comparing.

A draw depends only on its seed and index, so each token is the one that would have come without
drafts. It counts if every draft before it was the token that was drawn in that place.
"""

from msgspec.structs import replace

from lorafleet.replicas.messages import Chunk, ChunkResult, Step


def by_rows(step: Step) -> Step:
    """Returns the step with a chunk of its own for each draft, over the same hidden states."""
    chunks: list[Chunk] = []
    for chunk in step.chunks:
        if not chunk.drafts:
            chunks.append(chunk)
            continue
        sample = chunk.sample
        assert sample is not None
        for row, token in enumerate(chunk.tokens):
            own = replace(sample, index=sample.index + row, drafted=(*chunk.tokens[1 : row + 1],))
            chunks.append(Chunk(chunk.lane, chunk.slot, chunk.start + row, [token], sample=own))
    return Step(chunks)


def verify(step: Step, results: list[ChunkResult]) -> list[ChunkResult]:
    """Turns the results of `by_rows(step)` into one for each of the step's own chunks.

    If any row of a chunk is not finite, none of them counts.
    """
    verdicts, at = [], 0
    for chunk in step.chunks:
        first = before = results[at]
        later, at = results[at + 1 : at + 1 + chunk.drafts], at + 1 + chunk.drafts
        first.finite &= all(result.finite for result in later)
        for draft, result in zip(chunk.tokens[1:], later, strict=False):
            if before.token != draft or result.token is None or not first.finite:
                break
            first.more.append((result.token, result.scored))
            before = result
        verdicts.append(first)
    return verdicts
