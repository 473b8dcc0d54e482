"""This module reads text and JSON files, with the same result however an editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal, brief

LFS_POINTER = b"version https://git-lfs"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """Decodes UTF-8, -16 or -32, with or without a byte order mark, and normalises line endings."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        encoding = json.detect_encoding(data) if b"\0" in data[:2] else "utf-8-sig"
    return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")


def refuse_placeholder(name: str, start: bytes) -> None:
    """Refuses an empty file or a Git LFS pointer, given the file's first bytes."""
    if not start:
        raise Refusal("invalid_adapter", f"{name} is empty. Save or copy the adapter again.")
    if start.startswith(LFS_POINTER):
        raise Refusal(
            "invalid_adapter",
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`, then send it.",
        )


def read_text(path: Path, most: int) -> str:
    """Reads a tenant's text file of at most `most` bytes."""
    if (size := path.stat().st_size) > most:
        raise Refusal("too_large", f"{path.name} has {size} bytes; the limit is {most}.")
    data = path.read_bytes()
    refuse_placeholder(path.name, data)
    try:
        return decode(data)
    except UnicodeError as error:
        raise Refusal("invalid_adapter", f"{path.name} is not UTF-8 text: {error}.") from error


def read_object(path: Path, most: int) -> dict[str, Any]:
    """Reads a tenant's file of at most `most` bytes that holds one JSON object.

    A name with two different values is refused, since either of them might be the intended one.
    """

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise ValueError(f"the key {brief(key)} stands twice, with different values")
            found[key] = value
        return found

    too_deep = Refusal("too_large", f"{path.name} nests deeper than {limits.CONFIG_DEPTH} levels.")
    try:
        document = json.loads(read_text(path, most), object_pairs_hook=unique)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        hint = ""
        if isinstance(error, json.JSONDecodeError):
            hint = f", at {brief(error.doc[error.pos : error.pos + 20])}"
        raise Refusal(
            "invalid_adapter",
            f"{path.name} is not valid JSON: {error}{hint}. JSON has straight double quotes, no "
            "comments and no trailing commas.",
        ) from error
    if not isinstance(document, dict):
        raise Refusal("invalid_adapter", f"{path.name} must hold a JSON object.")
    level: list[Any] = [document]
    for _ in range(limits.CONFIG_DEPTH):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return document
