"""/openapi.json. Routes read their own bodies, so the document is built from a table of them."""

import functools
import json
import re
from http import HTTPStatus
from importlib import metadata
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from lorafleet.cluster.http.middleware.auth import TENANT_HEADER
from lorafleet.cluster.http.spec.operation import Operation, Shape
from lorafleet.cluster.http.spec.operations import OPERATIONS
from lorafleet.cluster.http.spec.responses import Error

routes = APIRouter()

_ABOUT = (
    "Many tenants' LoRA adapters on one base model. If the server has any key set, send yours as "
    "`Authorization: Bearer`. Errors have OpenAI's shape. A parameter is honoured or refused with "
    "400, never ignored."
)
_NEEDS = {
    "none": "",
    "generate": " Any key of the tenant will do.",
    "manage": " Needs a key with the scope `manage`.",
    "admin": " Needs the admin key.",
    "metrics": " Needs the metrics key or the admin key.",
}
_MEANINGS = {
    "name": "The adapter's name. It may hold slashes.",
    "model": "The base's name, `NAME`, `NAME@VERSION` or `BASE:NAME`.",
    "tenant": "The tenant's name.",
    "key": "The key's id.",
    "file": "The file's name.",
    "dry_run": "Give the verdict, and store nothing.",
    "strict": "Refuse an adapter that is partial or has no effect.",
    "activate": "Give it all traffic, or none. By default it gets all, unless it is partial or "
    "has no effect and would displace a full version.",
    "limit": "The most entries in a page.",
    "after": "The last name or id of the page before.",
    "start": "The first day, in UTC.",
    "end": "The last day, in UTC.",
    "generation": "Which of the tenants that have had this name; by default the last.",
}
_FILES = {
    "type": "object",
    "required": ["files"],
    "properties": {"files": {"type": "array", "items": {"type": "string", "format": "binary"}}},
}
_References = dict[Any, Any]


@routes.get("/openapi.json")
def openapi() -> Response:
    """Not a coroutine: the first call takes a while, and runs in a thread."""
    return Response(_encoded(), media_type="application/json")


@functools.cache
def _encoded() -> str:
    return json.dumps(document())


def document() -> dict[str, Any]:
    models: set[type[BaseModel]] = {Error}
    for operation in (operation for group in OPERATIONS.values() for operation in group):
        shapes = [s for answer in operation.answers.values() for s in _as_list(answer)]
        models |= {shape for shape in (operation.body, *shapes) if isinstance(shape, type)}
    found, schemas = models_json_schema(
        [(model, "validation") for model in sorted(models, key=repr)],
        ref_template="#/components/schemas/{model}",
    )
    for schema in schemas["$defs"].values():
        for field in schema.get("properties", {}).values():
            if field.get("minItems") and field.get("default") == []:  # which stands for absent
                del field["default"]
    references = {model: reference for (model, _), reference in found.items()}
    paths: dict[str, dict[str, Any]] = {}
    for tag, group in OPERATIONS.items():
        for operation in group:
            method, path = operation.route.split()
            paths.setdefault(path, {})[method.lower()] = _describe(operation, tag, references)
    return {
        "openapi": "3.1.0",
        "info": {"title": "lorafleet", "version": _version(), "description": _ABOUT},
        "tags": [{"name": tag} for tag in OPERATIONS],
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _version() -> str:
    try:
        return metadata.version("lorafleet")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "unknown"


def _describe(operation: Operation, tag: str, references: _References) -> dict[str, Any]:
    described: dict[str, Any] = {
        "operationId": re.sub(r"\W+", "_", operation.summary.lower().replace("'", "")),
        "tags": [tag],
        "summary": operation.summary,
        "description": operation.description + _NEEDS[operation.key],
        "security": [] if operation.key == "none" else [{"key": []}],
        "parameters": _parameters(operation),
        "responses": _responses(operation, references),
    }
    if body := operation.body:
        as_json = {"schema": references[body]}
        as_json |= {"example": operation.example} if operation.example else {}
        files = {"multipart/form-data": {"schema": _FILES}} if operation.takes_files else {}
        described["requestBody"] = {
            "required": any(field.is_required() for field in body.model_fields.values()),
            "content": files | {"application/json": as_json},
        }
    return described


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    text = {"type": "string", "minLength": 1}
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": text}
        for name in re.findall(r"{(\w+)}", operation.route)
    ]
    fields = operation.query.model_json_schema()["properties"] if operation.query else {}
    for name, schema in fields.items():  # a query cannot say null
        parameters.append({"name": name, "in": "query", "schema": schema.get("anyOf", [schema])[0]})
    for parameter in parameters:
        parameter["description"] = _MEANINGS[parameter["name"]]
    if operation.key in ("generate", "manage"):
        meaning = "With the admin key: the tenant to act for."
        parameters.append(
            {"name": TENANT_HEADER, "in": "header", "schema": text, "description": meaning}
        )
    return parameters


def _responses(operation: Operation, references: _References) -> dict[str, Any]:
    shapes = {status: _as_list(answer) for status, answer in operation.answers.items()}
    codes = _codes(operation)
    responses = {}
    for status in sorted(shapes.keys() | codes.keys()):
        own = [*shapes.get(status, ()), *[Error] * (status in codes)]
        response: dict[str, Any] = {"description": f"{HTTPStatus(status).phrase}."}
        if status in codes:
            listed = ", ".join(f"`{code}`" for code in dict.fromkeys(codes[status]))
            response["description"] += f" Its codes include {listed}."
        content: dict[str, Any] = {
            shape: {"schema": {"type": "object" if "json" in shape else "string"}}
            for shape in own
            if isinstance(shape, str)
        }
        if models := [references[shape] for shape in own if isinstance(shape, type)]:
            schema = {"anyOf": models} if models[1:] else models[0]
            content = {"application/json": {"schema": schema}} | content
        responses[str(status)] = response | ({"content": content} if content else {})
    return responses


def _codes(operation: Operation) -> dict[int, list[str]]:
    sets = [operation.errors]
    if operation.body or operation.query or operation.key == "admin":
        sets.append({400: "invalid_request unsupported_parameter"})
    if operation.body:
        sets.append({408: "request_timeout", 413: "too_large"})
    if operation.key != "none":
        sets.append({401: "invalid_api_key", 403: "cross_origin", 500: "internal_error"})
    if operation.key == "admin":
        sets.append({403: "admin_disabled", 503: "catalogue_unavailable"})
    if operation.key in ("generate", "manage"):
        sets.append({403: "insufficient_scope", 404: "tenant_not_found"})
        sets.append({500: "adapter_damaged", 503: "catalogue_unavailable store_unavailable"})
    codes: dict[int, list[str]] = {}
    for errors in sets:
        for status, words in errors.items():
            codes.setdefault(status, []).extend(words.split())
    return codes


def _as_list(answer: Shape | list[Shape]) -> list[Shape]:
    return answer if isinstance(answer, list) else [answer]
