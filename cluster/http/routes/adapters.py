"""The routes under /v1/adapters, which register, show, change, roll back and delete adapters."""

import contextlib
import json
from typing import Annotated, Any, Literal, Self

from fastapi import Path, Request
from msgspec import UNSET, Raw
from pydantic import BaseModel, ConfigDict, Field, model_validator
from redis import RedisError
from starlette.responses import Response

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.http.middleware.auth import actor_of, fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json, read_query
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.middleware.multipart import receive_parts
from lorafleet.cluster.http.routes import adapter_views as views
from lorafleet.cluster.http.spec.error_codes import (
    CHANGING,
    NO_ADAPTER,
    REGISTERING,
    ROLLING_BACK,
    WAITING,
)
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.spec.responses import Adapter, Entry, Page, Report
from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.cluster.serving.warm_up import make_resident
from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal, StoreAway, StoreDamage, brief
from lorafleet.registry.management import remedies, versions
from lorafleet.registry.management.intake import refused_plan
from lorafleet.registry.management.mixes import Term, plan_mix
from lorafleet.registry.planning.plan import Plan
from lorafleet.registry.planning.report import report
from lorafleet.registry.storage.record import NAME_RULE, Record, is_name
from lorafleet.registry.storage.record_patch import NOT_FOUND, RecordPatch, no_adapter
from lorafleet.registry.storage.store import adapter_key, is_full
from lorafleet.registry.storage.tenant_record import name_of
from lorafleet.registry.uploads.scratch import Scratch
from lorafleet.registry.uploads.sources import Source, UploadedFiles, keep_out_of, resolve

routes = Routes("Adapters")
_OF_A_VERSION = ("accept_coverage", "metadata")

Reference = Annotated[str, Path(alias="name")]  # NAME or NAME@VERSION
_Number = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,14}$")]
_Weight = Annotated[int, Field(ge=0, le=1_000_000, strict=True)]
_Text = Annotated[str, Field(max_length=1024)]
_MixWeight = Annotated[float, Field(ge=-1e6, le=1e6, strict=True)]


SourceText = Annotated[str, Field(max_length=4096)]  # a path or a URL


class Registration(Body):
    """The query of a registration."""

    dry_run: bool = Field(False, description="Give the verdict, and store nothing.")
    strict: bool = Field(False, description="Refuse an adapter that is partial or has no effect.")
    activate: bool | None = Field(
        None,
        description="Give it all traffic, or none. By default it gets all, unless it is partial or "
        "has no effect and would displace a full version.",
    )
    keep_versions: int | None = Field(
        None, ge=1, le=1_000_000, description="Set the name's `keep_versions` too."
    )
    require_base: bool = Field(False, description="Refuse it if its config names another base.")
    wait: Literal["resident"] | None = Field(None, description="Answer once a pipeline holds it.")


class SourceBody(Body):
    """An adapter for the server to fetch, from its own disk, a bucket or a hub."""

    source: SourceText


class RegistrationBody(Body):
    """A `source` for the server to fetch, or a `mix` of stored versions with their weights."""

    source: SourceText | None = None
    mix: dict[_Text, _MixWeight] | None = Field(None, min_length=1, max_length=limits.MIXED)

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.source is None) == (self.mix is None):
            raise ValueError("give either source or mix")
        return self


class Patch(BaseModel):
    """Changes to an adapter.

    For `NAME`: `traffic` gives versions their weights, and a null `keep_versions` keeps all
    versions. For `NAME@VERSION`: `accept_coverage` serves it without the modules that today's flags
    leave out, and `metadata` replaces its owner's notes on it.
    """

    model_config = ConfigDict(extra="forbid")

    traffic: dict[_Number, _Weight] | None = None
    pinned: bool | None = Field(None, strict=True)
    keep_versions: int | None = Field(None, ge=1, le=1_000_000, strict=True)
    accept_coverage: bool | None = Field(None, strict=True)
    metadata: dict[_Text, _Text] | None = Field(None, max_length=32)


class Paging(Body):
    """The query of a listing that is ordered by name."""

    limit: int = Field(100, ge=1, le=1000, description="The most entries in a page.")
    after: str = Field("", description="The last name of the page before.")


def check_name(fleet: FleetContext, name: str) -> None:
    """Refuses a name that is malformed, or that calls could not tell from the base model's."""
    if not is_name(name):
        raise ApiError(
            400, "invalid_name", f"{brief(name)} is no adapter name. {NAME_RULE}", "name"
        )
    if name in fleet.settings.base_names:
        raise ApiError(400, "invalid_name", f"{name} is the base model's name.", "name")


