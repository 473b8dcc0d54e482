"""A backup: a folder or URL laid out like a store, with the uploads and the catalogue.

backup.json        written last: the format, the ids, and the checksum of the catalogue
catalogue.jsonl    records, tenants, usage and audit trails
adapters/…         the uploads. Packed forms are made again from them
"""

import asyncio
import hashlib
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lorafleet.registry import limits
from lorafleet.registry.adapter.config import CONFIG
from lorafleet.registry.documents import read_object
from lorafleet.registry.errors import Refusal, SetupError
from lorafleet.registry.management.dump import dump, is_blank, load, used_keys
from lorafleet.registry.planning.planner import upload_digest
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.file_leases import EVERYTHING, renewing
from lorafleet.registry.storage.store import Store, adapter_key

FORMAT = 1
_INDEX, _CATALOGUE = "backup.json", "catalogue.jsonl"
_LEASE_SECONDS = 30.0
_COPIES_AT_ONCE = 4


class Index(msgspec.Struct):
    """This is backup.json. It is written last, so a backup that has one is whole."""

    format: int
    id: str
    base: str
    created: int
    catalogue_sha256: str


@dataclass(frozen=True)
class Copied:
    """Says how many uploads a backup or restore copied, and which versions had no sound files."""

    uploads: int
    damaged: list[str]  # TENANT's NAME@VERSION. They are in the catalogue, without files


async def back_up(catalogue: Catalogue, store: Store, target: Store) -> Copied:
    """Copies the catalogue and the uploads to `target`, which is safe beside a running server.

    Each name is saved as it was at one moment of the backup, and a file lease keeps its files.
    """
    meta = await catalogue.meta()
    if not meta or meta["id"] != store.identity():
        raise SetupError(f"Redis holds no catalogue of the store at {store.location}.")
    if target.identity() or _index(target):
        raise SetupError(f"{target.location} holds a store or a backup. Choose a new place.")
    if target.local:
        Path(target.location).mkdir(mode=0o700, parents=True, exist_ok=True)
    await catalogue.lease([EVERYTHING], _LEASE_SECONDS)
    async with renewing(lambda: catalogue.lease([EVERYTHING], _LEASE_SECONDS), 5) as renewal:
        lines = await dump(catalogue)
        copied = await _copy_uploads(used_keys(lines), store, target)
        if renewal.done():  # the file lease may have lapsed
            renewal.result()
    checksum = hashlib.sha256(lines).hexdigest()
    index = Index(FORMAT, meta["id"], meta["base"], int(time.time()), checksum)
    for name, content in ((_CATALOGUE, lines), (_INDEX, msgspec.json.encode(index))):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(content)
            target.put(Path(folder), ".")
    return copied


async def restore(source: Store, catalogue: Catalogue, store: Store) -> Copied:
    """Loads a backup into a catalogue with no adapters or tenants. If cut off, run it again."""
    if (index := _index(source)) is None:
        raise SetupError(f"{source.location} holds no finished backup.")
    lines = source.read(_CATALOGUE)
    if hashlib.sha256(lines).hexdigest() != index.catalogue_sha256:
        raise SetupError(f"{source.location}/{_CATALOGUE} is damaged.")
    resumed = await catalogue.redis.get(redis_keys.RESTORING) == index.catalogue_sha256
    if not resumed and not await is_blank(catalogue):
        raise SetupError("The catalogue has adapters or tenants. Restore into an empty one.")
    if store.identity() != index.id and not store.is_empty():
        raise SetupError(f"The store at {store.location} belongs to another catalogue.")
    if (await catalogue.meta()).get("base", index.base) != index.base:
        raise SetupError("This Redis has served other base weights than the backup's.")
    # Until the last line, the ids differ, and no server starts on half a catalogue.
    batch = catalogue.redis.pipeline().set(redis_keys.RESTORING, index.catalogue_sha256)
    await batch.delete(redis_keys.META).execute()
    with tempfile.TemporaryDirectory() as folder:
        store.set_identity(index.id, Path(folder))
    copied = await _copy_uploads(used_keys(lines), source, store)
    await load(catalogue, lines)
    await catalogue.set_meta(index.id, index.base)
    await catalogue.redis.delete(redis_keys.RESTORING)
    return copied


def _index(backup: Store) -> Index | None:
    try:
        index = msgspec.json.decode(backup.read(_INDEX), type=Index)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise SetupError(f"{backup.location}/{_INDEX} is damaged: {error}.") from error
    if index.format != FORMAT:
        raise SetupError(f"The backup has format {index.format}; this release reads {FORMAT}.")
    return index


async def _copy_uploads(users: dict[str, list[str]], source: Store, target: Store) -> Copied:
    damaged: list[str] = []

    async def copy(keys: Iterable[str]) -> None:
        for key in keys:
            if not await asyncio.to_thread(_copy_upload, key, source, target):
                damaged.append(key)

    waiting = iter(users)
    await asyncio.gather(*(copy(waiting) for _ in range(_COPIES_AT_ONCE)))
    return Copied(len(users) - len(damaged), sorted(u for key in damaged for u in users[key]))


def _copy_upload(key: str, source: Store, target: Store) -> bool:
    """Copies one upload. It returns False if the files are missing or do not match the digest."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            source.get_upload(key, folder)
            digest = upload_digest(folder, read_object(folder / CONFIG, limits.CONFIG_BYTES))
        except (FileNotFoundError, Refusal):
            return False
        if intact := adapter_key(key.partition("/")[0], digest) == key:
            target.put_upload(folder, key)
        return intact
