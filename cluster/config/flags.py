"""Turns the fields of Settings into a command's flags, and parsed flags back into Settings."""

import argparse
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from lorafleet.cluster.config.settings import ALIASES, Settings, load_settings
from lorafleet.registry.errors import SetupError

# The settings that decide a verdict.
VERDICT_FLAGS = (
    "model", "revision", "tokenizer", "served_model_name", "load_format", "dtype", "device",
    "lora_target_modules", "max_lora_rank", "lora_strict_loading", "lora_extra_vocab_size",
    "saved_module_slots", "pipeline_parallel_size",
)  # fmt: skip


def command_parser(name: str, description: str, epilog: str = "") -> argparse.ArgumentParser:
    """Makes a command's parser. It takes no abbreviations, which a later flag could break."""
    return argparse.ArgumentParser(
        f"lorafleet {name}", description=description, epilog=epilog, allow_abbrev=False
    )


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Adds --config and a flag for each named setting.

    The flags have no defaults, so that one left out does not hide a variable or the file.
    """
    parser.add_argument("--config", metavar="FILE", help="YAML with these flags as its keys")
    for name in names:
        field = Settings.model_fields[name]
        options: dict[str, Any] = {
            "help": field.description,
            "metavar": name.rpartition("_")[2].upper(),
        }
        if get_origin(field.annotation) is Literal:
            options["metavar"] = "|".join(map(str, get_args(field.annotation)))
        if isinstance(field.default, bool):
            options = {"help": field.description, "action": argparse.BooleanOptionalAction}
        elif isinstance(field.default, list | dict):
            options |= {"nargs": "+", "action": "extend"}
        elif field.default is not None and not field.is_required():
            options["help"] += f" (default: {field.default})".replace("%", "%%")
        parser.add_argument(as_flag(name), **options)
        for alias in (alias for alias, meaning in ALIASES.items() if meaning == name):
            options["help"] = f"SGLang's {as_flag(name)}"
            parser.add_argument(as_flag(alias), **options)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named", nargs="?", metavar="MODEL", help="A hub id or a folder")
    add_flags(parser, Settings.model_fields)


def serve_settings(arguments: argparse.Namespace) -> Settings:
    """Reads the settings of `serve`, where the model may be positional or given by --model."""
    if arguments.named is not None:
        if arguments.model not in (None, arguments.named):
            raise SetupError("MODEL and --model differ. Give one.")
        arguments.model = arguments.named
    return read_settings(arguments)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings that the command line sets, without the command's other arguments."""
    return {
        name: value
        for name, value in vars(arguments).items()
        if (name in Settings.model_fields or name in ALIASES) and value is not None
    }


def read_settings(arguments: argparse.Namespace) -> Settings:
    return load_settings(given_flags(arguments), arguments.config)