def source_for(fleet: FleetContext, tenant: str, text: str) -> Source:
    """Returns the source that `text` names, if this tenant may read from there.

    A server with keys allows only its --adapter-root folders, and never its own store or scratch
    space, which hold other tenants' files.
    """
    settings = fleet.settings
    if not settings.has_key:
        return resolve(text)
    roots = [root.replace("{tenant}", name_of(tenant)) for root in settings.adapter_root]
    private = [fleet.registry.store.location, str(fleet.registry.scratch_root)]
    return keep_out_of(private, resolve(text, roots))


@routes.add(
    "PUT /v1/adapters/{name:path}",
    "manage",
    {201: Report, 200: Report},
    REGISTERING | WAITING | NO_ADAPTER,
)
@takes(
    RegistrationBody, query=Registration, example={"source": "/adapters/support"}, takes_files=True
)
async def register(request: Request, name: str) -> Response:
    """Register an adapter.

    Send a PEFT folder's files, one zip or tar of it, a `source` for the server to fetch, or a `mix`
    such as `{"a@1": 0.7, "b": -0.3}`. 201 is a new version; 200 is a dry run, or content that the
    name has already. A refusal stores nothing, and carries the report as `error.report`.
    """
    fleet, tenant = fleet_of(request), tenant_of(request, "manage")
    check_name(fleet, name)
    query, registry = read_query(request, Registration), fleet.registry
    await fleet.mirror.catch_up()  # with Redis away, say so before gigabytes are sent
    async with registry.workspace(tenant) as space:
        try:
            plan = await _plan(request, fleet, tenant, space, pack=not query.dry_run)
        except Refusal as refusal:
            plan = refused_plan(refusal)
        wishes = query.model_dump(exclude={"wait"})
        outcome = await registry.register(
            tenant, name, plan, space, **wishes, actor=actor_of(request)
        )
    body = report(outcome.plan, fleet.deployment, name, outcome.version, outcome.active)
    if verdict := outcome.refusal:
        raise ApiError(verdict.status, verdict.code, verdict.message, report=body)
    if outcome.objection:
        body["refused"] = views.notice(outcome.objection)
    elif query.wait and not query.dry_run:
        await _wait_for_slot(fleet, tenant, f"{name}@{outcome.version}", body)
    return await _json(body, 201 if outcome.created else 200)


async def _wait_for_slot(
    fleet: FleetContext, tenant: str, reference: str, body: dict[str, Any]
) -> None:
    try:
        await make_resident(fleet, tenant, reference)
    except ApiError as error:
        message = f"{reference} is registered, but no pipeline holds it. {error}"
        raise ApiError(error.status, error.code, message, "wait", body) from error


async def _plan(
    request: Request, fleet: FleetContext, tenant: str, space: Scratch, pack: bool
) -> Plan:
    """Plans the files of a multipart body, or the source or mix that a JSON body names."""
    source: Source | UploadedFiles
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        try:
            source = await receive_parts(request, space)
        except OSError as error:
            if is_full(error):
                raise Refusal("no_space", "The server's disk is full. Try again later.") from error
            raise
    elif (body := await read_json(request, RegistrationBody)).mix:
        with contextlib.ExitStack() as stack:
            terms = await _terms(fleet, tenant, body.mix, stack)
            return await plan_mix(fleet.registry, tenant, terms, space, pack)
    else:
        source = source_for(fleet, tenant, body.source or "")
    return await fleet.registry.inspect(source, space, pack, tenant)


async def _terms(
    fleet: FleetContext, tenant: str, mix: dict[str, float], stack: contextlib.ExitStack
) -> list[Term]:
    """Finds a mix's versions, and leases their files. A bare name is the one with most traffic."""
    terms: dict[str, Term] = {}
    for given, weight in mix.items():
        name, record, number = await fleet.find(tenant, given, NOT_FOUND)
        number = number or record.default_version
        if (reference := f"{name}@{number}") in terms:
            raise ApiError(400, "invalid_request", f"The mix has {reference} twice.", "mix")
        terms[reference] = Term(reference, record.versions[number], weight)
        fleet.lease_files(adapter_key(tenant, record.versions[number].digest), stack)
    return [*terms.values()]


@routes.add("GET /v1/adapters", "generate", {200: Page[Entry]})
@takes(query=Paging)
async def list_adapters(request: Request) -> Response:
    """List adapters.

    By name, with those that have no traffic, and with `refused` on those that today's flags bar.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    paging = read_query(request, Paging)
    async with fleet.mirror.patience():
        page = await fleet.registry.catalogue.page(tenant, paging.after, paging.limit + 1)
    listed = {name: r for name, r in list(page.items())[: paging.limit] if r.versions}
    data = await views.entries(fleet, tenant, listed)
    return await json_reply({"data": iter(data), "has_more": len(page) > paging.limit})


@routes.add("GET /v1/adapters/{name:path}", "generate", {200: Adapter}, NO_ADAPTER)
async def show(request: Request, reference: Reference) -> Response:
    """Show an adapter.

    The report of `NAME@VERSION` or of the version with most traffic, with the name's versions and
    where it is resident.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    return await _json(
        await views.shown(fleet, tenant, *await fleet.find(tenant, reference, NOT_FOUND))
    )


