"""This module picks the files that make the adapter out of all that a tenant sent or named.

They are copied to fixed names, so no name that a tenant chose is ever used as a path.
"""

import contextlib
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lorafleet.registry import limits
from lorafleet.registry.adapter.file_names import (
    COMPARED,
    CONFIG,
    IN_SUBFOLDERS,
    MODEL_CONFIG,
    POOLING_FILES,
    REPORTED,
    SHARD,
    WEIGHTS,
    files_to_read,
    weights_among,
)
from lorafleet.registry.adapter.left_out import write_note
from lorafleet.registry.adapter.tasks import saves_a_score
from lorafleet.registry.adapter.tokenizer_files import TEXT_FILES
from lorafleet.registry.errors import Refusal, brief, some
from lorafleet.registry.uploads.scratch import Scratch

NEEDED = (CONFIG, *WEIGHTS, *TEXT_FILES, *POOLING_FILES, *COMPARED)  # by name, and any shards
_DAMAGE = (
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError,
    EOFError, ValueError, RuntimeError, OverflowError, OSError,
)  # fmt: skip


@dataclass(frozen=True)
class Entry:
    """An Entry is one file of a source, listed but not yet copied."""

    name: str
    size: int
    copy_to: Callable[[Path], object] | None  # None for a link, a device and the like


def may_be_read(name: str) -> bool:
    """Says whether `gather` may need the content of a file at this path, if it is no archive."""
    name = PurePosixPath(name.replace("\\", "/")).name
    return name in NEEDED or SHARD.fullmatch(name) is not None


def gather(entries: Iterable[Entry], scratch: Scratch) -> None:
    """Copies the adapter's files into the scratch folder `upload`.

    A lone file that is neither the config nor the weights is taken for an archive, and unpacked.
    """
    listed = _bounded(entries)
    only = listed[0] if len(listed) == 1 else None
    if only is None or _path(only).name == CONFIG or weights_among([_path(only).name]):
        return _copy(*_choose(listed), scratch)
    archive = scratch.folder("archive") / "file"
    _copy_one(only, archive, scratch)
    try:
        with _open_archive(archive, only.name) as members:
            _copy(*_choose(_bounded(members)), scratch)
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):  # 22: a wild offset
            raise
        raise Refusal(
            "invalid_adapter",
            f"The archive {brief(only.name)} is cut short, damaged or encrypted "
            f"({brief(str(error))}). Pack it again.",
        ) from error
    archive.unlink()


def copy_stream(open_source: Callable[[], Any], size: int, target: Path) -> None:
    """Copies a file of exactly `size` bytes, since that is what room was reserved for."""
    source: IO[bytes]
    with open_source() as source, target.open("wb") as file:
        while size > 0 and (block := source.read(min(size, limits.MIB))):
            size -= file.write(block)
        if size or source.read(1):
            raise Refusal("invalid_adapter", f"{target.name} is not as long as it was listed.")


def _path(entry: Entry) -> PurePosixPath:
    return PurePosixPath(entry.name.replace("\\", "/"))


def _bounded(entries: Iterable[Entry]) -> list[Entry]:
    """Lists the entries, and refuses too many of them or a path that leaves its folder."""
    listed, total = [], 0
    for entry in entries:
        listed.append(entry)
        total += abs(entry.size)
        if len(listed) > limits.FILES:
            raise Refusal("too_large", f"More than {limits.FILES} files. Send only the adapter's.")
        if total > limits.UNPACKED_BYTES and isinstance(entry, _Member):
            raise Refusal(
                "too_large", f"The archive unpacks to over {limits.UNPACKED_BYTES} bytes."
            )
        if _path(entry).is_absolute() or ".." in _path(entry).parts:
            raise Refusal(
                "invalid_adapter",
                f"The path {brief(entry.name)} leaves its folder. Pack the adapter's folder by a "
                "relative name.",
            )
    return listed


