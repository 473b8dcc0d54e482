"""`lorafleet adapters` registers, lists, verifies and changes adapters through the REST API."""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from lorafleet.cluster.client.calls import Pushed
from lorafleet.cluster.commands import import_adapters, standing
from lorafleet.cluster.commands.client import (
    REFUSED,
    Client,
    Declined,
    adapter_path,
    complain,
    confirm,
    run,
    subcommands,
)
from lorafleet.cluster.commands.output import answer, percent, printable, table, when
from lorafleet.cluster.commands.verdict_map import picture
from lorafleet.cluster.common.progress_bars import byte_bars
from lorafleet.cluster.http.spec.responses import VersionStats
from lorafleet.registry.errors import SetupError, brief

_Arguments = argparse.Namespace
_PLACES = {"slot": "in a slot", "host": "in the host cache"}


def main(argv: Sequence[str]) -> int:
    description = "Manages adapters through the REST API, with the key in LORAFLEET_API_KEY."
    parser, add = subcommands("adapters", description)

    flag = add("push", push, "Register an adapter", "NAME")
    flag("source", metavar="DIR", help="A folder or archive; or a hub id, hf:// or s3:// URL")
    _add_registration_flags(flag)
    flag = add("mix", _mix, "Store a weighted sum of plain LoRA versions", "NAME")
    flag("weights", nargs="+", metavar="NAME[@VERSION]=WEIGHT", help="As in a@1=0.7 b=-0.3")
    _add_registration_flags(flag)
    add("pull", _pull, "Download a version's files into a new folder", "NAME[@VERSION]", "DIR")
    flag = add("import", import_adapters.command, "Register a whole folder of adapters")
    flag("prefix", metavar="PREFIX", help="A folder, or an s3:// or hf:// prefix")
    flag("--dry-run", action="store_true", help="Give the verdicts, and store nothing")
    flag("--strict", action="store_true", help="Refuse those that are partial or have no effect")
    flag("--jobs", type=int, default=4, metavar="N", help="Adapters sent at once (default: 4)")
    add("list", _list, "List adapters")
    add("show", _show, "Show an adapter's verdict, versions and traffic", "NAME[@VERSION]")
    flag = add("stats", _stats, "Compare the versions' errors and latencies", "NAME[@VERSION]")
    flag("--minutes", type=int, default=60, metavar="N", help="How far back (default: 60)")
    flag = add("verify", _verify, "See on a live pipeline that it acts", "NAME[@VERSION]")
    flag("--prompt", help="The text to compare it with the base on")
    flag = add("rollback", _rollback, "Give all traffic to an earlier version", "NAME[@VERSION]")
    flag(
        "version", nargs="?", metavar="VERSION", help="By default, the last to have had all traffic"
    )
    flag("--to", metavar="VERSION", help="The same, as a flag")
    flag = add("set", _set, "Split traffic, pin, or limit the versions kept", "NAME[@VERSION]")
    flag("--traffic", nargs="+", metavar="VERSION=WEIGHT", help="As in 2=90 3=10")
    flag("--pinned", action=argparse.BooleanOptionalAction, help="Keep it in a slot")
    flag("--keep-versions", metavar="N|all", help="Delete older versions that have no traffic")
    flag(
        "--accept-coverage",
        action="store_true",
        help="Serve NAME@VERSION without the modules that today's flags leave out",
    )
    flag("--metadata", nargs="*", metavar="KEY=VALUE", help="Replace the notes on NAME@VERSION")
    flag = add("delete", _delete, "Delete an adapter, or one version", "NAME[@VERSION]")
    flag("--yes", "-y", action="store_true", help="Do not ask first")
    arguments = parser.parse_args(argv)
    return run(arguments.command, arguments)


def _add_registration_flags(flag: Callable[..., object]) -> None:
    flag("--dry-run", action="store_true", help="Give the verdict, and store nothing")
    flag("--strict", action="store_true", help="Refuse it if it is partial or has no effect")
    flag(
        "--activate",
        action=argparse.BooleanOptionalAction,
        help="Give it all traffic, or none; by default all, unless it would displace a fuller one",
    )
    flag("--require-base", action="store_true", help="Refuse it if its config names another base")
    flag("--keep-versions", type=int, metavar="N", help="Delete older ones that have no traffic")
    flag("--wait", action="store_const", const="resident", help="Until a pipeline holds it")


def push(client: Client, arguments: _Arguments, nameless: bool = False) -> int:
    """Registers an adapter and prints its verdict.

    `nameless` is for `check --url`, whose dry run has a made-up name that the output leaves out.
    """

    def send(name: str, **wishes: Any) -> Pushed:
        with byte_bars() as bars:
            return client.push(name, arguments.source, **wishes, progress=bars)

    return _register(client, arguments, send, nameless)


