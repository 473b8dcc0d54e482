"""Reads the values of settings in the forms that vLLM and SGLang take."""

import contextlib
import json
import re
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from lorafleet.registry.storage.record import NAME_RULE, is_name

_DTYPES = {
    "half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32",
}  # fmt: skip


def read_count(value: object) -> object:
    """Reads vLLM's suffixes: k, m and g are powers of 1,000, and K, M and G powers of 1,024."""
    if not (found := re.fullmatch(r"(\d+(\.\d+)?)([kmgKMG])", str(value).strip())):
        return value
    number, fraction, suffix = found.groups()
    if fraction and suffix.isupper():
        raise ValueError(f"{suffix} takes whole numbers only. Did you mean {found[0].lower()}")
    unit = (1024 if suffix.isupper() else 1000) ** (1 + "kmg".index(suffix.lower()))
    return int(Decimal(number) * unit)


def read_length(value: object) -> object:
    """Reads vLLM's `auto` and -1, the longest request that fits, which is the default here."""
    return None if str(value).lower() in ("auto", "-1") else value


def read_dtype(value: object) -> object:
    return _DTYPES.get(str(value), value)


def read_load_format(value: object) -> object:
    """Reads `safetensors` as `auto`, since those are the files that a base is read from."""
    return "auto" if value == "safetensors" else value


def read_names(value: object) -> object:
    """Reads one name or a list. Text is one name, spaces and all, unless it is a JSON array."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    names = value if isinstance(value, list) else [value]
    if value is not None and not (names and all(name and isinstance(name, str) for name in names)):
        raise ValueError("give one name or several, none of them empty")
    names = list(dict.fromkeys(names))
    return names if len(names) > 1 else names[0]


def read_words(value: object) -> object:
    """Reads a list from a variable, which holds either words or a JSON array."""
    if isinstance(value, str):
        return json.loads(value) if value.startswith("[") else value.split()
    return value


def read_required_bases(value: object) -> object:
    """Reads --require-base, which a file or a variable may also just turn on or off."""
    switch: dict[str, object] = {"true": [], "false": None}
    return switch.get(str(value).lower(), read_words(value))


def read_traces_url(value: object) -> object:
    """Reads a collector's address, and adds OTLP's path for traces if it has none."""
    if not isinstance(value, str):
        return value
    if (parts := urlsplit(value)).scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("give an http:// or https:// URL; a collector's HTTP port is usually 4318")
    return value if parts.path.strip("/") else f"{value.rstrip('/')}/v1/traces"


def read_sources(value: Any) -> dict[str, str]:
    """Reads --lora-modules, in any of vLLM's and SGLang's forms, as sources by name."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("[") else re.findall(r"\{.*?\}|\S+", value)
    named: dict[str, str] = {}
    for name, source in value.items() if isinstance(value, dict) else map(_name_and_source, value):
        if not is_name(name):
            raise ValueError(f"{name!r} is no adapter name. {NAME_RULE}")
        if named.setdefault(name, source) != source:
            raise ValueError(f"{name!r} is given twice")
    return named


def _name_and_source(entry: Any) -> tuple[str, str]:
    """Reads one entry of --lora-modules: NAME=SOURCE, a hub id, or a JSON object."""
    if isinstance(entry, str) and not entry.startswith("{"):
        name, _, source = entry.partition("=")
        # As in SGLang, a hub id alone is also the name.
        entry = {"name": name, "path": entry if "/" in entry and "=" not in entry else source}
    elif isinstance(entry, str):
        entry = json.loads(entry)
    if isinstance(entry, dict) and "lora_name" in entry:
        if str(entry.get("pinned", False)).lower() != "false":
            raise ValueError('pin an adapter once it is served, with PATCH {"pinned": true}')
        entry = {key.removeprefix("lora_"): v for key, v in entry.items() if key != "pinned"}
    if (
        not isinstance(entry, dict)
        or entry.keys() - {"base_model_name"} != {"name", "path"}
        or not entry["path"]
    ):
        raise ValueError('an entry is NAME=SOURCE, or {"name": …, "path": …}')
    return str(entry["name"]), entry["path"]


def read_quantization(value: object) -> object:
    """Takes vLLM's `None` for no flag. Which names fit depends on the checkpoint."""
    name = value.lower() if isinstance(value, str) else value
    return None if name == "none" else name


def read_cache_dtype(value: object) -> object:
    return "fp8" if value == "fp8_e4m3" else value
