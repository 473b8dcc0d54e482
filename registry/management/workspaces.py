"""A push needs a scratch folder and a turn in a sandbox. Each tenant gets only a few at once."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from lorafleet.registry.management.isolation import Queues, in_own_thread
from lorafleet.registry.storage import redis_client
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.tenant_record import DEFAULT_TENANT
from lorafleet.registry.uploads.scratch import Scratch, scratch
from lorafleet.registry.uploads.sources import Source, UploadedFiles

_UPLOADS_AT_ONCE = 2  # of one tenant: the next arrives while one is checked
_INSPECTIONS_AT_ONCE = 12  # of all tenants, since each may take a process of 250 MB


class Workspaces:
    """Hands out one router's scratch folders and turns. The operator's own tenant gets more."""

    def __init__(self, root: Path, catalogue: Catalogue) -> None:
        self._root, self._catalogue, self._queues = root, catalogue, Queues()

    @contextlib.asynccontextmanager
    async def folder(self, limit: int | None = None) -> AsyncIterator[Scratch]:
        """Yields a scratch folder at once, for the server's own work."""
        stack, job = contextlib.ExitStack(), scratch(self._root, limit=limit)
        try:
            yield await in_own_thread(stack.enter_context, job)
        finally:
            await in_own_thread(stack.close)  # removing gigabytes takes a while

    @contextlib.asynccontextmanager
    async def for_upload(self, tenant: str) -> AsyncIterator[Scratch]:
        """Yields a scratch folder in the tenant's turn, with as much room as its quota warrants.

        Inside it a slow Redis is waited for, since a 503 would cost the whole upload.
        """
        turn = self._queues.of("uploads", tenant, at_once=_UPLOADS_AT_ONCE)
        async with (
            contextlib.nullcontext() if tenant == DEFAULT_TENANT else turn,
            self.folder(await self._catalogue.upload_room(tenant)) as space,
        ):
            with redis_client.waiting():
                yield space

    @contextlib.asynccontextmanager
    async def for_download(self, tenant: str) -> AsyncIterator[Scratch]:
        """Yields a scratch folder in a queue that no push waits in, since a reader may stall."""
        turn = self._queues.of("downloads", tenant, at_once=_UPLOADS_AT_ONCE)
        async with (
            contextlib.nullcontext() if tenant == DEFAULT_TENANT else turn,
            self.folder() as space,
        ):
            yield space

    @contextlib.asynccontextmanager
    async def turn(self, tenant: str, source: Source | UploadedFiles) -> AsyncIterator[None]:
        """Waits until the tenant may use a sandbox. The operator's downloads queue apart."""
        if tenant != DEFAULT_TENANT:
            own = self._queues.of("inspections", tenant)
        else:
            remote = isinstance(source, Source) and "://" in source.location
            own = self._queues.of("the operator's", remote, at_once=3 if remote else 2)
        async with own, self._queues.of("inspections", at_once=_INSPECTIONS_AT_ONCE):
            yield