def _choose(entries: list[Entry]) -> tuple[dict[str, Entry], list[str]]:
    """Returns the files to read by name, and the paths of those to report as left out.

    The adapter is the one with the shallowest adapter_config.json.
    """
    entries = [entry for entry in entries if "__MACOSX" not in _path(entry).parts]
    configs = [path for path in map(_path, entries) if path.name == CONFIG]
    if not configs:
        raise _no_config({_path(entry).name for entry in entries})
    depth = min(len(path.parts) for path in configs)
    shallowest = [path for path in configs if len(path.parts) == depth]
    if len(shallowest) > 1:
        found = some(brief(str(path)) for path in shallowest)
        raise Refusal("invalid_adapter", f"There are several adapters: {found}. Send one of them.")
    top = shallowest[0].parent
    below = [(str(_path(e).relative_to(top)), e) for e in entries if top in _path(e).parents]
    beside = [(name, e) for path, e in below if "/" not in (name := IN_SUBFOLDERS.get(path, path))]
    wanted = set(files_to_read({name for name, _ in beside}, NEEDED))
    chosen: dict[str, Entry] = {}
    for name, entry in beside:
        if name in wanted and chosen.setdefault(name, entry) is not entry and name not in COMPARED:
            raise Refusal("invalid_adapter", f"{name} is there twice. Send it once.")
    left_out = sorted(filter(REPORTED.fullmatch, dict(below).keys() - chosen.keys()))
    if not weights_among(chosen):
        _refuse_shards({_path(entry).name for entry in entries})
    elif any(map(SHARD.fullmatch, chosen)):  # the others are the same weights as pickles
        left_out = [name for name in left_out if not SHARD.fullmatch(name)]
    return chosen, left_out


def _refuse_shards(names: set[str]) -> None:
    if any(
        name.endswith(("_model_states.pt", ".distcp")) or "zero_pp_rank" in name for name in names
    ):
        raise Refusal(
            "invalid_adapter",
            "These are the shards of a ZeRO or FSDP checkpoint. Gather them, then save the "
            "adapter with save_pretrained.",
        )


def _no_config(names: set[str]) -> Refusal:
    """Returns the refusal for files without a config, naming what they seem to be instead."""
    _refuse_shards(names)
    if any(name.startswith(("model.safetensors", "model-0", "pytorch_model")) for name in names):
        return Refusal(
            "invalid_adapter",
            f"This is a full or merged model: it has no {CONFIG}. Send what save_pretrained "
            "writes before merge_and_unload.",
        )
    found = some(map(brief, sorted(names))) or "nothing"
    return Refusal("invalid_adapter", f"There is no {CONFIG}, only {found}. Send a PEFT folder.")


def _copy(chosen: dict[str, Entry], left_out: list[str], scratch: Scratch) -> None:
    own = {name: entry for name, entry in chosen.items() if name not in COMPARED}
    if sum(entry.size for entry in own.values()) > limits.UPLOAD_BYTES:
        raise Refusal("too_large", f"The adapter is larger than {limits.UPLOAD_BYTES} bytes.")
    compared = []
    for name, entry in chosen.items():
        if name in own:
            _copy_one(entry, scratch.folder("upload") / name, scratch)
        elif entry.copy_to is None or entry.size > limits.TOKENIZER_BYTES:
            left_out = [*left_out, name]
        else:
            compared.append(scratch.folder("compared") / name)
            _copy_one(entry, compared[-1], scratch)
    write_note(upload := scratch.folder("upload"), left_out, compared)
    for path in compared:
        if path.name == MODEL_CONFIG and saves_a_score(upload):  # it has the labels
            path.rename(upload / MODEL_CONFIG)


def _copy_one(entry: Entry, target: Path, scratch: Scratch) -> None:
    if entry.copy_to is None:
        raise Refusal(
            "invalid_adapter", f"{brief(entry.name)} is a link or a device. Send the file itself."
        )
    if entry.size > limits.UPLOAD_BYTES:
        raise Refusal("too_large", f"{brief(entry.name)} is over {limits.UPLOAD_BYTES} bytes.")
    if not isinstance(entry, Received):
        scratch.reserve(entry.size)
    entry.copy_to(target)


class Received(Entry):
    """This is a file of a multipart upload. It is on disk already, so it is moved, not copied."""


class _Member(Entry):
    """This is a file in an archive.

    Even an unwanted one takes time to skip, so all of them count against the unpacked size.
    """


@contextlib.contextmanager
def _open_archive(path: Path, name: str) -> Iterator[Iterator[Entry]]:
    def member(name: str, size: int, regular: bool, opener: Callable[[], Any]) -> Entry:
        return _Member(name, size, partial(copy_stream, opener, size) if regular else None)

    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    if zipped:
        with zipfile.ZipFile(path) as zip_file:
            yield (
                member(
                    i.filename,
                    i.file_size,
                    not stat.S_ISLNK(i.external_attr >> 16),
                    partial(zip_file.open, i),
                )
                for i in zip_file.infolist()
                if not i.filename.endswith("/")
            )
    elif tarfile.is_tarfile(path):
        with tarfile.open(path) as tar_file:
            yield (
                member(i.name, i.size, i.isreg(), partial(tar_file.extractfile, i))
                for i in tar_file
                if not i.isdir()
            )
    else:
        raise _no_config({PurePosixPath(name).name})
