"""Measures what 10,000 different adapters cost against 100, on a tiny model and a CPU.

    PYTHONPATH=tests python benchmarks/many_adapters.py FOLDER [--adapters N]

Two servers run side by side and are asked in turn, so that both meet the same noise. FOLDER keeps
their state: a second run goes on where the first stopped. Exits with 1 if a limit is missed.
"""

import argparse
import contextlib
import functools
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import redis

from support import oracle
from support.cluster import Cluster
from support.models import prompt, save_model
from support.tenants import Line, variant

FEW, SAMPLES, CLIENTS = 100, 300, 4
FLAGS = (
    *("--device", "cpu", "--pipeline-parallel-size", 2, "--kv-cache-tokens", 4096),
    *("--max-loras", 8, "--max-cpu-loras", 32),
)
MOST_RATIO, MOST_METRICS_SECONDS, MOST_BYTES_PER_ADAPTER = 1.5, 1.0, 2048


class Served:
    """A running cluster with `size` adapters. Each timed method returns one call's seconds."""

    def __init__(self, cluster: Cluster, template: Path, size: int) -> None:
        self.cluster, self.template, self.size = cluster, template, size
        self.line = Line(cluster.url)
        self.order = random.Random(0).sample(range(size), size)
        self.redis = redis.Redis(unix_socket_path=str(cluster.state / "run/redis.sock"), protocol=2)

    def fill(self) -> None:
        have = {card["id"] for card in self.line.call(None, "GET", "/v1/models").json()["data"]}
        missing = [number for number in range(self.size) if f"a{number}" not in have]

        def upload(line: Line, number: int) -> None:
            line.put(None, f"a{number}", variant(self.template, number)).raise_for_status()

        self.in_parallel(upload, missing)

    def in_parallel(self, ask: Callable[[Line, int], object], numbers: Iterable[int]) -> None:
        own = functools.cache(lambda thread: Line(self.cluster.url))
        with ThreadPoolExecutor(CLIENTS) as threads:
            list(threads.map(lambda number: ask(own(threading.get_ident()), number), numbers))

    def name(self, turn: int) -> str:
        """Returns an adapter that comes again only after all others, and so is in no cache."""
        return f"a{self.order[turn % self.size]}"

    def register(self, turn: int) -> float:
        response = self.line.put(None, "new", variant(self.template, -1 - turn))
        assert response.status_code == 201, response.text
        self.line.call(None, "DELETE", "/v1/adapters/new").raise_for_status()
        return response.elapsed.total_seconds()

    def look_up(self, turn: int) -> float:
        response = self.line.call(None, "GET", f"/v1/adapters/{self.name(-1 - turn)}")
        return response.raise_for_status().elapsed.total_seconds()

    def first_token(self, turn: int, name: str | None = None) -> float:
        response = self.line.complete(None, name or self.name(turn), prompt(32, seed=turn))
        return response.raise_for_status().elapsed.total_seconds()

    def warm_first_token(self, turn: int) -> float:
        return self.first_token(turn, self.name(turn % 4))

    def resident_bytes(self) -> list[int]:
        """Returns the memory of the router, and that of the stages together."""
        kinds: list[list[psutil.Process]] = [
            *map(self.cluster.replicas, ("Router", "StageReplica"))
        ]
        return [sum(process.memory_info().rss for process in kind) for kind in kinds]


def compare(label: str, ask: Callable[[Served, int], float], few: Served, many: Served) -> bool:
    """Times `ask` on both servers in turns, and says whether the larger is within the limit."""
    pairs = [(ask(few, turn), ask(many, turn)) for turn in range(SAMPLES)]
    small, large = (1000 * statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    print(f"{label}: {small:.2f} ms with {few.size}, {large:.2f} ms with {many.size}", end="")
    print(f", {large / small:.2f} times", flush=True)
    return large / small <= MOST_RATIO


def scrape(many: Served) -> bool:
    """Times /metrics, and says whether the slowest of ten scrapes is within the limit."""
    replies = [many.line.call(None, "GET", "/metrics").raise_for_status() for _ in range(10)]
    assert replies[-1].text.count("\nlorafleet_adapter_skipped_modules{") == many.size
    seconds = [reply.elapsed.total_seconds() for reply in replies]
    print(f"/metrics: median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")
    return max(seconds) <= MOST_METRICS_SECONDS


def sweep(many: Served) -> bool:
    """Serves every adapter once, and says whether memory stays flat once the caches are full."""

    def serve(line: Line, turn: int) -> None:
        line.complete(None, many.name(turn), prompt(32, seed=turn)).raise_for_status()

    fifth, sizes = many.size // 5, []
    for end in range(fifth, many.size + 1, fifth):
        many.in_parallel(serve, range(end - fifth, end))
        sizes.append(many.resident_bytes())
        router, stages = (size / 2**20 for size in sizes[-1])
        print(f"after {end} served: router {router:.1f} MiB, stages {stages:.1f} MiB", flush=True)
    growth = (sum(sizes[-1]) - sum(sizes[0])) / (4 * fifth)
    print(f"growth: {growth:.0f} bytes for each further adapter", flush=True)
    return growth <= MOST_BYTES_PER_ADAPTER


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--adapters", type=int, default=10_000)
    arguments = parser.parse_args()
    base, template = arguments.folder / "base", arguments.folder / "template"
    if not template.exists():
        oracle.save_adapter(save_model("qwen2", base), template)
    with contextlib.ExitStack() as stack:
        both = []
        for size in (arguments.adapters, FEW):
            cluster = stack.enter_context(Cluster(base, arguments.folder / str(size), *FLAGS))
            both.append(Served(cluster, template, size))
            began = time.monotonic()
            both[-1].fill()
            print(f"filled to {size} in {time.monotonic() - began:.0f} s", flush=True)
        many, few = both
        small, large = (served.redis.info("memory")["used_memory"] for served in (few, many))
        print(f"Redis: {(large - small) / (many.size - few.size):.0f} bytes for each adapter")
        met = [
            compare("look-up", Served.look_up, few, many),
            compare("first token, cold", Served.first_token, few, many),
            compare("first token, warm", Served.warm_first_token, few, many),
            scrape(many),
            compare("registering", Served.register, few, many),
            sweep(many),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