def _mix(client: Client, arguments: _Arguments) -> int:
    weights: dict[str, float] = {}
    for entry in arguments.weights:
        reference, _, text = entry.rpartition("=")
        try:
            weight = float(text)
        except ValueError:
            weight = math.nan
        if not reference or reference in weights or not math.isfinite(weight):
            raise SetupError(f"{brief(entry)}: give NAME[@VERSION]=WEIGHT, once for a version.")
        weights[reference] = weight
    return _register(client, arguments, partial(client.mix, weights=weights))


def _register(
    client: Client, arguments: _Arguments, send: Callable[..., Pushed], nameless: bool = False
) -> int:
    flags = ("dry_run", "strict", "activate", "require_base", "keep_versions", "wait")
    wishes = {flag: value for flag, value in vars(arguments).items() if flag in flags}
    hidden = {"name": None, "version": None, "active": False} if nameless else {}
    try:
        pushed = send(arguments.name, **wishes)
    except Declined as error:
        if "report" not in (refusal := error.body["error"]):
            raise
        refusal["report"] |= hidden
        answer(arguments, error.body, picture(refusal["report"], refusal))
        return error.exit_status
    created, report = pushed.created, pushed.as_sent()
    if arguments.dry_run:
        ending = [] if nameless else ["\nThis was a dry run: nothing is stored."]
        return answer(arguments, report | hidden, picture(report), *ending)
    name, number = report["name"], report["version"]
    state = f"Registered {name}@{number}." if created else f"{name}@{number} has this content."
    traffic = (
        f"It has no traffic. To serve it: lorafleet adapters set {name} --traffic {number}=100"
    )
    if refused := report.get("refused"):
        traffic = standing.barred(client, name, number, refused)
    elif report["active"]:
        traffic = "It is serving."
    return answer(arguments, report, picture(report), Text(f"\n{state} {traffic}", "bold"))


def _pull(client: Client, arguments: _Arguments) -> int:
    pulled = client.pull(arguments.name, arguments.dir)
    line = printable(f"Wrote {pulled} to {arguments.dir}.")
    return answer(arguments, {"pulled": pulled, "folder": arguments.dir}, line)


def _stats(client: Client, arguments: _Arguments) -> int:
    def row(one: VersionStats) -> list[object]:
        first, each = one.first_token_seconds, one.seconds_per_token
        times = first.p50, first.p95, each.p50, each.p95
        shown = ("" if seconds is None else f"{1000 * seconds:,.1f} ms" for seconds in times)
        return [one.version, one.requests, one.errors, *shown]

    found = client.stats(arguments.name, arguments.minutes)
    rows = map(row, reversed(found))
    headings = "version", "calls", "errors", "first token p50", "p95", "each token p50", "p95"
    return answer(arguments, {"data": [one.as_sent() for one in found]}, table(headings, rows, ""))


def _list(client: Client, arguments: _Arguments) -> int:
    entries = [entry.as_sent() for entry in client.adapters()]
    rows = (
        (
            entry["name"],
            standing.traffic(entry),
            standing.count(entry["versions"]),
            decimal(sum(version["bytes"] for version in entry["versions"])),
            when(max(version["created"] for version in entry["versions"])),
        )
        for entry in entries
    )
    empty = "There are no adapters. Add one with: lorafleet adapters push NAME DIR"
    listed = table(("name", "traffic", "versions", "size", "updated"), rows, empty)
    return answer(arguments, {"data": entries, "has_more": False}, listed)


def _show(client: Client, arguments: _Arguments) -> int:
    body = client.show(arguments.name).as_sent()
    rows = (
        (
            version["version"],
            percent(body["traffic"], version["version"]) + standing.mark(version),
            when(version["created"]),
            decimal(version["bytes"]),
            version["digest"][:19],
            " ".join(f"{key}={text}" for key, text in version.get("metadata", {}).items()),
        )
        for version in reversed(body["versions"])
    )
    held = Counter(place["where"] for place in body["resident"])
    places = [f"{_PLACES[where]} of {n} pipeline{'s' * (n > 1)}" for where, n in held.items()]
    facts = [f"Resident: {', and '.join(places) or 'nowhere; it loads on first use'}."]
    facts += ["Pinned."] * body["pinned"]
    facts += [f"Keeps {body['keep_versions']} versions."] * bool(body["keep_versions"])
    if earlier := earlier_version(body):
        facts.append(f"A rollback goes to @{earlier}.")
    return answer(
        arguments,
        body,
        Text(printable(f"{body['name']}@{body['version']}"), "bold"),
        picture(body, body["refused"]),
        "",
        table(("version", "traffic", "created", "size", "digest", "metadata"), rows, ""),
        printable(" ".join(facts)),
        *standing.barred_lines(client, body, body["version"]),
    )


