"""What an owner does with one stored version, beside serving it: describe it, or take it back."""

from pathlib import Path
from typing import Any

from lorafleet.registry import limits
from lorafleet.registry.adapter.file_names import CONFIG
from lorafleet.registry.documents import read_object
from lorafleet.registry.errors import Refusal, StoreDamage
from lorafleet.registry.management.isolation import in_own_thread
from lorafleet.registry.management.service import Registry
from lorafleet.registry.planning.planner import upload_digest
from lorafleet.registry.storage import metadata
from lorafleet.registry.storage.change_feed import AuditedAction
from lorafleet.registry.storage.record import Record, Version
from lorafleet.registry.storage.record_patch import require_version
from lorafleet.registry.storage.store import adapter_key, upload_folder
from lorafleet.registry.uploads.scratch import Scratch


async def set_metadata(
    registry: Registry, tenant: str, name: str, number: int, strings: dict[str, str], actor: str
) -> Record:
    """Replaces a version's metadata."""
    encoded, catalogue = metadata.encode(strings), registry.catalogue

    async def change(record: Record) -> Record:
        version = require_version(name, record, number)
        await metadata.check_room(catalogue.redis, tenant, len(encoded) - version.metadata_bytes)
        version.metadata_bytes = len(encoded)
        return record

    def write(transaction: Any) -> dict[str, Any]:
        metadata.write(transaction, tenant, name, number, encoded)
        return {"version": number}

    deed = AuditedAction(actor, "set_metadata")
    return await catalogue.update(tenant, name, change, deed, also=write)


async def copy_out(
    registry: Registry, tenant: str, version: Version, space: Scratch, into: str = "upload"
) -> Path:
    """Returns a folder in `space` with the version's files, once they have given its digest."""

    def copy() -> Path:
        space.reserve(version.upload_bytes)
        folder = space.folder(into)
        try:
            registry.store.get(upload_folder(adapter_key(tenant, version.digest)), folder)
            digest = upload_digest(folder, read_object(folder / CONFIG, limits.CONFIG_BYTES))
        except (FileNotFoundError, Refusal):
            digest = None
        if digest != version.digest:
            raise StoreDamage("The stored files are not as they were sent. Upload them again.")
        return folder

    return await in_own_thread(copy)
