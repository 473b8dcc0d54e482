"""The route that shows on a live pipeline whether an adapter changes the model's output."""

import time
import uuid
from contextlib import ExitStack

import numpy as np
from fastapi import Request
from numpy.typing import NDArray
from starlette.responses import JSONResponse, Response

from lorafleet.cluster.accounting.tally import OK, UsageTally
from lorafleet.cluster.common.errors import failure_error
from lorafleet.cluster.http.middleware.auth import fleet_of, session_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.routes.adapters import Reference
from lorafleet.cluster.http.spec.error_codes import NO_ADAPTER, RUNNING
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.spec.responses import Verified
from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.serving.generation import check_prompt
from lorafleet.registry.storage.record_patch import NOT_FOUND
from lorafleet.replicas import messages
from lorafleet.replicas.messages import Task

routes = Routes("Adapters")


class VerifyBody(Body):
    """The prompt to run with the adapter and without."""

    prompt: str = "The quick brown fox jumps over the lazy dog."


@routes.add(
    "POST /v1/adapters/{name:path}:verify", "generate", {200: Verified}, NO_ADAPTER | RUNNING
)
@takes(VerifyBody)
async def verify(request: Request, reference: Reference) -> Response:
    """See that an adapter acts.

    Runs one prompt on a live pipeline with the adapter and without, and compares the last logits.
    An activated LoRA gets its trigger after the prompt. For a classifier or an embedder, the logits
    are those of the base's head, and a classifier's own head is run too. Takes `NAME@VERSION`.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    body = await read_json(request, VerifyBody)

    async def work(stack: ExitStack) -> Response:
        target = await fleet.adapter_target(
            tenant, reference, stack, NOT_FOUND, session_of(request)
        )
        pipeline, base = fleet.pipeline_for(target), fleet.dialects.base
        base = base.within(pipeline.max_len)
        prompt = await base.encode(body.prompt, add_special_tokens=True)  # tokens that both have
        prompt += target.trigger
        shared = min(base.vocab, target.dialect.vocab)
        check_prompt(prompt, 0, shared, pipeline.max_len)
        runs = [(Task.PROBE, target.adapter), (Task.PROBE, None)]
        runs += [(Task.CLASSIFY, target.adapter)] * ("classify" in target.tasks)
        tally = UsageTally(tenant, target.name, target.version, time.monotonic())
        tally.prompt_tokens = len(runs) * len(prompt)
        await fleet.admit(target, tally, stack)
        sampling = messages.Sampling(max_tokens=0)
        start = len(prompt) - len(target.trigger) if target.trigger else 0
        requests = [
            messages.Request(
                *(uuid.uuid4().hex, tenant, prompt, sampling, adapter),
                weight=target.weight,
                task=task,
                active_from=start,  # both probes end a chunk there, so that they round alike
            )
            for task, adapter in runs
        ]
        ticket = fleet.pipelines.submit(pipeline, requests)
        stack.callback(ticket.close)
        logits: list[NDArray[np.float32]] = []
        scored, ended = False, 0
        while ended < len(requests):
            for output in await ticket.outputs():
                if output.failure:
                    tally.outcome = output.failure.code
                    raise failure_error(output.failure)
                if output.logits:
                    logits.append(np.frombuffer(output.logits, np.float32))
                if output.pooled:
                    scored = bool(np.frombuffer(output.pooled, np.float32).any())
                ended += output.finish is not None
        tally.outcome = OK
        difference = float(np.abs(logits[0][:shared].astype(np.float64) - logits[1][:shared]).max())
        applied = difference > 0 or scored or target.dialect.vocab > base.vocab
        return JSONResponse(
            {"applied": applied, "max_logit_difference": difference}, headers=target.headers
        )

    return CancelOnDisconnect(work)
