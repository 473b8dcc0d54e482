"""`lorafleet check`: the verdict that a cluster would give, without one."""

import contextlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from lorafleet.cluster.blueprint import describe, wants_gpu
from lorafleet.cluster.flags import VERDICT_FLAGS, add_flags, command_parser, read_settings
from lorafleet.cluster.picture import picture
from lorafleet.cluster.settings import Settings
from lorafleet.registry.errors import Refusal, SetupError
from lorafleet.registry.intake import take_in
from lorafleet.registry.report import refusal_body, report
from lorafleet.registry.sandbox import Sandbox
from lorafleet.registry.scratch import scratch
from lorafleet.registry.sources import resolve


def main(argv: Sequence[str]) -> int:
    parser = command_parser(
        "check",
        "Gives the verdict on an adapter, without registering it.",
        "Exits with 0 if the adapter is accepted, 1 if refused, and 2 on a wrong call.",
    )
    parser.add_argument(
        "adapter", metavar="ADAPTER", help="A folder, archive, hub id, hf:// or s3:// URL"
    )
    parser.add_argument("--json", action="store_true", help="Print what the REST call would return")
    add_flags(parser, VERDICT_FLAGS)
    arguments = parser.parse_args(argv)
    return check(arguments.adapter, read_settings(arguments), arguments.json)


def check(adapter: str, settings: Settings, as_json: bool) -> int:
    try:
        source = resolve(adapter)
    except Refusal as refusal:
        raise SetupError(refusal.message) from None
    if "://" not in source.location and not Path(source.location).exists():
        raise SetupError(f"There is no folder or file {adapter!r}.")
    deployment = describe(settings, wants_gpu(settings))
    with (
        tempfile.TemporaryDirectory() as folder,
        scratch(Path(folder), floor=0) as space,
        contextlib.closing(Sandbox(fork=True)) as sandbox,
    ):
        plan = take_in(sandbox, source, space, deployment, pack=False)
    verdict, body = plan.verdict(deployment.strict), report(plan, deployment, None)
    if as_json:
        print(json.dumps(refusal_body(verdict, body) if verdict else body))
    else:
        Console(highlight=False).print(picture(plan, deployment, verdict, body), soft_wrap=True)
    return 1 if verdict else 0
