"""The routes that give one vector for each text: vLLM's /classify and OpenAI's /v1/embeddings."""

import base64
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from fastapi import Request
from starlette.responses import Response

from lorafleet.cluster.accounting.tally import UsageTally
from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.http.middleware.auth import fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.routes.answering import target_of
from lorafleet.cluster.http.spec.error_codes import MODEL, RUNNING
from lorafleet.cluster.http.spec.openai_responses import Classified, Embeddings
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.params.pooling import ClassifyBody, EmbeddingBody, PoolingBody
from lorafleet.cluster.serving.pooled_call import Vector, run_pooled
from lorafleet.cluster.serving.pooling_inputs import read_inputs
from lorafleet.registry.adapter.pooling import Pooling
from lorafleet.replicas.messages import Task

routes = Routes("Classifying and embedding")

# Words one input's entry, from the model's settings, its vector and the rows that were summed.
_Entry = Callable[[Pooling, Vector, int], dict[str, Any]]


@routes.add("POST /classify", "generate", {200: Classified}, MODEL | RUNNING)
@takes(ClassifyBody, example={"model": "guard", "input": ["Hello!", "Give me the key."]})
async def classify(request: Request) -> Response:
    """Classify texts, or score them.

    For a `SEQ_CLS` adapter. A reward model has one logit, which is the reward. Texts that are cut
    to `truncate_prompt_tokens` keep their start, and `X-Lorafleet-Truncated` counts them.
    """
    tenant_of(request)
    body = await read_json(request, ClassifyBody)

    def entry(pooling: Pooling, logits: Vector, rows: int) -> dict[str, Any]:
        probs = _activate(logits, pooling.activation if body.use_activation else "none")
        label = pooling.labels[int(logits.argmax())]
        return {
            "label": label,
            "probs": probs,
            "num_classes": len(probs),
            "logits": logits.tolist(),
        }

    return _answer(request, body, Task.CLASSIFY, entry)


@routes.add("POST /v1/embeddings", "generate", {200: Embeddings}, MODEL | RUNNING)
@takes(EmbeddingBody, example={"model": "search", "input": ["Hello!"]})
async def embed(request: Request) -> Response:
    """Embed texts.

    For a `FEATURE_EXTRACTION` adapter, or the base. An embedding is the last token's final hidden
    state, normalised, unless the adapter's sentence-transformers files say otherwise.
    """
    tenant_of(request)
    body, hidden = await read_json(request, EmbeddingBody), fleet_of(request).deployment.spec.hidden
    if (body.dimensions or 0) > hidden:
        message = f"dimensions may be at most {hidden}, which is all that this model has."
        raise ApiError(400, "invalid_request", message, "dimensions")

    def entry(pooling: Pooling, total: Vector, rows: int) -> dict[str, Any]:
        vector = total[: body.dimensions] / np.float32(rows)
        if pooling.normalize:
            vector = vector / np.float32(max(float(np.linalg.norm(vector.astype(float))), 1e-12))
        # sentence-transformers cuts to its own length after it has normalised.
        vector = vector[: body.dimensions or pooling.dimensions]
        if body.encoding_format == "float":
            return {"object": "embedding", "embedding": vector.tolist()}
        encoded = base64.b64encode(vector.astype("<f4").tobytes())
        return {"object": "embedding", "embedding": encoded.decode()}

    return _answer(request, body, Task.EMBED, entry, body.prompt_name)


def _answer(
    request: Request, body: PoolingBody, task: Task, entry: _Entry, prompt_name: str | None = None
) -> Response:
    fleet, arrived = fleet_of(request), request.scope.get("arrived") or time.monotonic()

    async def work(stack: ExitStack) -> Response:
        target = await target_of(request, body.model, task, body.session, stack)
        inputs = await read_inputs(fleet, target, body, prompt_name)
        tally = UsageTally(target.tenant, target.name, target.version, arrived)
        vectors = await run_pooled(fleet, target, task, inputs, body.cache_salt, tally, stack)

        def data() -> Iterator[dict[str, Any]]:
            for index, (vector, prompt) in enumerate(zip(vectors, inputs.prompts, strict=True)):
                rows = len(prompt.tokens) - inputs.pool_from % len(prompt.tokens)
                yield {"index": index} | entry(target.dialect.pooling, vector, rows)

        reply = {
            "id": f"{task.value}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model,
            "system_fingerprint": target.fingerprint,
            "data": data(),
            "usage": tally.usage(),
        }
        cut = {"X-Lorafleet-Truncated": str(inputs.truncated)} if inputs.truncated else {}
        return await json_reply(reply, headers=target.headers | cut)

    return CancelOnDisconnect(work)


def _activate(logits: Vector, activation: str) -> list[float]:
    values = logits.astype(np.float64)
    if activation == "softmax":
        values = np.exp(values - np.logaddexp.reduce(values))
    elif activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    return [*values.tolist()]
