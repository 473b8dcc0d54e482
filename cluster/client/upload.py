"""Registers a folder, an archive or a source, and sends only the files that are needed."""

import contextlib
import io
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

from rich.progress import Progress

from lorafleet.cluster.client.connection import Connection, adapter_path
from lorafleet.registry.adapter.file_names import CONFIG as CONFIG
from lorafleet.registry.adapter.file_names import (
    IN_SUBFOLDERS,
    NAMES_LISTED,
    REPORTED,
    files_to_read,
    reported_below,
    weights_among,
)
from lorafleet.registry.adapter.file_names import WEIGHTS as WEIGHTS
from lorafleet.registry.errors import SetupError, brief

_NO_PARTS = {
    "content": b"--end--\r\n",
    "headers": {"Content-Type": "multipart/form-data; boundary=end"},
}


def is_remote(source: str) -> bool:
    """Says whether the source is a URL or a hub id, which the server fetches itself."""
    hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?", source, re.ASCII)
    return "://" in source or (bool(hub_id) and not os.path.exists(source.partition("/")[0]))


def register(
    client: Connection, name: str, source: str, query: dict[str, Any], bars: Progress | None = None
) -> tuple[bool, dict[str, Any]]:
    """Sends an adapter to the server, and returns whether its version is new, and its report."""
    path = adapter_path(name, versioned=False)
    with contextlib.ExitStack() as stack:
        if is_remote(source):
            body: dict[str, Any] = {"json": {"source": source}}
            if bars:
                bars.add_task(f"The server is fetching {source}", total=None)
        else:
            body = _multipart(client, source, stack, bars)
        status, report = client.send("PUT", path, slow=True, params=query, **body)
    return status == 201, report


def _multipart(
    client: Connection, source: str, stack: contextlib.ExitStack, bars: Progress | None
) -> dict[str, Any]:
    top = Path(os.path.expanduser(source))  # pathlib's raises if `~old` is no user
    if not source or not top.exists():
        raise SetupError(f"There is no folder or file {brief(source)}.")
    parts: list[tuple[str, tuple[str, IO[bytes]]]] = []
    try:
        for name, file in choose(top, client.deployment["adapter_files"]).items():
            content: IO[bytes] = stack.enter_context(file.open("rb")) if file else io.BytesIO()
            if bars and file and (size := file.stat().st_size):
                task = bars.add_task(file.name, total=size)
                content = bars.wrap_file(content, size, task_id=task)  # type: ignore[arg-type]
            parts.append(("files", (name.encode(errors="replace").decode(), content)))
    except OSError as error:
        raise SetupError(f"Cannot read {brief(error.filename)}: {error.strerror}.") from error
    if bars:
        bars.add_task("Waiting for the verdict", total=None)
    return {"files": parts} if parts else _NO_PARTS


def choose(top: Path, needed: Collection[str]) -> dict[str, Path | None]:
    """Returns the files to upload, by the names that they are sent under.

    A name goes with None, for no content, where the server needs only the name: to warn that the
    file is not applied, or to say why the folder is no whole adapter.
    """
    if top.is_file():
        return {top.name: top}
    seen: list[Path] = []
    configs: list[Path] = []
    level = [top]
    while level and not configs:  # the shallowest config wins, as on the server
        children = [child for folder in level for child in sorted(folder.iterdir())]
        seen += [child for child in children if child.is_file()]
        configs = [child for child in seen if child.name == CONFIG]
        level = [
            child
            for child in children
            if child.is_dir() and not child.is_symlink() and child.name not in (".git", "__MACOSX")
        ]
    if len(configs) == 1:
        folder = configs[0].parent
        names = [file.name for file in seen if file.parent == folder]
        files: dict[str, Path | None] = {n: folder / n for n in files_to_read(names, needed)}
        files |= {name: folder / name for name in IN_SUBFOLDERS if (folder / name).is_file()}
        if weights_among(names):
            reported = [name for name in names if REPORTED.fullmatch(name) and name not in files]
            return files | dict.fromkeys([*reported, *reported_below(folder)][:NAMES_LISTED])
    named = [*configs, *seen][:NAMES_LISTED]
    return {str(file.relative_to(top)): file if file in configs else None for file in named}
