"""`lorafleet tenants` manages tenants, their API keys and quotas, and shows usage and audits."""

import argparse
from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from lorafleet.cluster.commands.client import (
    REFUSED,
    Client,
    complain,
    confirm,
    run,
    subcommands,
    tenant_name,
)
from lorafleet.cluster.commands.output import answer, printable, table, when
from lorafleet.registry.errors import SetupError, brief

_Arguments = argparse.Namespace
_QUOTAS = {
    "adapters": "Names",
    "bytes": "Of all uploads kept; as 500000, 20GB or 2GiB",
    "concurrent_requests": "Requests at once",
    "tokens_per_minute": "Of prompts and output together",
    "pinned": "Adapters kept in a slot",
}
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def main(argv: Sequence[str]) -> int:
    description = "Manages tenants, with the key in LORAFLEET_ADMIN_KEY or LORAFLEET_API_KEY."
    parser, add = subcommands("tenants", description, for_tenant=False)

    for flag in (
        add("create", _create, "Make a tenant, and print its first key", "NAME"),
        add("set", _set, "Change a tenant's weight or quotas", "NAME"),
    ):
        flag("--weight", type=float, help="Its share when tenants compete")
        for quota, meaning in _QUOTAS.items():
            flag(f"--{quota.replace('_', '-')}", metavar="N|none", help=f"Quota. {meaning}")
    add("list", _list, "List tenants")
    add("show", _show, "Show a tenant's quotas, storage and keys", "NAME")
    flag = add("delete", _delete, "Delete a tenant, with its keys and adapters", "NAME")
    flag("--yes", "-y", action="store_true", help="Do not ask first")
    flag = add("add-key", _add_key, "Give a tenant another key", "NAME")
    flag("--scope", choices=("generate", "manage"), help="By default generate")
    flag("--label", help="What the key is for")
    add("rotate-key", _rotate_key, "Replace a key with a new one", "NAME", "KEY_ID")
    add("revoke-key", _revoke_key, "Revoke a key", "NAME", "KEY_ID")
    usage = add("usage", _usage, "Show requests and tokens, by day and adapter")
    usage("--start", metavar="YYYY-MM-DD", help="The first day, in UTC")
    usage("--end", metavar="YYYY-MM-DD", help="The last day")
    for flag in (usage, add("audit", _audit, "Show who changed what")):
        flag("name", nargs="?", metavar="NAME", help="By default the key's own tenant")
        flag("--generation", type=int, help="Of a deleted tenant whose name was used again")
    arguments = parser.parse_args(argv)
    return run(arguments.command, arguments, as_admin=getattr(arguments, "name", "") is not None)


