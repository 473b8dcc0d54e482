"""`lorafleet check` gives a cluster's verdict on an adapter: locally, or from the one at --url."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lorafleet.cluster.commands import adapters
from lorafleet.cluster.commands.client import EXITS, run
from lorafleet.cluster.commands.output import answer
from lorafleet.cluster.commands.verdict_map import picture
from lorafleet.cluster.common.progress_bars import byte_bars, polling
from lorafleet.cluster.config.flags import (
    VERDICT_FLAGS,
    add_flags,
    as_flag,
    command_parser,
    given_flags,
    read_settings,
    take_positional,
)
from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import Refusal, SetupError
from lorafleet.registry.uploads.scratch import Scratch, scratch

_DRY_RUN_NAME = "lorafleet-check"


def main(argv: Sequence[str]) -> int:
    parser = command_parser(
        "check", "Gives the verdict on an adapter, without registering it.", EXITS
    )
    parser.add_argument(
        "adapter",
        nargs="?",
        metavar="ADAPTER",
        help="A folder, archive, hub id, hf:// or s3:// URL",
    )
    parser.add_argument("--json", action="store_true", help="Print what the REST call would return")
    parser.add_argument(
        "--url",
        nargs="?",
        const="",
        help="Take the flags from this deployment; with no value, from LORAFLEET_URL",
    )
    add_flags(parser, VERDICT_FLAGS)
    arguments = parser.parse_args(argv)
    if arguments.adapter is None:
        arguments.adapter = take_positional(arguments) or parser.error("name an ADAPTER")
    flags = given_flags(arguments)
    has_model = (
        flags.keys() & {"model", "model_path"}
        or arguments.config
        or os.environ.keys() & {"LORAFLEET_MODEL", "LORAFLEET_CONFIG"}
    )
    if arguments.url is None and (has_model or not os.environ.get("LORAFLEET_URL")):
        if not has_model:
            raise SetupError("Give --model MODEL, or the --url of a deployment.")
        return check(arguments.adapter, read_settings(arguments), arguments.json)
    strict = flags.pop("lora_strict_loading") if flags.get("lora_strict_loading") else False
    if flags.get("require_base") == []:
        del flags["require_base"]
    if extra := [*flags, *["config"] * bool(arguments.config)]:
        raise SetupError(f"The deployment's own flags count, so {as_flag(extra[0])} cannot.")
    arguments.require_base = arguments.require_base is not None
    vars(arguments).update(
        name=_DRY_RUN_NAME, source=arguments.adapter, dry_run=True, strict=strict, activate=None
    )
    return run(lambda client, given: adapters.push(client, given, nameless=True), arguments)


def check(adapter: str, settings: Settings, as_json: bool) -> int:
    """Plans the adapter in this process as a server would, and returns 1 if it is refused."""
    # These import torch, which --url and --help do without.
    from lorafleet.cluster.config.blueprint import describe, wants_gpu
    from lorafleet.registry.management.intake import take_in
    from lorafleet.registry.planning.report import refusal_body, report
    from lorafleet.registry.planning.trained_on import verdict_on
    from lorafleet.registry.uploads.sandbox import Sandbox
    from lorafleet.registry.uploads.sources import resolve

    try:
        source = resolve(adapter)
    except Refusal as refusal:
        raise SetupError(refusal.message) from None
    if "://" not in source.location and not Path(source.location).exists():
        raise SetupError(f"There is no folder or file {adapter!r}.")
    deployment = describe(settings, wants_gpu(settings))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        space = stack.enter_context(scratch(Path(folder), floor=0))
        sandbox = stack.enter_context(contextlib.closing(Sandbox(fork=True)))
        if source.location.startswith("s3://"):  # the hub's client draws its own bars
            bars = stack.enter_context(byte_bars())
            task = bars.add_task(f"Fetching {source.location}", total=None)
            stack.enter_context(polling(lambda: bars.update(task, completed=_fetched(space))))
        plan = take_in(sandbox, source, space, deployment, pack=False)
    verdict = verdict_on(plan, deployment, False, settings.require_base)
    body = report(plan, deployment, None)
    shown = refusal_body(verdict, body) if verdict else body
    answer(argparse.Namespace(json=as_json), shown, picture(body, shown.get("error")))
    return 1 if verdict else 0


def _fetched(space: Scratch) -> int:
    """Returns how many bytes have been downloaded so far."""
    total = 0
    for file in space.path.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):  # an archive, once it is unpacked
            total += file.stat().st_size
    return total
