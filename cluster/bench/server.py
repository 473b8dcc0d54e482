"""Runs a whole cluster as a child process on loopback, with a client that streams from it."""

import asyncio
import contextlib
import math
import re
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.reference import FORCED, Reference, WrongOutput
from lorafleet.cluster.bench.rig import Rig
from lorafleet.registry.errors import SetupError

BASE = "base"
_START_SECONDS = 1800


@dataclass(frozen=True)
class Timing:
    """How long a streamed answer took. Dividing one by another gives the two ratios."""

    first: float  # seconds to the first token
    each: float  # and to each later one

    def __truediv__(self, other: "Timing") -> "Timing":
        """Divides the times. A short answer may arrive at once, with no time between tokens."""
        return Timing(self.first / other.first, self.each / other.each if other.each else math.inf)


@contextlib.asynccontextmanager
async def serving(rig: Rig, *flags: str, **values: object) -> AsyncIterator["Server"]:
    """Runs `lorafleet serve` with these flags until the block ends.

    All of a level's clusters use one state folder, so adapters need registering only once.
    """
    rig.doing("Starting a cluster")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    deployment, log = rig.deployment, rig.work / "serve.log"
    values |= {
        "port": port,
        "state_dir": rig.work / "state",
        "served_model_name": BASE,
        "load_format": "dummy" if deployment.random_weights else "auto",
        "dtype": deployment.dtype_name,
        "device": rig.device.type,
        "max_loras": rig.method.slots,
        "max_lora_rank": 16,
    }
    command = [sys.executable, "-m", "lorafleet.cluster.cli", "serve", deployment.files.name]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    command += ["--no-enable-prefix-caching", *flags]
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    url = f"http://127.0.0.1:{port}"
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            server = Server(rig, session, process, log, url)
            await server.wait_until_ready()
            yield server
        finally:
            await session.close()
            process.terminate()
            process.wait()


class Server:
    """A client of a running cluster, which raises WrongOutput for any call that fails."""

    def __init__(
        self,
        rig: Rig,
        session: aiohttp.ClientSession,
        process: subprocess.Popen[bytes],
        log: Path,
        url: str = "",
    ) -> None:
        self.process, self.url, self.seconds_to_ready = process, url, 0.0
        self._rig, self._session, self._log = rig, session, log

    async def wait_until_ready(self) -> None:
        began = time.monotonic()
        while self.process.poll() is None and self.seconds_to_ready < _START_SECONDS:
            await asyncio.sleep(0.1)
            self.seconds_to_ready = time.monotonic() - began
            with contextlib.suppress(aiohttp.ClientConnectionError):  # not listening yet
                async with self._session.get("/ready") as response:
                    if response.ok:
                        return
        raise SetupError(f"The cluster did not start:\n{self._log.read_text()[-4000:]}")

    def logged(self, pattern: str) -> list[str]:
        """Returns the pattern's matches in the log, which must hold the stages' lines."""
        text = self._log.read_text()
        if "Stage 0 holds" not in text:
            raise WrongOutput(f"The stages' lines are missing from the log:\n{text[-4000:]}")
        return re.findall(pattern, text)

    async def register(self, adapters: Iterable[RandomAdapter]) -> None:
        self._rig.doing("Registering adapters")

        async def one(adapter: RandomAdapter) -> None:
            deployment, parent = self._rig.deployment, self._rig.work / "adapters"
            folder = await asyncio.to_thread(adapter.write, deployment, parent)
            path, body = f"/v1/adapters/{adapter.name}?activate=true", {"source": str(folder)}
            async with turns, self._session.put(path, json=body) as response:
                await _expect_success(response)

        turns = asyncio.Semaphore(4)
        await asyncio.gather(*map(one, adapters))

    async def check(self, reference: Reference, models: Mapping[str, RandomAdapter]) -> float:
        """Checks the base and these models in one batch, and returns the largest error."""
        options = {"max_tokens": FORCED, "logit_bias": {reference.token: 100}, "ignore_eos": True}

        async def scores(model: str) -> list[float]:
            body = options | {"model": model, "prompt": reference.prompt, "temperature": 0}
            body |= {"echo": True, "logprobs": 0}
            async with self._session.post("/v1/completions", json=body) as response:
                await _expect_success(response)
                return list((await response.json())["choices"][0]["logprobs"]["token_logprobs"][1:])

        found = await asyncio.gather(*map(scores, (BASE, *models)))
        return reference.check(zip((None, *models.values()), found, strict=True))

    async def complete(self, model: str, prompt: list[int], tokens: int, **sampling: Any) -> None:
        body = _body(model, prompt, tokens) | sampling
        async with self._session.post("/v1/completions", json=body) as response:
            await _expect_success(response)
            count = len((await response.json())["choices"][0]["token_ids"])
        if count != tokens:
            raise WrongOutput(f"An answer held {count} tokens of {tokens}.")

    async def stream(self, model: str, prompt: list[int], tokens: int, **sampling: Any) -> Timing:
        body = _body(model, prompt, tokens) | sampling | {"stream": True}
        began, first, last, count = time.perf_counter(), 0.0, 0.0, 0
        async with self._session.post("/v1/completions", json=body) as response:
            await _expect_success(response)
            async for line in response.content:
                if line.startswith(b"data: {"):
                    last, event = time.perf_counter(), msgspec.json.decode(line[6:])
                    if "error" in event:
                        raise WrongOutput(f"A stream failed: {event['error']}")
                    first, count = first or last, count + len(event["choices"][0]["token_ids"])
        if count != tokens:
            raise WrongOutput(f"A stream held {count} tokens of {tokens}.")
        return Timing(first - began, (last - first) / max(1, tokens - 1))


def _body(model: str, prompt: list[int], tokens: int) -> dict[str, Any]:
    exactly = {"max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
    return {"model": model, "prompt": prompt, "temperature": 0} | exactly


async def _expect_success(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise WrongOutput(f"{response.url.path} gave {response.status}: {await response.text()}")
