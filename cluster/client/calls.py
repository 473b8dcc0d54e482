"""Each call of the REST API that manages adapters and tenants, with a typed answer."""

import contextlib
import datetime
import math
import os
import re
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, Protocol, SupportsFloat, TypeVar

from pydantic import Field, ValidationError
from rich.progress import Progress

from lorafleet.cluster.client.connection import Connection, OutOfReach, adapter_path, tenant_name
from lorafleet.cluster.client.upload import CONFIG, register
from lorafleet.cluster.http.spec import responses as api
from lorafleet.cluster.http.spec.cluster_responses import Cluster
from lorafleet.registry.errors import SetupError, brief

_Answer = TypeVar("_Answer", bound=api.Answer)
_Quota = Mapping[str, int | None]


class PeftModel(Protocol):
    """What `push` needs of a model that PEFT has wrapped."""

    @property
    def active_adapters(self) -> list[str]: ...

    def get_base_model(self) -> Any: ...

    def save_pretrained(self, save_directory: str, *, selected_adapters: list[str]) -> None: ...


class Pushed(api.Report):
    """The verdict on an adapter that was accepted."""

    created: bool = Field(False, exclude=True)
    """False for a dry run, and for content that the name had already."""


class Client(Connection):
    """Manages one deployment. A `reference` is NAME or NAME@VERSION.

    A call raises Declined if the server refuses it, OutOfReach if none answers, and SetupError if
    an argument is wrong.
    """

    def push(
        self,
        name: str,
        adapter: str | os.PathLike[str] | PeftModel,
        *,
        activate: bool | None = None,
        strict: bool = False,
        dry_run: bool = False,
        require_base: bool = False,
        keep_versions: int | None = None,
        wait: Literal["resident"] | None = None,
        progress: Progress | None = None,
    ) -> Pushed:
        """Registers a folder, an archive, a hub id, a URL, or a model's active adapter."""
        query = _wishes(activate, keep_versions, wait, strict, dry_run, require_base)
        with contextlib.ExitStack() as stack:
            if isinstance(adapter, os.PathLike):
                # A relative path could be taken for a hub id.
                adapter = os.path.abspath(os.path.expanduser(adapter))
            elif not isinstance(adapter, str):
                adapter = _saved(adapter, stack.enter_context(tempfile.TemporaryDirectory()))
            created, report = register(self, name, adapter, query, progress)
        return self._read(Pushed, report | {"created": created})

    def mix(
        self,
        name: str,
        weights: Mapping[str, float],
        *,
        activate: bool | None = None,
        strict: bool = False,
        dry_run: bool = False,
        require_base: bool = False,
        keep_versions: int | None = None,
        wait: Literal["resident"] | None = None,
    ) -> Pushed:
        """Registers the weighted sum of up to 8 plain LoRA versions, given by their references."""
        if not all(isinstance(w, SupportsFloat) and math.isfinite(w) for w in weights.values()):
            raise SetupError("A mix's weights must be finite numbers.")
        query = _wishes(activate, keep_versions, wait, strict, dry_run, require_base)
        body = {"mix": {reference: float(weight) for reference, weight in weights.items()}}
        path = adapter_path(name, versioned=False)
        status, report = self.send("PUT", path, slow=True, params=query, json=body)
        return self._read(Pushed, report | {"created": status == 201})

    def pull(self, reference: str, folder: str | os.PathLike[str]) -> str:
        """Downloads a version's files into a new or empty folder, and returns its NAME@VERSION."""
        path, target = f"{adapter_path(reference)}:download", Path(os.path.expanduser(folder))
        try:
            if target.exists() and any(target.iterdir()):
                raise SetupError(f"{brief(str(target))} is not empty. Name a new folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=target.parent) as file:
                headers = self.download(path, file)
                file.seek(0)
                with tarfile.open(fileobj=file) as archive:
                    archive.extractall(target, filter="data")
        except OSError as error:
            raise SetupError(f"Cannot write {brief(str(target))}: {error.strerror}.") from error
        except tarfile.TarError as error:
            raise OutOfReach(f"{self.url} sent no adapter's archive: {error}") from error
        return headers["X-Lorafleet-Adapter"]

    def adapters(self) -> list[api.Entry]:
        return [self._read(api.Entry, entry) for entry in self.pages("/v1/adapters")]

    def show(self, reference: str) -> api.Adapter:
        return self._ask(api.Adapter, "GET", adapter_path(reference), slow=True)

    def stats(self, reference: str, minutes: int = 60) -> list[api.VersionStats]:
        path, query = f"{adapter_path(reference)}:stats", {"minutes": minutes}
        return self._ask(api.Listing[api.VersionStats], "GET", path, params=query).data

    def verify(self, reference: str, prompt: str | None = None) -> api.Verified:
        path = f"{adapter_path(reference)}:verify"
        return self._ask(api.Verified, "POST", path, slow=True, json={"prompt": prompt})

    def rollback(self, reference: str) -> api.Entry:
        return self._ask(api.Entry, "POST", f"{adapter_path(reference)}:rollback", slow=True)

    def set(
        self,
        reference: str,
        *,
        traffic: Mapping[int, int] | None = None,
        pinned: bool | None = None,
        keep_versions: int | EllipsisType | None = ...,
        accept_coverage: bool | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> api.Entry:
        """Changes a name, or with the last two a version. A `keep_versions` of None keeps all."""
        body = _given(traffic=_plain(traffic), pinned=pinned, accept_coverage=accept_coverage)
        body |= _given(metadata=_plain(metadata))
        body |= {} if keep_versions is ... else {"keep_versions": keep_versions}
        return self._ask(api.Entry, "PATCH", adapter_path(reference), slow=True, json=body)

    def delete(self, reference: str) -> None:
        self.call("DELETE", adapter_path(reference))

    def usage(
        self,
        tenant: str | None = None,
        *,
        start: datetime.date | str | None = None,
        end: datetime.date | str | None = None,
        generation: int | None = None,
    ) -> api.Usage:
        """Returns the usage of the key's own tenant, or for the admin that of `tenant`."""
        query = _given(start=start and str(start), end=end and str(end), generation=generation)
        return self._ask(api.Usage, "GET", f"{_root(tenant)}/usage", params=query)

    def audit(
        self, tenant: str | None = None, *, generation: int | None = None
    ) -> list[api.Change]:
        trail = self.pages(f"{_root(tenant)}/audit", "id", **_given(generation=generation))
        return [self._read(api.Change, entry) for entry in trail]

    def status(self) -> Cluster:
        """Returns the operator's view of the cluster. It raises nothing for one that is unwell."""
        return self._ask(Cluster, "GET", "/admin/cluster")

    def create_tenant(
        self, name: str, *, weight: float | None = None, quota: _Quota | None = None
    ) -> api.TenantWithSecret:
        body = _given(name=name, weight=weight, quota=_plain(quota))
        return self._ask(api.TenantWithSecret, "POST", "/admin/tenants", json=body)

    def set_tenant(
        self, name: str, *, weight: float | None = None, quota: _Quota | None = None
    ) -> api.Tenant:
        """Changes the weight, and the limits that `quota` names. A limit of None is lifted."""
        body = _given(weight=weight, quota=_plain(quota))
        return self._ask(api.Tenant, "PATCH", _root(name), json=body)

    def tenants(self) -> list[api.Tenant]:
        return [self._read(api.Tenant, tenant) for tenant in self.pages("/admin/tenants")]

    def show_tenant(self, name: str) -> api.Tenant:
        return self._ask(api.Tenant, "GET", _root(name))

    def delete_tenant(self, name: str) -> None:
        self.call("DELETE", _root(name), slow=True)

    def add_key(
        self,
        tenant: str,
        scope: Literal["generate", "manage"] | None = None,
        label: str | None = None,
    ) -> api.KeyWithSecret:
        body = _given(scope=scope, label=label)
        return self._ask(api.KeyWithSecret, "POST", f"{_root(tenant)}/keys", json=body)

    def rotate_key(self, tenant: str, key_id: str) -> api.KeyWithSecret:
        return self._ask(api.KeyWithSecret, "POST", f"{_key_path(tenant, key_id)}:rotate")

    def revoke_key(self, tenant: str, key_id: str) -> None:
        self.call("DELETE", _key_path(tenant, key_id))

    def _ask(self, shape: type[_Answer], method: str, path: str, **options: Any) -> _Answer:
        return self._read(shape, self.call(method, path, **options))

    def _read(self, shape: type[_Answer], body: dict[str, Any]) -> _Answer:
        """Fields that a later server has added are kept."""
        try:
            return shape.model_validate(body, extra="allow")
        except ValidationError as error:
            raise OutOfReach(f"{self.url} does not answer as lorafleet does: {error}") from None


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _wishes(
    activate: bool | None,
    keep_versions: int | None,
    wait: str | None,
    strict: bool,
    dry_run: bool,
    require_base: bool,
) -> dict[str, Any]:
    """Returns the query of a registration, with only what was asked for."""
    asked = {"strict": strict, "dry_run": dry_run, "require_base": require_base, "wait": wait}
    query = {key: value for key, value in asked.items() if value}
    return query | _given(activate=activate, keep_versions=keep_versions)


def _plain(mapping: Mapping[Any, Any] | None) -> dict[Any, Any] | None:
    return None if mapping is None else dict(mapping)


def _root(tenant: str | None) -> str:
    return "/v1" if tenant is None else f"/admin/tenants/{tenant_name(tenant)}"


def _key_path(tenant: str, key_id: str) -> str:
    if not (key_id.isascii() and re.sub("[-_]", "", key_id).isalnum()):
        raise SetupError("That is no key's id. `lorafleet tenants show NAME` lists them.")
    return f"{_root(tenant)}/keys/{key_id}"


def _saved(model: PeftModel, folder: str) -> str:
    if not hasattr(model, "get_base_model"):  # any other would write all of the base's weights
        raise SetupError(f"push takes a path or a PeftModel, and not a {type(model).__name__}.")
    if len(active := list(model.active_adapters)) != 1:
        raise SetupError(f"The model has the active adapters {active}. Choose one by set_adapter.")
    model.save_pretrained(folder, selected_adapters=active)
    if hasattr(trained := model.get_base_model(), "score"):
        # PEFT leaves out a classifier's labels, its kind of problem and its pad token.
        trained.config.save_pretrained(next(Path(folder).rglob(CONFIG)).parent)
    return folder