def _given(arguments: _Arguments, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _terms(arguments: _Arguments) -> dict[str, Any]:
    """Returns the weight and the quotas that the flags set, as the API takes them."""
    from pydantic import ByteSize, TypeAdapter

    terms = _given(arguments, "weight")
    for quota in _QUOTAS:
        if (text := getattr(arguments, quota)) is not None:
            read = TypeAdapter(ByteSize if quota == "bytes" else int).validate_python
            try:
                terms.setdefault("quota", {})[quota] = None if text == "none" else read(text)
            except ValueError:
                flag = f"--{quota.replace('_', '-')}"
                raise SetupError(f"{flag} takes a number or none, not {brief(text)}.") from None
    return terms


def _create(client: Client, arguments: _Arguments) -> int:
    body = client.create_tenant(arguments.name, **_terms(arguments)).as_sent()
    return _new_key(arguments, body, f"Made the tenant {arguments.name}. Its key")


def _set(client: Client, arguments: _Arguments) -> int:
    if not (terms := _terms(arguments)):
        raise SetupError("Give --weight or a quota.")
    body = client.set_tenant(arguments.name, **terms).as_sent()
    return answer(arguments, body, _tenants([body]))


def _list(client: Client, arguments: _Arguments) -> int:
    tenants = [tenant.as_sent() for tenant in client.tenants()]
    return answer(arguments, {"data": tenants, "has_more": False}, _tenants(tenants))


def _tenants(tenants: list[dict[str, Any]]) -> Any:
    def row(tenant: dict[str, Any]) -> list[object]:
        quotas = [
            f"{name} {decimal(most) if name == 'bytes' else most}"
            for name, most in tenant["quota"].items()
        ]
        return [
            *(tenant["name"], f"{tenant['weight']:g}", len(tenant["keys"])),
            *(tenant["storage"]["adapters"], decimal(tenant["storage"]["bytes"])),
            ", ".join(quotas) or "none",
        ]

    headings = ("name", "weight", "keys", "adapters", "size", "quotas")
    return table(headings, map(row, tenants), "There are no tenants.")


def _show(client: Client, arguments: _Arguments) -> int:
    body = client.show_tenant(arguments.name).as_sent()
    keys = ((k["id"], k["scope"], when(k["created"]), k["label"] or "") for k in body["keys"])
    listed = table(("key id", "scope", "created", "label"), keys, "It has no stored keys.")
    return answer(arguments, body, _tenants([body]), "", listed)


def _delete(client: Client, arguments: _Arguments) -> int:
    what = f"{tenant_name(arguments.name)} and all its adapters"
    if not confirm(arguments, f"Delete {what}? This cannot be undone."):
        complain("Nothing is deleted.")
        return REFUSED
    client.delete_tenant(arguments.name)
    return answer(arguments, {"deleted": arguments.name}, f"Deleted {what}.")


def _add_key(client: Client, arguments: _Arguments) -> int:
    body = client.add_key(arguments.name, arguments.scope, arguments.label).as_sent()
    return _new_key(arguments, body, f"The {body['scope']} key {body['id']}")


def _rotate_key(client: Client, arguments: _Arguments) -> int:
    body = client.rotate_key(arguments.name, arguments.key_id).as_sent()
    return _new_key(arguments, body, f"Revoked {arguments.key_id}. The new key {body['id']}")


def _revoke_key(client: Client, arguments: _Arguments) -> int:
    client.revoke_key(arguments.name, arguments.key_id)
    return answer(arguments, {"deleted": arguments.key_id}, f"Revoked {arguments.key_id}.")


def _new_key(arguments: _Arguments, body: dict[str, Any], what: str) -> int:
    key = Text(printable(body["api_key"]), "bold")
    return answer(arguments, body, printable(f"{what} is shown only this once:"), key)


def _usage(client: Client, arguments: _Arguments) -> int:
    period = _given(arguments, "start", "end", "generation")
    body = client.usage(arguments.name, **period).as_sent()
    rows = [
        [
            row["day"],
            f"{row['adapter']}@{row['version']}" if row["adapter"] else "(base)",
            *(f"{row[count]:,}" for count in _COUNTS),
        ]
        for row in body["data"]
    ]
    rows += [["in all", "", *(f"{body[count]:,}" for count in _COUNTS)]] * bool(rows)
    headings = ("day", "model", "requests", "prompt", "cached", "completion")
    return answer(arguments, body, table(headings, rows, "There were no requests."))


def _audit(client: Client, arguments: _Arguments) -> int:
    trail = client.audit(arguments.name, generation=arguments.generation)
    events = [entry.as_sent() for entry in trail]

    def row(event: dict[str, Any]) -> list[object]:
        rest = {k: v for k, v in event.items() if k not in ("id", "time", "actor", "action")}
        details = " ".join(f"{k}={str(v)[:19] if k == 'digest' else v}" for k, v in rest.items())
        return [when(event["time"]), event["actor"], event["action"], details]

    listed = table(("time", "actor", "action", "details"), map(row, events), "Nothing has changed.")
    return answer(arguments, {"data": events, "has_more": False}, listed)
