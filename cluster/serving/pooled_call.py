"""Runs a call whose every prompt gives one vector: a classifier's logits, or an embedding."""

import time
import uuid
from collections import deque
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from lorafleet.cluster.accounting.tally import OK, UsageTally
from lorafleet.cluster.common.errors import ApiError, failure_error
from lorafleet.cluster.common.logs import note
from lorafleet.cluster.common.turns import VECTORS, pause, room
from lorafleet.cluster.dispatch.pipeline_client import Ticket
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.serving.generation import cache_salt, note_waits
from lorafleet.cluster.serving.pooling_inputs import Inputs
from lorafleet.replicas.messages import Output, Request, Sampling, Task

Vector = NDArray[np.float32]

_BATCHES_OUT = 2  # together as many as a pipeline has lanes, so it is busy and nothing is queued
_NO_TOKENS = Sampling(max_tokens=0)


async def run_pooled(
    fleet: FleetContext,
    target: Target,
    task: Task,
    inputs: Inputs,
    salt: str,
    tally: UsageTally,
    stack: ExitStack,
) -> list[Vector]:
    """Admits the call, and returns what the pipelines make of each prompt, in their order."""
    prompts, width = (
        inputs.prompts,
        len(target.dialect.pooling.labels) or fleet.deployment.spec.hidden,
    )
    async with room(VECTORS) as hold:
        hold(4 * width * len(prompts))
    tally.prompt_tokens, tally.choices = sum(len(p.tokens) for p in prompts), len(prompts)
    await fleet.admit(target, tally, stack)
    note(prepare_seconds=round(time.monotonic() - tally.arrived, 4))
    salt = cache_salt(fleet, target, salt)
    vectors: list[Vector] = []
    out: deque[tuple[Ticket, list[Request]]] = deque()
    sent_tokens = 0
    try:
        batch = max(1, fleet.pipeline_for(target).counters.lanes // _BATCHES_OUT)
        for start in range(0, len(prompts), batch):
            requests = [
                Request(
                    *(uuid.uuid4().hex, target.tenant, prompt.tokens, _NO_TOKENS, target.adapter),
                    *(prompt.images, prompt.coordinates, target.weight, task, salt),
                    pool_from=inputs.pool_from,
                )
                for prompt in prompts[start : start + batch]
            ]
            ticket = fleet.pipelines.submit(fleet.pipeline_for(target), requests)
            stack.callback(ticket.close)
            out.append((ticket, requests))
            sent_tokens += sum(len(request.prompt) for request in requests)
            while len(out) >= (_BATCHES_OUT if start + batch < len(prompts) else 1):
                vectors += await _collect(*out.popleft(), tally)
    except ApiError as error:
        tally.outcome = error.code
        raise
    finally:  # a call that fails or is left halfway does not pay for what no pipeline saw
        tally.prompt_tokens = sent_tokens
    tally.outcome = OK
    return vectors


async def _collect(ticket: Ticket, requests: list[Request], tally: UsageTally) -> list[Vector]:
    found: dict[str, Output] = {}
    while len(found) < len(requests):
        for output in await ticket.outputs():
            if output.failure:
                raise failure_error(output.failure)
            note_waits(output, ticket, tally)
            tally.last_token = time.monotonic()
            tally.first_token = tally.first_token or tally.last_token
            tally.cached_tokens += output.cached_tokens
            found[output.id] = output
        await pause()
    return [np.frombuffer(found[request.id].pooled or b"", np.float32) for request in requests]
