"""What an owner does with one stored version, beside serving it: amend it, or take it back."""

from pathlib import Path
from typing import Any

from lorafleet.registry import limits
from lorafleet.registry.adapter.file_names import CONFIG
from lorafleet.registry.documents import read_object
from lorafleet.registry.errors import Refusal, StoreDamage
from lorafleet.registry.management.isolation import in_own_thread
from lorafleet.registry.management.remedies import accept_coverage
from lorafleet.registry.management.service import Registry
from lorafleet.registry.planning.planner import upload_digest
from lorafleet.registry.storage import metadata
from lorafleet.registry.storage.change_feed import AuditedAction, audit
from lorafleet.registry.storage.record import Record, Version
from lorafleet.registry.storage.record_patch import require_version
from lorafleet.registry.storage.store import adapter_key, upload_folder
from lorafleet.registry.uploads.scratch import Scratch


async def amend_version(
    registry: Registry,
    tenant: str,
    name: str,
    number: int,
    actor: str,
    accepts_coverage: bool = False,
    strings: dict[str, str] | None = None,
) -> Record:
    """Accepts a version's coverage if asked, and replaces its metadata with any `strings`.

    It is one write, so neither happens if the other fails. Each has its own audit entry.
    """
    encoded, catalogue = metadata.encode(strings or {}), registry.catalogue
    accepting = AuditedAction(actor, "accept_coverage")

    async def change(record: Record) -> Record:
        version = require_version(name, record, number)
        if accepts_coverage:
            await accept_coverage(registry, tenant, f"{name}@{number}", version)
        if strings is not None:
            growth, version.metadata_bytes = len(encoded) - version.metadata_bytes, len(encoded)
            await metadata.check_room(catalogue.redis, tenant, growth)
        return record

    def write(transaction: Any) -> dict[str, Any]:
        metadata.write(transaction, tenant, name, number, encoded)
        if accepts_coverage:
            audit(transaction, tenant, accepting, {"adapter": name, "version": number})
        return {"version": number}

    if strings is None:
        return await catalogue.update(tenant, name, change, accepting)
    deed = AuditedAction(actor, "set_metadata")
    return await catalogue.update(tenant, name, change, deed, also=write)


async def copy_out(
    registry: Registry,
    tenant: str,
    version: Version,
    space: Scratch,
    into: str = "upload",
    with_note: bool = False,
) -> Path:
    """Returns a folder in `space` with the version's files, once they have given its digest.

    `with_note` adds the server's own note of the files that were left out, if there is one.
    """

    def copy() -> Path:
        space.reserve(version.upload_bytes)
        folder, key = space.folder(into), adapter_key(tenant, version.digest)
        try:
            if with_note:
                registry.store.get_upload(key, folder)
            else:
                registry.store.get(upload_folder(key), folder)
            digest = upload_digest(folder, read_object(folder / CONFIG, limits.CONFIG_BYTES))
        except (FileNotFoundError, Refusal):
            digest = None
        if digest != version.digest:
            raise StoreDamage("The stored files are not as they were sent. Upload them again.")
        return folder

    return await in_own_thread(copy)
