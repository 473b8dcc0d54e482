"""Times a whole cluster: many clients streaming through HTTP and Ray, on seeded random weights.

python benchmarks/streaming.py configs/qwen3-8b [further flags of lorafleet serve]
"""

import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
from engine import LONG, PROMPT, REPEATS, write_adapter

from lorafleet.registry.base import ModelFiles
from lorafleet.registry.deployment import Deployment
from lorafleet.registry.model import read_spec

CLIENTS, ADAPTERS, RANK = 128, 32, 16
SAMPLING = {"greedy": {"temperature": 0}, "top-p": {"temperature": 0.8, "top_p": 0.95}}


async def stream(session: aiohttp.ClientSession, body: dict[str, Any]) -> tuple[float, list[int]]:
    """The seconds to the first token, and all the tokens."""
    began, first, tokens = time.perf_counter(), 0.0, []
    options = {"stream": True, "ignore_eos": True, "return_token_ids": True}
    async with session.post("/v1/completions", json=body | options) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                first = first or time.perf_counter() - began
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
    assert len(tokens) == body["max_tokens"]
    return first, tokens


async def measure(url: str, folders: list[Path], vocab: int) -> None:
    draw = random.Random(0)
    prompts = [[draw.randrange(vocab) for _ in range(PROMPT)] for _ in range(CLIENTS)]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def register(folder: Path) -> None:
            async with session.put(
                f"/v1/adapters/{folder.name}", json={"source": str(folder)}
            ) as response:
                response.raise_for_status()

        async def run(models: list[str], tokens: int, sampling: dict[str, Any]) -> list[Any]:
            bodies = (
                {"model": m, "prompt": p, "max_tokens": tokens}
                for m, p in zip(models, prompts, strict=False)
            )
            return await asyncio.gather(*(stream(session, body | sampling) for body in bodies))

        await asyncio.gather(*map(register, folders))
        names, greedy = [folder.name for folder in folders], SAMPLING["greedy"]
        plain, adapted = await run(["base"] * len(names), 8, greedy), await run(names, 8, greedy)
        assert all(a[1] != b[1] for a, b in zip(plain, adapted, strict=True)), (
            "an adapter has no effect"
        )
        for label, sampling in SAMPLING.items():
            seconds = []
            for _ in range(REPEATS):
                began = time.perf_counter()
                await run(names * (CLIENTS // len(names)), LONG, sampling)
                seconds.append(time.perf_counter() - began)
            print(
                f"{label}: {CLIENTS * LONG / statistics.median(seconds):.0f} tokens/s", flush=True
            )
        firsts = [(await run(names[:1], 1, greedy))[0][0] for _ in range(9)]
        print(f"first token: {1000 * statistics.median(firsts):.1f} ms", flush=True)


def main() -> None:
    model, *flags = sys.argv[1:]
    deployment = Deployment(ModelFiles(model), read_spec(Path(model)), "bfloat16")
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(8) as threads:
        log = Path(work, "log")
        flags += ["--load-format", "dummy", "--served-model-name", "base", "--port", "0"]
        flags += ["--max-loras", str(ADAPTERS), "--max-lora-rank", str(RANK), "--state-dir", work]
        flags += [
            "--max-num-seqs",
            str(CLIENTS),
            "--max-model-len",
            str(PROMPT + LONG),
            "--no-enable-prefix-caching",
        ]
        with log.open("w") as output:
            began, command = (
                time.monotonic(),
                [sys.executable, "-m", "lorafleet.cluster.cli", "serve", model],
            )
            server = subprocess.Popen([*command, *flags], stdout=output, stderr=output)
        try:
            folders = [Path(work, f"a{seed}") for seed in range(ADAPTERS)]
            list(
                threads.map(
                    lambda seed: write_adapter(deployment, folders[seed], seed, RANK),
                    range(ADAPTERS),
                )
            )
            while not (found := re.search(r"lorafleet serves .* at (\S+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            print(f"ready after {time.monotonic() - began:.0f} s", flush=True)
            asyncio.run(measure(found[1], folders, deployment.spec.vocab))
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
