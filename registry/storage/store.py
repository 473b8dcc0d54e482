"""The adapter store: immutable files by tenant and digest, in a folder or behind an fsspec URL.

store.json                                      the format, and the catalogue's id
adapters/TENANT/DIGEST/upload/…                 the files as they came
adapters/TENANT/DIGEST/left_out.json            a note of other files that came with them, if any
adapters/TENANT/DIGEST/packed-FINGERPRINT/…     the plan and the packed form
"""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from lorafleet.registry.adapter.file_names import NOTE
from lorafleet.registry.errors import Outage, SetupError, StoreAway
from lorafleet.registry.planning.plan import PLAN

FORMAT = 1
_MARK = "store.json"


def adapter_key(tenant: str, digest: str) -> str:
    """Returns TENANT/DIGEST, an adapter's identity in the store, in caches and in slots."""
    return f"{tenant}/{digest.removeprefix('sha256:')}"


def upload_folder(key: str) -> str:
    return f"adapters/{key}/upload"


def packed_folder(key: str, fingerprint: str) -> str:
    return f"adapters/{key}/packed-{fingerprint}"


class Store:
    """Reads and writes the store's files, by paths relative to its location.

    Its methods block. A store that cannot be reached raises StoreAway, whatever its client raised.
    """

    def __init__(self, location: str) -> None:
        self.location = location.removeprefix("file://").rstrip("/")
        self.local = "://" not in self.location

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.location,)

    @cached_property
    def _files(self) -> Any:
        import fsspec

        protocol = "file" if self.local else self.location.partition("://")[0]
        options: dict[str, Any] = {"use_listings_cache": False}
        if protocol == "s3":  # s3fs retries too, and the two multiply to minutes before a 503
            given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"total_max_attempts": 2}} | given
        try:
            return fsspec.filesystem(protocol, **options)
        except (ImportError, ValueError) as error:
            hint = " Install lorafleet[s3]." if protocol == "s3" else ""
            raise SetupError(f"--store {self.location}: {error}.{hint}") from error

    def identity(self) -> str | None:
        """Returns the id of the catalogue that the store belongs to, or None if it has none yet."""
        try:
            mark = json.loads(self.read(_MARK))
            version, identity = mark["format"], str(mark["id"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            kind = Outage if isinstance(error, OSError) else SetupError
            raise kind(f"Cannot read {self.location}/{_MARK}: {error}") from error
        if version != FORMAT:
            raise SetupError(f"The store has format {version}; this release reads {FORMAT}.")
        return identity

    def is_empty(self) -> bool:
        top = f"{self.location}/adapters"
        with _reaching():
            return not (self._files.exists(top) and self._files.find(top))

    def set_identity(self, identity: str, folder: Path) -> None:
        """Writes the catalogue's id into the store. `folder` is an empty one to work in."""
        (folder / _MARK).write_text(json.dumps({"format": FORMAT, "id": identity}))
        self.put(folder, ".")

    def open(self, path: str) -> IO[bytes]:
        with _reaching():
            file: IO[bytes] = self._files.open(f"{self.location}/{path}", "rb")
        return file

    def read(self, path: str) -> bytes:
        with _reaching():
            if self.local:
                return Path(self.location, path).read_bytes()
            content: bytes = self._files.cat_file(f"{self.location}/{path}")
        return content

    def put(self, source: Path, folder: str) -> None:
        """Moves a local folder's files in, durably.

        A plan goes last, so that whoever finds one can count on the files beside it.
        """
        target = self.location if folder == "." else f"{self.location}/{folder}"
        with _reaching(missing_ok=False):
            for file in sorted(source.iterdir(), key=lambda file: file.name == PLAN):
                self._move_in(file, f"{target}/{file.name}")

    def put_upload(self, source: Path, key: str) -> None:
        """Moves an adapter's files in, and replaces or removes the note of an earlier push.

        The note is kept outside the upload's folder, all of which the digest names.
        """
        note = f"{self.location}/adapters/{key}/{NOTE}"
        with _reaching(missing_ok=False):
            if (source / NOTE).exists():
                self._move_in(source / NOTE, note)
            else:
                with contextlib.suppress(FileNotFoundError):
                    self._files.rm_file(note)
        self.put(source, upload_folder(key))

    def get_upload(self, key: str, target: Path) -> None:
        """Copies what `put_upload` stored into the local folder `target`."""
        self.get(upload_folder(key), target)
        with contextlib.suppress(FileNotFoundError):
            (target / NOTE).write_bytes(self.read(f"adapters/{key}/{NOTE}"))

    def _move_in(self, file: Path, target: str) -> None:
        if self.local:
            _move_durably(file, Path(target))
        else:
            self._files.put_file(str(file), target)
            file.unlink()

    def get(self, folder: str, target: Path) -> None:
        """Copies the files of a stored folder into the local folder `target`."""
        with _reaching():
            for path in self.sizes(folder):
                self._files.get_file(path, str(target / path.rpartition("/")[2]))

    def sizes(self, folder: str) -> dict[str, int]:
        with _reaching():
            listed = self._files.ls(f"{self.location}/{folder}", detail=True)
        return {f["name"]: f["size"] for f in listed if not f["name"].endswith(".partial")}

    def remove(self, key: str, fingerprint: str | None = None) -> None:
        """Removes all of an adapter's files, or only its packed form under `fingerprint`.

        Plans go first, so that no plan is ever left without the files beside it.
        """
        folder = packed_folder(key, fingerprint) if fingerprint else f"adapters/{key}"
        with contextlib.suppress(FileNotFoundError), _reaching():
            paths = self._files.find(f"{self.location}/{folder}")
            for path in sorted(paths, key=lambda path: not path.endswith(f"/{PLAN}")):
                self._files.rm_file(path)
            if self.local:
                shutil.rmtree(f"{self.location}/{folder}")


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def _reaching(missing_ok: bool = True) -> Iterator[None]:
    """Turns the errors of any file system's client into StoreAway, but for absence and no room."""
    try:
        yield
    except (SetupError, StoreAway):
        raise
    except Exception as error:
        if is_full(error) or (missing_ok and isinstance(error, FileNotFoundError)):
            raise
        raise StoreAway(f"{type(error).__name__}: {error}") from error


def _move_durably(source: Path, target: Path) -> None:
    """Moves a file so that, after a crash, the target is whole or absent."""
    created = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    _sync(source)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        partial = target.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            shutil.copyfile(source, partial)
            _sync(partial)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    for entry in (target, *created):
        _sync(entry.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
