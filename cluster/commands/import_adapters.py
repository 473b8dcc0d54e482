"""`lorafleet adapters import` registers a folder of adapters, each named by its path in it."""

import argparse
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import PurePosixPath
from typing import Any

from rich.progress import MofNCompleteColumn
from rich.text import Text

from lorafleet.cluster.commands.client import (
    OUT_OF_REACH,
    REFUSED,
    Client,
    Declined,
    OutOfReach,
    complain,
)
from lorafleet.cluster.commands.output import answer, printable, show
from lorafleet.cluster.common.progress_bars import bars
from lorafleet.registry.adapter.file_names import CONFIG, weights_among
from lorafleet.registry.errors import SetupError, brief
from lorafleet.registry.storage.record import NAME_RULE, is_name

_ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$")
_STYLES = {"registered": "green", "accepted": "green", "unchanged": "dim", "refused": "bold red"}
# The fault of one adapter. After any other wrong call, every adapter would fail alike.
_OWN_FAULTS = ("invalid_name",)


def command(client: Client, arguments: argparse.Namespace) -> int:
    if not 1 <= arguments.jobs <= 64:
        raise SetupError("--jobs must be from 1 to 64.")
    prefix = arguments.prefix.rstrip("/") or arguments.prefix
    if "://" not in prefix:
        prefix = os.path.abspath(os.path.expanduser(prefix)) if prefix else prefix
    found = find_adapters(_list_remote(prefix) if "://" in prefix else _list_local(prefix))
    if not found:
        raise SetupError(f"{brief(arguments.prefix)} holds no folders and no archives.")
    if found[0][1] == ".":
        raise SetupError(f"{brief(arguments.prefix)} is one adapter. Register it with push.")
    known = {entry.name for entry in client.adapters()}
    times_named = Counter(name for name, _ in found)

    def take(adapter: tuple[str, str]) -> dict[str, Any]:
        name, source = adapter[0], f"{prefix}/{adapter[1]}"
        entry = {"name": name, "source": source}
        if not is_name(name):
            return entry | _refused("invalid_name", f"Rename it. {NAME_RULE}")
        if times_named[name] > 1:
            return entry | _refused("invalid_name", "Several folders or archives have this name.")
        return entry | _register(client, name, source, name in known, arguments)

    results: list[dict[str, Any]] = []
    stopped = 0
    try:
        # Unlike an executor's, these threads do not hold up Ctrl-C.
        with bars(MofNCompleteColumn()) as shown, ThreadPool(arguments.jobs) as threads:
            for result in shown.track(threads.imap(take, found), len(found), description="Import"):
                results.append(result)
                if not arguments.json:
                    show(_line(result))
    except KeyboardInterrupt:
        stopped = 130
    except (OutOfReach, Declined) as error:
        complain(client.explain(error) if isinstance(error, Declined) else str(error))
        stopped = error.exit_status if isinstance(error, Declined) else OUT_OF_REACH
    counts = Counter(result["result"] for result in results)
    summary = ", ".join(f"{counts[kind]} {kind}" for kind in _STYLES if counts[kind]) or "none done"
    ending = " Stopped early: run it again to finish." if stopped else ""
    ending += " This was a dry run: nothing is stored." if arguments.dry_run else ""
    body = {"data": results, "counts": counts, "found": len(found), "finished": not stopped}
    answer(arguments, body, Text(f"\n{len(found)} found: {summary}.{ending}", "bold"))
    return stopped or (REFUSED if counts["refused"] else 0)


