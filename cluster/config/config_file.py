"""Reads the --config file, which is YAML with flags as its keys.

Scalars stay text until a setting's type reads them, so an API key such as `0123` keeps its 0.
"""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from lorafleet.registry.documents import decode
from lorafleet.registry.errors import SetupError

_NULL = "tag:yaml.org,2002:null"


def read_config_file(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Returns the file's values by setting name. An unknown or repeated name is a SetupError."""
    try:
        root = yaml.compose(decode(path.read_bytes()), yaml.SafeLoader)
        document = {} if root is None else _plain(root)
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8 text: {error}.") from error
    except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from error
    if not isinstance(document, dict):
        raise SetupError(f"{path} must hold lines of `key: value`.")
    settings: dict[str, Any] = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name, list(known), 1)
            hint = f" Did you mean {close[0].replace('_', '-')}?" if close else ""
            raise SetupError(f"{path} has the unknown key {key!r}.{hint}")
        if name in settings:
            raise SetupError(f"{path} sets {key!r} twice.")
        settings[name] = value
    # A key lost in templating must not open the server.
    for name in ("api_key", "admin_key", "metrics_key"):
        if name in settings and settings[name] is None:
            raise SetupError(
                f"{path} has an empty {name.replace('_', '-')}. Fill it in, or remove it."
            )
    return {name: value for name, value in settings.items() if value is not None}


def _plain(node: yaml.Node) -> Any:
    """Turns a YAML node into lists, dicts and text. PyYAML would let a repeated name pass."""
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping = {}
        for key, value in node.value:
            if (name := str(_plain(key))) in mapping:
                raise ValueError(f"{name!r} is set twice, again on line {key.start_mark.line + 1}")
            mapping[name] = _plain(value)
        return mapping
    return None if node.tag == _NULL else node.value
