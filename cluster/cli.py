"""The `lorafleet` command. A command's module is imported only when that command is run."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from lorafleet.registry.errors import SetupError

log = logging.getLogger("lorafleet.cluster.cli")  # also when it is run as __main__

# Each names a function that takes the command's own arguments and returns its exit status.
_COMMANDS = {
    "serve": ("cli:_serve", "Start a cluster"),
    "status": ("commands.status:main", "Show whether a cluster is well, and what is wrong"),
    "check": ("commands.check:main", "Give the verdict on an adapter, without registering it"),
    "adapters": ("commands.adapters:main", "Push, import, list, verify and roll back adapters"),
    "tenants": ("commands.tenants:main", "Manage tenants, their keys and quotas; see usage"),
    "replan": ("commands.replan:main", "List the stored adapters that new flags would affect"),
    "bench": ("bench.command:main", "Measure speed"),
    "backup": ("commands.backup:main", "Copy the catalogue and the adapter store"),
    "restore": ("commands.backup:main", "Fill an empty catalogue and store from a backup"),
}


def _serve(argv: Sequence[str]) -> int:
    from lorafleet.cluster.common.logs import configure_logs
    from lorafleet.cluster.config.flags import add_serve_flags, command_parser, serve_settings

    parser = command_parser(
        "serve",
        "Starts a cluster. Every flag is also a key of --config and a LORAFLEET_* variable.",
        "The usual flags of vLLM and SGLang are understood too: see docs/migrating.md.",
    )
    add_serve_flags(parser)
    sizing = parser.add_argument_group("Sizing, on the command line alone")
    sizing.add_argument(
        "--dry-run", action="store_true", help="Start nothing, and print how the model would fit"
    )
    sizing.add_argument(
        "--card-memory-gb", type=float, metavar="GB", help="Of each GPU; by default this machine's"
    )
    arguments = parser.parse_args(argv)
    settings = serve_settings(arguments)
    if arguments.dry_run:
        from lorafleet.cluster.commands.dry_run import dry_run

        return dry_run(settings, arguments.card_memory_gb)
    if arguments.card_memory_gb is not None:
        raise SetupError(
            "--card-memory-gb is for --dry-run. To use less of a card, lower "
            "--gpu-memory-utilization."
        )
    configure_logs(settings)
    log.info("Starting. Waiting is normal: it takes from half a minute to several minutes.")

    from lorafleet.cluster.launch.launcher import serve  # importing torch is the first wait

    return serve(settings)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lorafleet",
        description="Serves many LoRA adapters on one base model, exactly as trained.",
        epilog="`lorafleet COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="store_true", help="Print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names, and returns its exit status. A SetupError gives 2."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or argv[0] not in _COMMANDS:
        parser = _parser()
        if not parser.parse_args(argv).version:
            parser.error("name a command")
        from importlib import metadata

        print(metadata.version("lorafleet"))
        return 0
    module, _, function = _COMMANDS[argv[0]][0].partition(":")
    # One module serves both, and so is told which was called.
    own = argv if module == "commands.backup" else argv[1:]
    try:
        status: int = getattr(importlib.import_module(f"lorafleet.cluster.{module}"), function)(own)
    except SetupError as error:
        print(f"lorafleet: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


if __name__ == "__main__":
    sys.exit(main())
