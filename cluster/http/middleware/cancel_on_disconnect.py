"""A response whose work lasts only as long as its client stays."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send


class CancelOnDisconnect(Response):
    """A response that runs `work` and sends its result, and cancels it if the client hangs up.

    `work` puts whatever it holds on the given stack, which is closed once, on every way out.
    """

    def __init__(self, work: Callable[[ExitStack], Awaitable[Response]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The work stays in the request's own task. A new one would wait behind every call of a
        # burst, and the pipeline would get nothing until the last of them had been parsed.
        patience = asyncio.timeout(None)

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            patience.reschedule(0)

        listening = asyncio.create_task(hang_up())
        try:
            async with patience:
                await self._answer(scope, receive, send)
        except TimeoutError:
            if not patience.expired():
                raise
        finally:
            listening.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            response = await self._work(stack)
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)
            else:
                await response(scope, receive, send)