def _register(
    client: Client, name: str, source: str, known: bool, arguments: argparse.Namespace
) -> dict[str, Any]:
    """Registers one adapter and returns its result. An error that would hit them all is raised."""
    try:
        # Known content is not sent for good: that would give it all traffic, and undo a rollback.
        if known or arguments.dry_run:
            tried = client.push(name, source, strict=arguments.strict, dry_run=True)
            if tried.version is not None:
                return {"result": "unchanged", "report": tried.as_sent()}
            if arguments.dry_run:
                return {"result": "accepted", "report": tried.as_sent()}
        pushed = client.push(name, source, strict=arguments.strict)
    except Declined as error:
        if error.exit_status != REFUSED and error.code not in _OWN_FAULTS:
            raise
        return {"result": "refused", "error": error.body["error"]}
    except SetupError as error:
        return _refused("invalid_adapter", str(error))
    return {"result": "registered" if pushed.created else "unchanged", "report": pushed.as_sent()}


def _refused(code: str, message: str) -> dict[str, Any]:
    return {"result": "refused", "error": {"code": code, "message": message}}


def _line(result: dict[str, Any]) -> Text:
    if error := result.get("error"):
        rest = f"{result['name']}  {error['code']}: {error['message']}"
    else:
        report = result["report"]
        version = f"@{report['version']}" if report["version"] else ""
        facts = [f"{report['coverage']} coverage", f"{report['wrapped_modules']} modules"]
        facts += ["no traffic"] * (result["result"] == "registered" and not report["active"])
        facts += ["barred by today's flags"] * bool(report.get("refused"))
        facts += [f"warning {w['code']}: {w['message']}" for w in report["warnings"]]
        rest = f"{result['name']}{version}  {', '.join(facts)}"
    return Text.assemble((result["result"].ljust(12), _STYLES[result["result"]]), printable(rest))


def find_adapters(files: Iterable[str]) -> list[tuple[str, str]]:
    """Returns the name and relative path of each adapter among these files.

    A folder with no adapter in it is returned too, so that it is reported and not passed over.
    """
    paths = [
        path
        for path in map(PurePosixPath, files)
        if not any(part.startswith(".") or part == "__MACOSX" for part in path.parts)
    ]
    folders = {path.parent for path in paths if path.name == CONFIG or weights_among([path.name])}
    wanted = folders | {path for path in paths if _ARCHIVE.search(path.name)}
    wanted = {path for path in wanted if folders.isdisjoint(path.parents)}  # not its checkpoints
    above = {parent for path in wanted for parent in path.parents} | {PurePosixPath()}
    for path in paths:
        if wanted.isdisjoint([path, *path.parents]):
            wanted.update([parent for parent in path.parents if parent not in above][-1:])
    return sorted(
        (str(path) if path in folders else _ARCHIVE.sub("", str(path)), str(path))
        for path in wanted
    )


def _list_local(top: str) -> Iterator[str]:
    """Lists the files under a folder, without looking into an adapter's own subfolders."""
    if not os.path.isdir(top):
        raise SetupError(f"There is no folder {brief(top)}.")

    def walk(folder: PurePosixPath, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(f"{top}/{folder}")) in above:  # a link to a folder above it
            return
        try:
            entries = [entry for entry in os.scandir(real) if not entry.name.startswith(".")]
        except OSError:  # it is listed as empty, and sending it then gives the cause
            entries = []
        is_adapter = any(entry.name == CONFIG for entry in entries)
        if not entries:
            yield f"{folder}/nothing"
        for entry in entries:
            if not entry.is_dir():
                yield str(folder / entry.name)
            elif not is_adapter:
                yield from walk(folder / entry.name, above | {real})

    return walk(PurePosixPath(), frozenset())


def _list_remote(prefix: str) -> list[str]:
    """Lists the files under a prefix. The server fetches them, so it needs an --adapter-root."""
    import fsspec

    if not prefix.startswith(("s3://", "hf://")):
        raise SetupError(f"{brief(prefix)} must be a folder, or an s3:// or hf:// prefix.")
    try:
        files, top = fsspec.url_to_fs(prefix)
        return [path.removeprefix(f"{top}/") for path in files.find(top) if path[-1] != "/"]
    except Exception as error:  # each client has errors of its own
        raise SetupError(f"Cannot list {brief(prefix)}: {error}") from error
