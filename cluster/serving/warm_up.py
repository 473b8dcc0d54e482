"""Brings a version into a pipeline's slot before any call needs it."""

import asyncio
import contextlib
import uuid

from lorafleet.cluster.common.errors import failure_error
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.storage.record_patch import NOT_FOUND
from lorafleet.replicas.messages import Request, Sampling, Task

_LOOK_SECONDS = 0.01


async def make_resident(fleet: FleetContext, tenant: str, reference: str) -> None:
    """Returns once a pipeline holds the version. It is not billed, and no pause holds it up.

    A request of one token waits for a slot as fairly as any other. It is dropped once the slot is
    filled, since its tenant's rollouts may keep it from a lane for long.
    """
    with contextlib.ExitStack() as stack:
        target = await fleet.adapter_target(tenant, reference, stack, NOT_FOUND, is_call=False)
        adapter, pipeline, weight = target.adapter, fleet.pipeline_for(target), target.weight
        assert adapter is not None
        head = uuid.uuid4().hex, tenant, [0], Sampling(max_tokens=0), adapter
        ticket = fleet.pipelines.submit(pipeline, [Request(*head, weight=weight, task=Task.SCORE)])
        stack.callback(ticket.close)
        while not any(adapter.key in each.residency.slots for each in fleet.pipelines.ready):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    (output,) = await ticket.outputs()
                if output.failure:
                    raise failure_error(output.failure)
                return
