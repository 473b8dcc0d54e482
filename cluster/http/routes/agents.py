"""The APIs that agent SDKs call by default: OpenAI's Responses, and Anthropic's Messages."""

from contextlib import ExitStack
from functools import partial

from fastapi import Request
from starlette.responses import Response

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import current_call, in_thread
from lorafleet.cluster.http.middleware.auth import fleet_of, session_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.middleware.json_body import validate
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.routes.answering import answer_chat
from lorafleet.cluster.http.spec import other_responses as answers
from lorafleet.cluster.http.spec.error_codes import MODEL, RUNNING
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.wording.base import SSE
from lorafleet.cluster.http.wording.messages_api import MessagesReply
from lorafleet.cluster.http.wording.responses_api import ResponsesReply, echo_of
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.params.messages_api import CountBody, MessagesBody, MessagesChat
from lorafleet.cluster.params.responses_api import ResponsesBody
from lorafleet.cluster.params.translated import Translated
from lorafleet.cluster.serving.chat import render

routes = Routes("Generating")
_CHAT = {"model": "support", "messages": [{"role": "user", "content": "Hello!"}]}


@routes.add("POST /v1/responses", "generate", {200: [answers.Response, SSE]}, MODEL | RUNNING)
@takes(ResponsesBody, example={"model": "support", "input": "Hello!"})
async def respond(request: Request) -> Response:
    """Create a response.

    As in OpenAI's Responses API, with functions as tools. Nothing is stored, so `input` must have
    the whole conversation.
    """
    tenant_of(request)
    body = await read_json(request, ResponsesBody)
    echo = await in_thread(echo_of, body, quick=current_call().is_small)
    return answer_chat(request, await _as_chat(body), partial(ResponsesReply, echo))


@routes.add(
    "POST /v1/messages", "generate", {200: [answers.AnthropicMessage, SSE]}, MODEL | RUNNING
)
@takes(MessagesBody, example=_CHAT | {"max_tokens": 64})
async def create_message(request: Request) -> Response:
    """Create a message.

    As in Anthropic's Messages API, with its events and its types of error.
    """
    tenant_of(request)
    body = await read_json(request, MessagesBody)
    if body.thread:
        message = "thread is not served, since no message is stored. Send the whole conversation."
        refusal = ApiError(400, "unsupported_parameter", message, "thread")
        details = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
        refusal.body["error"]["details"] = details
        raise refusal
    return answer_chat(request, await _as_chat(body, MessagesChat), MessagesReply)


@routes.add("POST /v1/messages/count_tokens", "generate", {200: answers.InputTokens}, MODEL)
@takes(CountBody, example=_CHAT)
async def count_tokens(request: Request) -> Response:
    """Count a message's tokens.

    Those of the prompt that /v1/messages would make.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    body = await _as_chat(await read_json(request, CountBody))

    async def work(stack: ExitStack) -> Response:
        target = await fleet.target(tenant, body.model, stack, session_of(request, body.session))
        tokens = (await render(fleet, target, body)).prompt.tokens
        return await json_reply({"input_tokens": len(tokens)}, headers=target.headers)

    return CancelOnDisconnect(work)


async def _as_chat(body: Translated, kind: type[ChatBody] = ChatBody) -> ChatBody:
    return await in_thread(lambda: validate(body.chat(), kind), quick=current_call().is_small)