@routes.add(
    "PATCH /v1/adapters/{name:path}", "manage", {200: [Adapter, Entry]}, NO_ADAPTER | CHANGING
)
@takes(Patch, example={"traffic": {"1": 90, "2": 10}})
async def change(request: Request, name: str) -> Response:
    """Move traffic, pin, or limit versions.

    New requests on every router see the change once it has returned. For `NAME@VERSION` it takes
    only `metadata`, and `accept_coverage`, which serves a version that today's flags made partial.
    """
    fleet, tenant = fleet_of(request), tenant_of(request, "manage")
    read_query(request, Body)
    if not is_name(name.partition("@")[0]):
        raise no_adapter(name)
    body, traffic = await read_json(request, Patch), None
    if "@" in name:
        return await _change_version(request, tenant, name, body)
    for field in _OF_A_VERSION:
        if getattr(body, field) is not None:
            message = f"{field} is for one version. Send this to {name}@VERSION."
            raise ApiError(400, "invalid_request", message, field)
    if body.traffic is not None:
        traffic = {int(number): weight for number, weight in body.traffic.items()}
        if not any(traffic.values()):
            message = "traffic must give some version a weight above 0."
            raise ApiError(400, "invalid_request", message, "traffic")
    keep = body.keep_versions if "keep_versions" in body.model_fields_set else UNSET
    await fleet.mirror.catch_up()
    patch = RecordPatch(traffic, body.pinned, keep)
    record = await fleet.registry.amend(tenant, name, patch, actor_of(request))
    return await _changed(fleet, tenant, name, record)


async def _change_version(request: Request, tenant: str, reference: str, body: Patch) -> Response:
    fleet = fleet_of(request)
    if not body.model_fields_set or body.model_fields_set.difference(_OF_A_VERSION):
        message = "NAME@VERSION takes only accept_coverage and metadata. Send the rest to NAME."
        raise ApiError(400, "invalid_name", message, "name")
    await fleet.mirror.catch_up()
    name, _, number = await fleet.find(tenant, reference, NOT_FOUND)
    assert number is not None
    wishes = bool(body.accept_coverage), body.metadata
    record = await versions.amend_version(
        fleet.registry, tenant, name, number, actor_of(request), *wishes
    )
    return await _changed(fleet, tenant, name, record, number)


@routes.add(
    "POST /v1/adapters/{name:path}:rollback", "manage", {200: [Adapter, Entry]}, ROLLING_BACK
)
@takes(Body, query=Body)
async def roll_back(request: Request, reference: Reference) -> Response:
    """Roll back.

    Ends a canary in favour of the version that had all traffic before it. Otherwise gives all
    traffic to the version that had it before the one in service, and was not itself rolled back.
    `NAME@VERSION` names the version to go to.
    """
    fleet, tenant = fleet_of(request), tenant_of(request, "manage")
    read_query(request, Body)
    await read_json(request, Body)  # {"version": 2} must not roll back to some other version
    await fleet.mirror.catch_up()
    name, _, number = await fleet.find(tenant, reference, NOT_FOUND)
    record = await remedies.roll_back(fleet.registry, tenant, name, number, actor_of(request))
    return await _changed(fleet, tenant, name, record)


async def _changed(
    fleet: FleetContext, tenant: str, name: str, record: Record, number: int | None = None
) -> Response:
    """Answers a change that is committed, and so succeeds even if Redis or the store now fails."""
    with contextlib.suppress(RedisError):  # a periodic task pins too
        await fleet.keep_pinned()
    try:
        return await _json(await views.shown(fleet, tenant, name, record, number))
    except (StoreDamage, StoreAway, Refusal):  # a GET says what ails the files
        return await _json(await views.entry_of(fleet, tenant, name, record))


@routes.add(
    "DELETE /v1/adapters/{name:path}", "manage", {204: None}, NO_ADAPTER | {409: "version_in_use"}
)
@takes(query=Body)
async def delete(request: Request, reference: Reference) -> Response:
    """Delete an adapter or a version.

    `NAME@VERSION` deletes one version. Running requests finish first.
    """
    fleet, tenant = fleet_of(request), tenant_of(request, "manage")
    read_query(request, Body)  # `?version=2` must not delete every version
    await fleet.mirror.catch_up()
    name, _, number = await fleet.find(tenant, reference, NOT_FOUND)
    await fleet.registry.delete(tenant, name, number, actor_of(request))
    return Response(status_code=204)


async def _json(body: dict[str, Any], status: int = 200) -> Response:
    """A report may quote text that UTF-8 cannot carry, so all but the versions go as ASCII."""
    fields = {k: v if k == "versions" else Raw(json.dumps(v)) for k, v in body.items()}
    return await json_reply(fields, status)
