"""What the commands that call a server share: their flags, their keys, and their exit statuses."""

import argparse
import json
import os
import sys
from collections.abc import Callable

from lorafleet.cluster.client import Client as Client
from lorafleet.cluster.client import connection
from lorafleet.cluster.client.connection import DEFAULT_URL as DEFAULT_URL
from lorafleet.cluster.client.connection import DONE as DONE
from lorafleet.cluster.client.connection import OUT_OF_REACH as OUT_OF_REACH
from lorafleet.cluster.client.connection import REFUSED as REFUSED
from lorafleet.cluster.client.connection import WRONG_CALL as WRONG_CALL
from lorafleet.cluster.client.connection import Declined as Declined
from lorafleet.cluster.client.connection import OutOfReach as OutOfReach
from lorafleet.cluster.client.connection import adapter_path as adapter_path
from lorafleet.cluster.client.connection import tenant_name as tenant_name
from lorafleet.cluster.commands.output import printable
from lorafleet.registry.errors import SetupError

EXITS = "Exits with 0 if done, 1 if refused, 2 on a wrong call, 3 if the server is out of reach."
_API_KEY, _ADMIN_KEY = "LORAFLEET_API_KEY", "LORAFLEET_ADMIN_KEY"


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
    if key and not connection.KEY.fullmatch(key):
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
