"""This module turns a JSON body into a model, at a cost that is bounded whatever the body holds."""

import codecs
import functools
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator, from_json

from lorafleet.cluster.common.errors import ApiError
from lorafleet.registry.errors import brief

JSON_VALUES = 1 << 20  # of any kind; nearly all of so many are token ids
JSON_STRUCTURES = 100_000  # of those, the strings, names, lists and objects, which cost far more
_MOST_FAULTS = 1000
_BLOCK = 1 << 16

_Model = TypeVar("_Model", bound=BaseModel)


def parse(body: bytes | bytearray, model: type[_Model]) -> _Model:
    """Returns the body as `model`, or raises a 4xx that names the first fault and its place."""
    if body.startswith(codecs.BOM_UTF8):  # of a file that was saved on Windows
        body = body[len(codecs.BOM_UTF8) :]
    if len(body) > JSON_STRUCTURES:
        _refuse_too_many_values(body)
    try:
        document = from_json(body)
    except ValueError as error:
        raise ApiError(400, "invalid_request", f"Invalid JSON: {error}.") from None
    return validate(document, model)


def validate(document: Any, model: type[_Model]) -> _Model:
    try:
        valid: _Model = _validator(model).validate_python(document)
    except ValidationError as error:
        if error.error_count() > _MOST_FAULTS:  # only unknown names add up to so many
            message = f"The request has over {_MOST_FAULTS} fields that are not supported."
            raise ApiError(400, "unsupported_parameter", message) from None
        faults = error.errors(include_url=False, include_context=False, include_input=False)
    else:
        return valid
    raise _invalid(faults, document)


def _refuse_too_many_values(body: bytes | bytearray) -> None:
    """Counts the punctuation outside strings, a block at a time, before any object is built."""
    commas = structures = 0
    quoted, escape = False, b""
    for start in range(0, len(body), _BLOCK):
        if b"\\" in (block := escape + body[start : start + _BLOCK]):
            block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        runs = block.split(b'"')
        outside = b"".join(runs[quoted::2])
        commas += outside.count(b",")
        structures += len(runs[1 + quoted :: 2]) + outside.count(b"[") + outside.count(b"{")
        quoted ^= len(runs) % 2 == 0
        if commas >= JSON_VALUES or structures > JSON_STRUCTURES:
            message = (
                f"A JSON body may have {JSON_VALUES} values, and {JSON_STRUCTURES} strings, lists "
                "and objects. Send fewer at once."
            )
            raise ApiError(413, "too_large", message)


@functools.cache
def _validator(model: type[BaseModel]) -> SchemaValidator:
    """Returns the model's validator, but one that leaves each list or mapping at its first fault.

    pydantic would build an error for every item, and again for every branch of a union. Its
    prebuilt validators of nested models would too, so they are left unused.
    """
    return SchemaValidator(_failing_fast(model.__pydantic_core_schema__), _use_prebuilt=False)


def _failing_fast(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    is_default = schema.get("type") == "default"
    copy = {k: v if is_default and k == "default" else _failing_fast(v) for k, v in schema.items()}
    many = schema.get("type") in ("list", "tuple", "set", "dict")
    return copy | {"fail_fast": True} if many else copy


def _invalid(faults: list[ErrorDetails], document: Any) -> ApiError:
    """Words the first field's fault. Of a union's branches, the one that got furthest is meant."""
    field = faults[0]["loc"][:1]
    placed = [(_place(f, document), f) for f in faults[:16] if f["loc"][:1] == field]
    steps, fault = max(placed, key=lambda pair: len(pair[0]))
    place = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:100]}" for s in steps[:16])[1:]
    param = str(field[0])[:100] if field else None
    if fault["type"] == "extra_forbidden":
        where = f" ({place})" if len(steps) > 1 else ""
        message = f"{brief(fault['loc'][-1])} is not supported{where}."
        return ApiError(400, "unsupported_parameter", message, param)
    message = fault["msg"].removeprefix("Value error, ")[:1000]
    if fault["type"] in ("model_type", "model_attributes_type"):  # which name our classes
        message = "Input should be an object"
    return ApiError(
        400, "invalid_request", f"{place}: {message}." if place else f"{message}.", param
    )


def _place(fault: ErrorDetails, node: Any) -> list[str | int]:
    """Returns the fault's path in the document, without the names of unions' branches."""
    steps: list[str | int] = []
    tagged = None
    for step in fault["loc"][: -1 if fault["type"] == "missing" else None]:
        if isinstance(node, dict) and node is not tagged and node.get("type") == step and steps:
            tagged = node  # a branch that is named by the value of `type`
        elif (isinstance(node, dict) and step in node) or (
            isinstance(node, list) and isinstance(step, int) and step < len(node)
        ):
            steps.append(step)
            node = cast(Any, node)[step]
    return [*steps, fault["loc"][-1]] if fault["type"] == "missing" else steps
