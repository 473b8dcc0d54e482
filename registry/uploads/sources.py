"""This module lists and fetches an adapter from an upload, a folder, the hub or S3."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorafleet.registry.adapter.file_names import CONFIG, IN_SUBFOLDERS, reported_below
from lorafleet.registry.errors import Refusal, brief, may_pass
from lorafleet.registry.uploads.adapter_files import Entry, Received, copy_stream, gather
from lorafleet.registry.uploads.scratch import Scratch

TRY_LATER = "The source may be away: try again later."
_HUB = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?", re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?", re.ASCII)


class Forbidden(Exception):
    """A source lies outside what the operator has opened to tenants."""


@dataclass(frozen=True)
class Source:
    """A Source is an absolute path, or an hf:// or s3:// URL, to fetch an adapter from.

    A symbolic link in it is followed only as far as it stays under `root`.
    """

    location: str
    root: str | None = None


@dataclass(frozen=True)
class UploadedFiles:
    """These are the file names of a multipart upload.

    File i lies in the scratch folder `parts` under the name `i`, never under the tenant's name for
    it.
    """

    names: Sequence[str]


def resolve(text: str, roots: Sequence[str] | None = None) -> Source:
    """Turns a tenant's text into a Source, which must lie under one of `roots` if those are given.

    The error for any other source does not reveal whether it exists.
    """
    if not text or not text.isprintable() or len(text) > 4096:
        raise Refusal("invalid_adapter", f"The source {brief(text)} is no path or URL.")
    candidates = [text]
    if "://" not in text:
        candidates = [os.path.realpath(os.path.expanduser(text))]
        if _HUB_ID.fullmatch(text):
            candidates.insert(os.path.exists(text), f"hf://{text}")
    elif not text.startswith(("hf://", "s3://")) or {".", ".."} & set(re.split(r"[/@]", text)):
        raise Refusal(
            "invalid_adapter",
            f"The source {brief(text)} must be a folder, a hub id, or an hf:// or s3:// URL "
            "without . or .. in it.",
        )
    if roots is None:
        return Source(candidates[0])
    for location in candidates:
        for root in roots:
            root = root.rstrip("/") if "://" in root else os.path.realpath(root).rstrip("/")
            borders = ("/", "@") if root.startswith("hf://") else ("/",)
            if location == root or location.startswith(tuple(root + b for b in borders)):
                return Source(location, root or "/")
    raise Forbidden(f"The source {brief(text)} lies under no --adapter-root. Upload the files.")


def keep_out_of(private: Sequence[str], source: Source) -> Source:
    """Returns the source, unless it overlaps one of the server's own `private` places.

    Every tenant's uploads lie in the store, so an --adapter-root that holds it must not open it.
    """
    asked = f"{source.location.rstrip('/')}/"
    for place in private:
        place = f"{(place if '://' in place else os.path.realpath(place)).rstrip('/')}/"
        if asked.startswith(place) or place.startswith(asked):
            raise Forbidden("A source may neither lie in the server's own files nor hold them.")
    return source


def fetch(source: Source | UploadedFiles, scratch: Scratch) -> None:
    """Fills the scratch folder `upload` with the adapter's files."""
    if isinstance(source, UploadedFiles):
        paths = [scratch.folder("parts") / str(i) for i in range(len(source.names))]
        named = zip(source.names, paths, strict=True)
        return gather((Received(name, p.stat().st_size, p.rename) for name, p in named), scratch)
    lister = {"hf://": _list_hub, "s3://": _list_s3}.get(source.location[:5], _list_local)
    try:
        gather(lister(source, scratch), scratch)
    except (Refusal, MemoryError):
        raise
    except Exception as error:  # each client has errors of its own
        if isinstance(error, OSError) and error.errno == 28:
            raise
        advice = f" {TRY_LATER}" if "://" in source.location and may_pass(error) else ""
        message = f"Cannot read {brief(source.location)}: {brief(str(error), 400)}{advice}"
        raise Refusal("invalid_adapter", message) from error


def _list_local(source: Source, scratch: Scratch) -> Iterator[Entry]:
    """Lists a folder level by level, and no deeper than its first adapter_config.json."""

    def entry(path: Path, name: str) -> Entry:
        real = Path(os.path.realpath(path))
        inside = source.root is None or real.is_relative_to(source.root)
        if not inside or not real.exists() or not stat.S_ISREG(real.stat().st_mode):
            return Entry(name, 0, None)
        size = real.stat().st_size
        return Entry(name, size, partial(copy_stream, partial(real.open, "rb"), size))

    top = Path(source.location)
    if not stat.S_ISDIR(top.stat().st_mode):
        yield entry(top, top.name)
        return
    level = [top]
    while level:
        children = [child for folder in level for child in sorted(folder.iterdir())]
        yield from (entry(c, str(c.relative_to(top))) for c in children if not c.is_dir())
        if adapters := [child.parent for child in children if child.name == CONFIG]:
            for path in filter(os.path.lexists, (adapters[0] / name for name in IN_SUBFOLDERS)):
                yield entry(path, str(path.relative_to(top)))
            for name in reported_below(adapters[0]):
                yield Entry(str(adapters[0].relative_to(top) / name), 0, None)
            return
        level = [c for c in children if c.is_dir() and not c.is_symlink() and c.name != ".git"]


def _list_hub(source: Source, scratch: Scratch) -> Iterator[Entry]:
    from huggingface_hub import HfApi

    if not (match := _HUB.fullmatch(source.location)):
        raise Refusal("invalid_adapter", "A hub source is hf://org/repo[@revision][/subfolder].")
    repository, revision, subfolder = match.groups()
    prefix = f"{subfolder.strip('/')}/" if subfolder else ""
    hub = HfApi()
    info = hub.model_info(repository, revision=revision, files_metadata=True, timeout=30)

    def download(name: str, target: Path) -> None:
        folder = scratch.folder("hub")
        os.replace(
            hub.hf_hub_download(repository, name, revision=info.sha, local_dir=folder), target
        )

    for file in info.siblings or ():
        if file.rfilename.startswith(prefix):
            yield Entry(
                file.rfilename[len(prefix) :], file.size or 0, partial(download, file.rfilename)
            )


def _list_s3(source: Source, scratch: Scratch) -> Iterator[Entry]:
    import fsspec

    s3 = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    top = source.location.removeprefix("s3://").rstrip("/")
    for path, info in s3.find(top, detail=True).items():
        if not path.endswith("/"):
            name = path.removeprefix(f"{top}/") if path != top else path.rpartition("/")[2]
            opener = partial(s3.open, path, "rb")
            yield Entry(name, info["size"], partial(copy_stream, opener, info["size"]))
