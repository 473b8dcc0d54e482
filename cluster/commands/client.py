"""The commands' client of the REST API, with the exit status that each error stands for."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import httpx

from lorafleet.cluster.commands.output import printable
from lorafleet.registry.errors import SetupError, brief
from lorafleet.registry.storage.record import NAME_RULE, is_name

DONE, REFUSED, WRONG_CALL, OUT_OF_REACH = range(4)
EXITS = "Exits with 0 if done, 1 if refused, 2 on a wrong call, 3 if the server is out of reach."
DEFAULT_URL = "http://127.0.0.1:8000"
_API_KEY, _ADMIN_KEY = "LORAFLEET_API_KEY", "LORAFLEET_ADMIN_KEY"
_KEY = re.compile(r"[!-~]+")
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


class Client:
    """A connection to one deployment with one API key. The admin may act for `tenant`."""

    def __init__(self, url: str | None, key: str | None, tenant: str | None = None) -> None:
        self.url = (url or os.environ.get("LORAFLEET_URL") or DEFAULT_URL).strip().rstrip("/")
        self.url = self.url.removesuffix("/v1")  # as an OpenAI client is given it
        if "://" not in self.url:
            self.url = f"http://{self.url}"
        self.key_advice = ""  # what to tell a user whose API key does not do
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if key and not _KEY.fullmatch(key):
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

    def close(self) -> None:
        self._http.close()

    def send(
        self, method: str, path: str, slow: bool = False, **options: Any
    ) -> tuple[int, dict[str, Any]]:
        """Returns a success's status and body. `slow` is for calls that may fetch or plan."""
        timeout = httpx.Timeout(_SLOW_SECONDS if slow else _QUICK_SECONDS, connect=5)
        if "json" in options:  # as ASCII, since an argument may hold bytes that are no UTF-8
            options["content"] = json.dumps(options.pop("json"))
            options["headers"] = {"Content-Type": "application/json"}
        try:
            response = self._http.request(method, path, timeout=timeout, **options)
        except httpx.RequestError as error:
            raise OutOfReach(
                f"{self.url} is out of reach: {str(error) or type(error).__name__}"
            ) from error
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
            page = self.call("GET", path, params=query)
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
        return self.call("GET", "/v1/deployment")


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


def subcommands(
    group: str, description: str, for_tenant: bool = True
) -> tuple[argparse.ArgumentParser, Callable[..., Callable[..., object]]]:
    """Returns the parser of `lorafleet GROUP`, and a function that adds a command to it.

    That function takes the command's name, function, summary and positional arguments, and returns
    the command's own `add_argument`.
    """
    parser = argparse.ArgumentParser(f"lorafleet {group}", description=description, epilog=EXITS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: object, summary: str, *takes: str) -> Callable[..., object]:
        own = commands.add_parser(
            name, help=summary, description=f"{summary}.", epilog=EXITS, allow_abbrev=False
        )
        own.set_defaults(command=command)
        for taken in takes:
            own.add_argument(taken.partition("[")[0].lower(), metavar=taken)
        add_connection(own, for_tenant)
        return own.add_argument

    return parser, add


def add_connection(parser: argparse.ArgumentParser, for_tenant: bool = True) -> None:
    parser.add_argument("--url", help=f"The deployment; by default LORAFLEET_URL, or {DEFAULT_URL}")
    if for_tenant:
        parser.add_argument("--tenant", help="With the admin key: the tenant to act for")
    parser.add_argument("--json", action="store_true", help="Print JSON, and nothing else")


def run(
    command: Callable[[Client, argparse.Namespace], int],
    arguments: argparse.Namespace,
    as_admin: bool = False,
) -> int:
    """Runs a command with a client, prints any error, and returns the exit status.

    API keys come from variables alone, since every user of a machine can read a command line.
    """
    tenant = getattr(arguments, "tenant", None)
    wanted = [_ADMIN_KEY, _API_KEY] if as_admin or tenant else [_API_KEY, _ADMIN_KEY]
    used = next((name for name in wanted if os.environ.get(name, "").strip()), None)
    key = os.environ[used].strip() if used else None
    if key and not _KEY.fullmatch(key):
        raise SetupError(f"The key in {used} holds a space, or a character that is not ASCII.")
    client = Client(arguments.url, key, tenant)
    client.key_advice = _key_advice(wanted[0], used)
    try:
        return command(client, arguments)
    except Declined as error:
        if arguments.json:
            print(json.dumps(error.body))
        else:
            complain(client.explain(error))
        return error.exit_status
    except OutOfReach as error:
        complain(str(error))
        return OUT_OF_REACH
    finally:
        client.close()


def _key_advice(wanted: str, used: str | None) -> str:
    """Says which variable to mend, given the one that the command wants and the one it read."""
    if used is None:
        return f"Set {wanted}."
    if used == wanted:
        return f"The key that was sent is the one in {used}."
    return f"Set {wanted}: without it, the key in {used} was sent."


def complain(message: str) -> None:
    print(f"lorafleet: {printable(message)}", file=sys.stderr)


def confirm(arguments: argparse.Namespace, question: str) -> bool:
    """Asks a yes-or-no question at a terminal. A script is not asked, and gets True."""
    if arguments.yes or arguments.json or not (sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
