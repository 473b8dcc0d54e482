"""The `lorafleet` command. It imports torch and Ray only once it knows that it needs them."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

from lorafleet.cluster.settings import Settings, load_settings
from lorafleet.registry.errors import SetupError

_CHECK_FLAGS = (
    "model", "revision", "tokenizer", "served_model_name", "load_format", "dtype", "device",
    "lora_target_modules", "max_lora_rank", "lora_strict_loading", "lora_extra_vocab_size",
    "saved_module_slots", "pipeline_parallel_size",
)  # fmt: skip
_LISTS = ("lora_target_modules", "lora_modules", "adapter_root", "allowed_media_domains")


def _add_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    parser.add_argument("--config", metavar="FILE", help="YAML with these flags as its keys")
    for name in names:
        field = Settings.model_fields[name]
        options: dict[str, Any] = {
            "help": field.description,
            "metavar": name.rpartition("_")[2].upper(),
        }
        if isinstance(field.default, bool):
            options = {"help": field.description, "action": argparse.BooleanOptionalAction}
        elif name in _LISTS:
            options |= {"nargs": "+", "action": "extend"}
        elif field.default is not None and not field.is_required():
            options["help"] += f" (default: {field.default})".replace("%", "%%")
        parser.add_argument(f"--{name.replace('_', '-')}", **options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lorafleet", description="Serves many LoRA adapters on one base model, exactly as trained."
    )
    parser.add_argument("--version", action="store_true", help="Print the version")
    commands = parser.add_subparsers(dest="command")
    serve = commands.add_parser("serve", help="Start a cluster", allow_abbrev=False)
    serve.add_argument("model", nargs="?", metavar="MODEL", help="A hub id or a folder")
    _add_flags(serve, (name for name in Settings.model_fields if name != "model"))
    check = commands.add_parser(
        "check",
        help="Give the verdict on an adapter, without a cluster",
        epilog="Exits with 0 if the adapter is accepted, 1 if refused, and 2 on a wrong call.",
        allow_abbrev=False,
    )
    check.add_argument(
        "adapter", metavar="ADAPTER", help="A folder, archive, hub id, hf:// or s3:// URL"
    )
    check.add_argument("--json", action="store_true", help="Print what the REST call would return")
    _add_flags(check, _CHECK_FLAGS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.version:
        print(metadata.version("lorafleet"))
        return 0
    if arguments.command is None:
        parser.error("name a command")
    flags = {
        k: v for k, v in vars(arguments).items() if k in Settings.model_fields and v is not None
    }
    try:
        settings = load_settings(flags, arguments.config)
        if arguments.command == "check":
            from lorafleet.cluster.check import check

            return check(arguments.adapter, settings, arguments.json)
        from lorafleet.cluster.launcher import serve

        return serve(settings)
    except SetupError as error:
        print(f"lorafleet: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
