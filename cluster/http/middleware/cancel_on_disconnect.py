"""A response whose work lasts only as long as its client stays."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from lorafleet.cluster.common.turns import metered


class CancelOnDisconnect(Response):
    """A response that runs `work` and sends its result, and cancels it if the client hangs up.

    `work` puts whatever it holds on the given stack, which is closed once, on every way out.
    """

    def __init__(self, work: Callable[[ExitStack], Awaitable[Response]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            with ExitStack() as stack:
                response = await self._work(stack)
                if isinstance(response, StreamingResponse):
                    await response.stream_response(send)
                else:
                    await response(scope, receive, send)

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering, listening = (
            asyncio.create_task(metered(answer())),
            asyncio.create_task(hang_up()),
        )
        try:
            await asyncio.wait((answering, listening), return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            unfinished = answering.cancel()
        if unfinished:  # it lets go of what it holds before the call's own stack closes
            await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()
