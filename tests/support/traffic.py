"""Clients that stream completions one after another, and note what came of each."""

import asyncio
import dataclasses
import json
import random
import threading
import time

import aiohttp

HANG_SECONDS = 90


def zipf(names, count, seed=0):
    return random.Random(seed).choices(names, [1 / (i + 1) for i in range(len(names))], k=count)


@dataclasses.dataclass
class Call:
    model: str
    prompt: list
    sent: float = dataclasses.field(default_factory=time.monotonic)
    first: float | None = None
    ended: float | None = None
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)
    outcome: str = "quiet_cut"  # or "ok", an error's code, "disconnected" or "hung"

    async def make(self, session, url, **options):
        body = {"model": self.model, "prompt": self.prompt, "temperature": 0, "stream": True}
        body |= {"ignore_eos": True, "return_token_ids": True} | options
        try:
            async with asyncio.timeout(HANG_SECONDS), session.post(url, json=body) as response:
                if response.status != 200:
                    self.outcome = (await response.json())["error"]["code"]
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        self._note(json.loads(line[6:]))
        except TimeoutError:
            self.outcome = "hung"
        except aiohttp.ClientError:
            self.outcome = "disconnected"
        self.ended = time.monotonic()

    def _note(self, event):
        if "error" in event:
            self.outcome = event["error"]["code"]
            return
        (choice,) = event["choices"]
        self.first = self.first or time.monotonic()
        self.tokens += choice["token_ids"]
        self.logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
        self.outcome = "ok" if choice["finish_reason"] else self.outcome


class Traffic:
    """`clients` at a time take (URL, model, prompt) from `asks`, until it or the block ends."""

    def __init__(self, asks, clients, key=None, pause=0.0, **options):
        self.calls = []
        self._asks, self._clients, self._pause, self._options = iter(asks), clients, pause, options
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._stopping = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stopping = True
        self.join()

    def join(self, seconds=None):
        self._thread.join(seconds)

    async def _run(self):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=self._headers) as session:
            await asyncio.gather(*(self._client(session) for _ in range(self._clients)))

    async def _client(self, session):
        while not self._stopping and (ask := next(self._asks, None)):
            url, model, prompt = ask
            self.calls.append(call := Call(model, prompt))
            await call.make(session, f"{url}/v1/completions", **self._options)
            await asyncio.sleep(self._pause)
