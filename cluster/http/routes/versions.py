"""The routes that judge an adapter's versions, and give their files back."""

import tarfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

from fastapi import Request
from pydantic import Field
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from lorafleet.cluster.accounting.version_stats import MINUTES
from lorafleet.cluster.common.turns import wait_in_thread
from lorafleet.cluster.http.middleware.auth import actor_of, fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_query
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.routes.adapters import Reference
from lorafleet.cluster.http.spec.error_codes import NO_ADAPTER
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.spec.responses import Listing, VersionStats
from lorafleet.cluster.params.fields import Body
from lorafleet.registry.adapter.file_names import IN_SUBFOLDERS
from lorafleet.registry.limits import MIB
from lorafleet.registry.management.versions import copy_out
from lorafleet.registry.storage import change_feed
from lorafleet.registry.storage.record_patch import NOT_FOUND
from lorafleet.registry.storage.store import adapter_key

routes = Routes("Adapters")
TAR = "application/x-tar"


class Period(Body):
    """The query of an adapter's statistics."""

    minutes: int = Field(60, ge=1, le=MINUTES, description="How many, with the one under way.")


@routes.add(
    "GET /v1/adapters/{name:path}:stats", "generate", {200: Listing[VersionStats]}, NO_ADAPTER
)
@takes(query=Period)
async def stats(request: Request, reference: Reference) -> Response:
    """Compare an adapter's versions.

    The calls, errors and latencies of each, or of `NAME@VERSION`, on all routers.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    period = read_query(request, Period)
    name, record, number = await fleet.find(tenant, reference, NOT_FOUND)
    numbers = [number] if number else record.versions
    keys = {n: adapter_key(tenant, record.versions[n].digest) for n in numbers}
    return await json_reply({"data": await fleet.stats.read(name, keys, period.minutes)})


@routes.add(
    "GET /v1/adapters/{name:path}:download", "manage", {200: TAR}, NO_ADAPTER | {507: "no_space"}
)
@takes(query=Body)
async def download(request: Request, reference: Reference) -> Response:
    """Download a version.

    A tar of the files of `NAME@VERSION`, or of the version with most traffic, as they were
    registered. It registers to the same digest.
    """
    fleet, tenant = fleet_of(request), tenant_of(request, "manage")
    read_query(request, Body)
    name, record, number = await fleet.find(tenant, reference, NOT_FOUND)
    number = number or record.default_version
    version, registry = record.versions[number], fleet.registry
    headers = {
        "X-Lorafleet-Adapter": f"{name}@{number}",
        "Content-Disposition": f'attachment; filename="{name.replace("/", "-")}-{number}.tar"',
    }

    class Download(Response):
        """It has a scratch folder for as long as it is being sent."""

        async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
            async with AsyncExitStack() as sending:
                with ExitStack() as stack:  # the version may be deleted while this waits its turn
                    fleet.lease_files(adapter_key(tenant, version.digest), stack)
                    space = await sending.enter_async_context(registry.download_space(tenant))
                    folder = await copy_out(registry, tenant, version, space)
                entry, deed = registry.catalogue.redis.pipeline(), (actor_of(request), "download")
                facts = {"adapter": name, "version": number}
                change_feed.audit(entry, tenant, change_feed.AuditedAction(*deed), facts)
                await entry.execute()

                async def work(stack: ExitStack) -> Response:
                    return StreamingResponse(_tar(folder, version.created), 200, headers, TAR)

                await CancelOnDisconnect(work)(scope, receive, send)

    return Download()


async def _tar(folder: Path, created: int) -> AsyncIterator[bytes]:
    """Yields an archive of the folder's files, each where its own library looks for it."""
    places = {stored: place for place, stored in IN_SUBFOLDERS.items()}
    for path in sorted(folder.iterdir()):
        member = tarfile.TarInfo(places.get(path.name, path.name))
        member.size, member.mtime = path.stat().st_size, created
        yield member.tobuf()
        with path.open("rb") as file:
            while block := await wait_in_thread(file.read, MIB):
                yield block
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
