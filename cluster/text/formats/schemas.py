"""Looks up what a tool's JSON Schema says of an argument, in a bounded number of steps.

This runs while an answer is read, on a schema that nothing has validated.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any] | bool

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# Many templates print these values as Python does, so their models write either spelling.
WORDS = {word: word for word in ("true", "false", "null")} | {
    "True": "true",
    "False": "false",
    "None": "null",
}
_MOST_STEPS = 64
_BY_CLASS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def type_of(value: object) -> str:
    return _BY_CLASS.get(type(value), "number")


def resolve(root: Any, reference: str) -> Any:
    """Returns the part of a schema that a `$ref` points to, or None if there is none."""
    start, *path = reference[:1024].split("/")
    found = root if start == "#" else None
    for step in path:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = found[int(key)] if key.isdecimal() and int(key) < len(found) else None
        else:
            found = found.get(key) if isinstance(found, dict) else None
    return found


def declares(root: Any, key: str) -> bool:
    return any(key in _properties(branch) for branch in _branches(root, [root]))


def argument_types(root: Any, key: str | None) -> frozenset[str]:
    """Returns the types that an argument may have, with "number" for integers too.

    The key None stands for any that is not declared. If the schema says nothing, all types may do.
    """
    objects = list(_branches(root, [root]))
    schemas = [_properties(each)[key] for each in objects if key in _properties(each)]
    found: set[object] = set()
    for branch in _branches(
        root, schemas or [each.get("additionalProperties") for each in objects]
    ):
        named, values = branch.get("type"), branch.get("enum")
        names = named[:8] if isinstance(named, list) else [named]
        found.update("number" if n == "integer" else n for n in names if isinstance(n, str))
        if named is None and "const" in branch:
            found.add(type_of(branch["const"]))
        elif named is None and isinstance(values, list):
            found.update(map(type_of, values[:_MOST_STEPS] + values[-1:]))
        if branch.get("nullable") is True:
            found.add("null")
    return TYPES.intersection(found) or TYPES


def _properties(schema: dict[str, Any]) -> dict[Any, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _branches(root: Any, schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """Yields the schemas, and those that they refer to or combine."""
    for schema in islice(schemas, _MOST_STEPS):  # the list grows meanwhile
        if isinstance(schema, dict):
            yield schema
            if isinstance(reference := schema.get("$ref"), str):
                schemas.append(resolve(root, reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(parts := schema.get(keyword), list):
                    schemas += parts[:_MOST_STEPS]
