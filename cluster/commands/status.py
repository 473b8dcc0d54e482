"""`lorafleet status` prints the operator's view of a cluster, and what is wrong with it."""

import argparse
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from lorafleet.cluster.commands.client import DONE, REFUSED, Client, add_connection, run
from lorafleet.cluster.commands.output import answer, printable, table, when
from lorafleet.cluster.http.spec import cluster_responses as api

_COLOURS = {"error": "bold red", "warning": "yellow"}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "lorafleet status",
        description="Shows whether a cluster is well, with the key in LORAFLEET_ADMIN_KEY.",
        epilog="Exits with 0 if it is well or has only warnings, 1 if it has an error, 2 on a "
        "wrong call, 3 if the server is out of reach.",
        allow_abbrev=False,
    )
    add_connection(parser, for_tenant=False)
    return run(_status, parser.parse_args(argv), as_admin=True)


def _status(client: Client, arguments: argparse.Namespace) -> int:
    view = client.status()
    answer(arguments, view.as_sent(), *_parts(view))
    return DONE if view.healthy else REFUSED


def _parts(view: api.Cluster) -> Iterator[RenderableType]:
    for problem in view.problems:
        line = f"{problem.severity.capitalize()}: {problem.message}"
        yield Text(printable(line), _COLOURS[problem.severity])
    if not view.problems:
        yield Text("All is well.", "bold green")
    ready = sum(pipeline.state == "ready" for pipeline in view.pipelines)
    free = view.store.free_bytes
    yield ""
    yield printable(f"Model: {view.model}")
    yield f"Pipelines: {ready} ready, {view.pipelines_minimum} wanted"
    yield printable(f"Redis: {_reach(view.redis)}")
    room = "" if free is None else f", {decimal(free)} free"
    yield printable(f"Store: {view.store.location}{room}: {_reach(view.store)}")
    for pipeline in view.pipelines:
        yield ""
        yield from _pipeline(pipeline)
    yield ""
    yield from _barred(view.barred)
    yield from _refusals(view.refusals)


def _reach(service: api.Service) -> str:
    return service.error or f"answers in {1000 * (service.seconds or 0):.1f} ms"


def _pipeline(pipeline: api.PipelineState) -> Iterator[RenderableType]:
    pool, cache = pipeline.pool, pipeline.cache
    yield Text(printable(f"Pipeline {pipeline.id}: {pipeline.state}"), "bold")
    yield f"  Requests: {pipeline.running} running of {pipeline.lanes}, {pipeline.waiting} waiting"
    yield (
        f"  Tokens a second: {pipeline.generated_tokens_per_second:,.1f} generated, "
        f"{pipeline.prompt_tokens_per_second:,.1f} of prompts"
    )
    yield (
        f"  KV cache: {cache.pages_held:,} of {cache.pages:,} pages held, "
        f"{cache.cached_tokens / max(cache.prompt_tokens, 1):.0%} of prompt tokens found"
    )
    for stage in pipeline.stages:
        shards = f", {stage.shards} shards" * (stage.shards > 1)
        loads = stage.loads_from_host + stage.loads_from_store
        yield (
            f"  Stage {stage.stage}: layers {stage.first_layer}-{stage.last_layer}{shards}; "
            f"adapter loads: {loads:,} done, {stage.failed_loads:,} failed"
        )
    yield (
        f"  Pool: {len(pool.adapters)} of {pool.slots} slots filled, {pool.slots_in_use} in use; "
        f"{decimal(pool.bytes_filled)} of {decimal(pool.bytes)}"
    )
    for one in pool.adapters:
        unnamed = f"{one.digest[:19]}{' (deleted)' * (one.names == [])}"
        names = ", ".join(one.names or [unnamed])
        yield printable(f"    {one.tenant}: {names}{', pinned' * one.pinned}")


def _barred(barred: api.Barred | None) -> Iterator[RenderableType]:
    yield f"Barred versions: {'not known' if barred is None else barred.count or 'none'}"
    if barred and barred.data:
        rows = (
            (one.tenant, f"{one.adapter}@{one.version}", one.code, "yes" * one.has_traffic or "no")
            for one in barred.data
        )
        yield table(("tenant", "version", "why", "has traffic"), rows, "")
        yield ""


def _refusals(refusals: api.Refusals | None) -> Iterator[RenderableType]:
    if refusals is None:
        yield "Refusals: not known"
        return
    yield f"Refusals in the last {refusals.minutes} minutes: {refusals.count or 'none'}"
    if refusals.data:
        rows = (
            (when(one.time), one.tenant, one.route, one.adapter or "", one.code, one.count)
            for one in refusals.data
        )
        yield table(("latest", "tenant", "route", "adapter", "code", "count"), rows, "")