def _verify(client: Client, arguments: _Arguments) -> int:
    body = client.verify(arguments.name, arguments.prompt).as_sent()
    difference = body["max_logit_difference"]
    line = (
        Text(f"Applied: logits differ from the base's by up to {difference:.4g}.", "green")
        if body["applied"]
        else Text("Not applied: on this prompt it computes what the base does.", "red")
    )
    answer(arguments, body, line)
    return 0 if body["applied"] else REFUSED


def _rollback(client: Client, arguments: _Arguments) -> int:
    adapter_path(arguments.name)
    name, _, number = arguments.name.partition("@")
    given = {version for version in (number, arguments.version, arguments.to) if version}
    if len(given) > 1:
        raise SetupError("Name one version to roll back to.")
    return _changed(client, arguments, client.rollback("@".join([name, *given])).as_sent())


def earlier_version(entry: dict[str, Any]) -> str | None:
    """Returns the version that a rollback goes to.

    An entry from the first release does not say, and there a rollback went by the numbers.
    """
    if "rolls_back_to" in entry:
        return str(entry["rolls_back_to"]) if entry["rolls_back_to"] else None
    traffic = {int(number): weight for number, weight in entry["traffic"].items()}
    earlier = [v["version"] for v in entry["versions"] if v["version"] < max(traffic, default=0)]
    return str(max(earlier, key=lambda n: (traffic.get(n, 0), n))) if earlier else None


def _set(client: Client, arguments: _Arguments) -> int:
    changes: dict[str, Any] = {}
    for entry in arguments.traffic or ():
        number, _, weight = entry.removeprefix("@").removesuffix("%").partition("=")
        if not (number.isdecimal() and weight.isdecimal()) or number in changes.get("traffic", ()):
            raise SetupError(f"--traffic {brief(entry)}: give VERSION=WEIGHT, once for a version.")
        changes.setdefault("traffic", {})[number] = int(weight)
    if arguments.pinned is not None:
        changes["pinned"] = arguments.pinned
    if (keep := arguments.keep_versions) is not None:
        if keep != "all" and not keep.isdecimal():
            raise SetupError("--keep-versions takes a number, or all.")
        changes["keep_versions"] = None if keep == "all" else int(keep)
    if arguments.accept_coverage or arguments.metadata is not None:
        if changes or "@" not in arguments.name:
            flag = "--accept-coverage" if arguments.accept_coverage else "--metadata"
            raise SetupError(f"{flag} takes NAME@VERSION, and no change to the name.")
        return _set_version(client, arguments)
    if not changes:
        raise SetupError(
            "Give --traffic, --pinned, --no-pinned, --keep-versions, --accept-coverage or "
            "--metadata."
        )
    adapter_path(arguments.name, versioned=False)
    return _changed(client, arguments, client.set(arguments.name, **changes).as_sent())


def _set_version(client: Client, arguments: _Arguments) -> int:
    name, accepts, pairs = arguments.name, arguments.accept_coverage or None, arguments.metadata
    notes = None if pairs is None else dict(pair.partition("=")[::2] for pair in pairs)
    if pairs and (len(notes or ()) < len(pairs) or not all("=" in pair for pair in pairs)):
        raise SetupError("--metadata takes KEY=VALUE, once for a key.")
    done = f"The coverage of {name} is accepted. " if accepts else ""
    done += "" if notes is None else f"The metadata of {name} is replaced. "
    entry = client.set(name, accept_coverage=accepts, metadata=notes)
    return _changed(client, arguments, entry.as_sent(), done)


def _changed(client: Client, arguments: _Arguments, body: dict[str, Any], done: str = "") -> int:
    """Prints a name's traffic after a change. It says "serves" only if none of that is barred."""
    barred = standing.barred_lines(client, body)
    verb = "sends its calls to" if barred else "now serves"
    state = f"{verb} {standing.traffic(body)}" if body["traffic"] else "has no traffic"
    warnings = [printable(f"Warning: {one['message']}") for one in body.get("warnings", ())]
    return answer(arguments, body, printable(f"{done}{body['name']} {state}."), *barred, *warnings)


def _delete(client: Client, arguments: _Arguments) -> int:
    adapter_path(arguments.name)
    what = arguments.name if "@" in arguments.name else f"every version of {arguments.name}"
    if not confirm(arguments, f"Delete {what}? This cannot be undone."):
        complain("Nothing is deleted.")
        return REFUSED
    client.delete(arguments.name)
    return answer(arguments, {"deleted": arguments.name}, f"Deleted {what}.")
