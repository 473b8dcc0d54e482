"""A connection to the REST API, and the errors of a call with the exit status of each."""

import json
import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any, Self

import httpx

from lorafleet.registry.errors import SetupError, brief
from lorafleet.registry.storage.record import NAME_RULE, is_name

DONE, REFUSED, WRONG_CALL, OUT_OF_REACH = range(4)
DEFAULT_URL = "http://127.0.0.1:8000"
KEY = re.compile(r"[!-~]+")
_QUICK_SECONDS = 60
_SLOW_SECONDS = 3600  # a server may take half an hour to fetch a source, and then reads it


class OutOfReach(Exception):
    """The server does not answer, or what answers is not lorafleet."""


class Declined(Exception):
    """The server answered with one of the API's errors, whose JSON is in `body`."""

    def __init__(self, status: int, body: dict[str, Any]) -> None:
        self.status, self.body = status, body
        self.code, self.message = str(body["error"]["code"]), str(body["error"]["message"])
        super().__init__(self.message)

    @property
    def exit_status(self) -> int:
        if self.status in (502, 503, 504):
            return OUT_OF_REACH
        wrong = self.status in (400, 401, 403, 404, 405) and self.code != "quota_exceeded"
        return WRONG_CALL if wrong else REFUSED


class Connection:
    """A connection to one deployment with one API key. The admin may act for `tenant`."""

    def __init__(
        self, url: str | None = None, key: str | None = None, tenant: str | None = None
    ) -> None:
        self.url = (url or os.environ.get("LORAFLEET_URL") or DEFAULT_URL).strip().rstrip("/")
        self.url = self.url.removesuffix("/v1")  # as an OpenAI client is given it
        if "://" not in self.url:
            self.url = f"http://{self.url}"
        self.key_advice = ""  # what to tell a user whose API key does not do
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if key and not KEY.fullmatch(key):
            raise SetupError("The key holds a space, or a character that is not ASCII.")
        if tenant is not None:
            headers["X-Lorafleet-Tenant"] = tenant_name(tenant)
        try:
            self._http = httpx.Client(base_url=self.url, headers=headers)
        except httpx.InvalidURL as error:
            raise SetupError(f"{brief(self.url)} is no URL: {error}.") from error
        if self._http.base_url.scheme not in ("http", "https") or not self._http.base_url.host:
            raise SetupError(f"{brief(self.url)} is no http:// or https:// URL.")
        self.url = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def send(
        self, method: str, path: str, slow: bool = False, **options: Any
    ) -> tuple[int, dict[str, Any]]:
        """Returns a success's status and body. `slow` is for calls that may fetch or plan."""
        timeout = httpx.Timeout(_SLOW_SECONDS if slow else _QUICK_SECONDS, connect=5)
        if "json" in options:  # as ASCII, since an argument may hold bytes that are no UTF-8
            try:
                options["content"] = json.dumps(options.pop("json"))
            except (TypeError, ValueError) as error:
                raise SetupError(f"Give plain strings and numbers: {error}.") from error
            options["headers"] = {"Content-Type": "application/json"}
        try:
            response = self._http.request(method, path, timeout=timeout, **options)
        except httpx.RequestError as error:
            raise self._out_of_reach(error) from error
        return self._decode(response)

    def download(self, path: str, file: IO[bytes]) -> httpx.Headers:
        """Writes a reply's body into `file` as it arrives, and returns its headers."""
        timeout = httpx.Timeout(_SLOW_SECONDS, connect=5)
        try:
            with self._http.stream("GET", path, timeout=timeout) as response:
                if not response.is_success:
                    response.read()
                    self._decode(response)
                file.writelines(response.iter_bytes())
        except httpx.RequestError as error:
            raise self._out_of_reach(error) from error
        return response.headers

    def _out_of_reach(self, error: httpx.RequestError) -> OutOfReach:
        return OutOfReach(f"{self.url} is out of reach: {str(error) or type(error).__name__}")

    def _decode(self, response: httpx.Response) -> tuple[int, dict[str, Any]]:
        status = response.status_code
        try:
            body = {} if status == 204 else response.json()
            if response.is_success and isinstance(body, dict):
                return status, body
            raise Declined(status, body)
        except (ValueError, KeyError, TypeError):
            raise OutOfReach(
                f"{self.url} does not answer as lorafleet does: {status} {brief(response.text)}"
            ) from None

    def call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        return self.send(method, path, **options)[1]

    def pages(self, path: str, cursor: str = "name", **query: Any) -> Iterator[dict[str, Any]]:
        """Yields every entry of a paged list. `cursor` is the field that `after` refers to."""
        query["limit"] = 1000
        while True:
            page = self._having(self.call("GET", path, params=query), "data", "has_more")
            yield from page["data"]
            if not page["has_more"] or not page["data"]:
                return
            query["after"] = page["data"][-1][cursor]

    def explain(self, error: Declined) -> str:
        """Returns an error's message for a terminal, with advice if the API key is at fault."""
        at_fault = error.code in ("invalid_api_key", "insufficient_scope") and self.key_advice
        return f"{error.message}{f' {at_fault}' if at_fault else ''} ({error.code})"

    @cached_property
    def deployment(self) -> dict[str, Any]:
        return self._having(self.call("GET", "/v1/deployment"), "adapter_files")

    def _having(self, body: dict[str, Any], *fields: str) -> dict[str, Any]:
        """A wrong URL may lead to a service that answers any path with JSON of its own."""
        if not body.keys() >= {*fields}:
            raise OutOfReach(f"{self.url} does not answer as lorafleet does: {brief(body)}")
        return body


def adapter_path(reference: str, versioned: bool = True) -> str:
    """Returns the URL path of NAME or NAME@VERSION.

    The name is checked here, since `a/../b` or `a?b` in a URL would reach another adapter.
    """
    name, at, version = reference.partition("@")
    if not is_name(name) or (at and not versioned):
        raise SetupError(f"{brief(reference)} is no adapter name. {NAME_RULE}")
    if at and not re.fullmatch(r"[0-9]+", version):
        raise SetupError(f"{brief(reference)} must be NAME or NAME@VERSION, with a number.")
    return f"/v1/adapters/{reference}"


def tenant_name(text: str) -> str:
    """Returns the text if it can be a tenant's name, and so is safe in a path or a header."""
    if not is_name(text) or "/" in text:
        raise SetupError(f"{brief(text)} is no tenant's name.")
    return text
