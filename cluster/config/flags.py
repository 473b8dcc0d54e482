"""Turns the fields of Settings into a command's flags, and parsed flags back into Settings."""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from lorafleet.cluster.config.foreign_flags import ALIASES, FOREIGN_FLAGS, SHORT_FLAGS
from lorafleet.cluster.config.settings import KNOWN_NAMES, Settings, load_settings, merge_sources
from lorafleet.registry.errors import SetupError

# The settings that decide a verdict.
VERDICT_FLAGS = (
    "model", "revision", "tokenizer", "served_model_name", "load_format", "dtype", "device",
    "lora_target_modules", "max_lora_rank", "lora_strict_loading", "lora_extra_vocab_size",
    "saved_module_slots", "pipeline_parallel_size", "quantization", "require_base",
)  # fmt: skip


class _Parser(argparse.ArgumentParser):
    """A parser that also takes vLLM's spellings: --max_model_len and --some-config.field."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([*map(_respell, words)], namespace)


def _respell(word: str) -> str:
    if found := re.fullmatch(r"--([\w-]+)(\.[^=\s]+)?(=.*)?", word, re.DOTALL):
        name = found[1].replace("-", "_")
        if name in FOREIGN_FLAGS or (name.removeprefix("no_") in KNOWN_NAMES and not found[2]):
            return as_flag(name) + (found[3] or "")
    return word


def command_parser(name: str, description: str, epilog: str = "") -> argparse.ArgumentParser:
    """Makes a command's parser. It takes no abbreviations, which a later flag could break."""
    return _Parser(f"lorafleet {name}", description=description, epilog=epilog, allow_abbrev=False)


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
        elif name == "served_model_name":
            options |= {"nargs": "+", "action": "append"}  # see take_positional
        elif name == "require_base":
            options |= {"nargs": "*", "action": "extend", "metavar": "NAME"}
        elif isinstance(field.default, list | dict):
            options |= {"nargs": "+", "action": "extend"}
        elif field.default is not None and not field.is_required():
            options["help"] += f" (default: {field.default})".replace("%", "%%")
        parser.add_argument(*_spellings(name), **options)
        for alias in (alias for alias, meaning in ALIASES.items() if meaning == name):
            options["help"] = argparse.SUPPRESS
            parser.add_argument(as_flag(alias), **options)


def _spellings(name: str) -> list[str]:
    return [as_flag(name), *filter(None, [SHORT_FLAGS.get(name)])]


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named", nargs="?", metavar="MODEL", help="A hub id or a folder")
    add_flags(parser, Settings.model_fields)
    for name, flag in FOREIGN_FLAGS.items():
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if flag.takes_value:  # one that is always refused must get as far as its refusal
            options = {"nargs": "*"} if flag.harmless == () else {}
        parser.add_argument(*_spellings(name), help=argparse.SUPPRESS, **options)


def serve_settings(arguments: argparse.Namespace) -> Settings:
    """Reads the settings of `serve`, where the model may be positional or given by --model."""
    if arguments.named is None and _model_follows_names(arguments):
        arguments.named = take_positional(arguments)
    if arguments.named is not None:
        if arguments.model not in (None, arguments.named):
            raise SetupError("MODEL and --model differ. Give one.")
        arguments.model = arguments.named
    return read_settings(arguments)


def _model_follows_names(arguments: argparse.Namespace) -> bool:
    """Says whether the last word after --served-model-name is MODEL rather than another name.

    It is if nothing else names a model. A variable or the file may name one, which the command
    line overrides: then it is only in `--served-model-name NAME MODEL`, with a folder or a hub id.
    """
    lists = [names for names in arguments.served_model_name or () if len(names) > 1]
    if not lists or arguments.model or arguments.model_path:
        return False
    model, last = merge_sources({}, arguments.config)[0].get("model"), lists[-1][-1]
    overrides = len(lists[-1]) == 2 and last != model and ("/" in last or os.path.isdir(last))
    return model is None or overrides


def take_positional(arguments: argparse.Namespace) -> str | None:
    """Takes back a positional argument that argparse has read as one more --served-model-name."""
    lists = [names for names in arguments.served_model_name or () if len(names) > 1]
    return lists[-1].pop() if lists else None


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings that the command line sets, without the command's other arguments."""
    flags = {n: v for n, v in vars(arguments).items() if n in KNOWN_NAMES and v is not None}
    if isinstance(repeats := flags.get("served_model_name"), list):
        flags["served_model_name"] = repeats[-1]  # of a repeated flag, the last counts
    return flags


def read_settings(arguments: argparse.Namespace) -> Settings:
    return load_settings(given_flags(arguments), arguments.config)
