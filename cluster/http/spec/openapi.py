"""Builds the OpenAPI document from the routes' operations.

FastAPI's own generator cannot: routes read their bodies themselves, within limits and only once the
caller is known, so their signatures do not show what they take.
"""

import re
from http import HTTPStatus
from importlib import metadata
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from lorafleet.cluster.http.middleware.auth import TENANT_HEADER
from lorafleet.cluster.http.spec.operation import Content, Operation
from lorafleet.cluster.http.spec.responses import Error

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
_IN_PATH = {
    "name": "The adapter's name. It may hold slashes.",
    "model": "The base's name, `NAME`, `NAME@VERSION` or `BASE:NAME`.",
    "tenant": "The tenant's name.",
    "key": "The key's id.",
    "file": "The file's name.",
}
_FILES = {
    "type": "object",
    "required": ["files"],
    "properties": {"files": {"type": "array", "items": {"type": "string", "format": "binary"}}},
}
_References = dict[Any, Any]


def build_document(operations: list[Operation]) -> dict[str, Any]:
    models: set[type[BaseModel]] = {Error}
    for operation in operations:
        contents = [c for answer in operation.answers.values() for c in _as_list(answer)]
        models |= {c for c in (operation.body, *contents) if isinstance(c, type)}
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
    for operation in operations:
        method, path = operation.route.split()
        paths.setdefault(path, {})[method.lower()] = _describe(operation, references)
    return {
        "openapi": "3.1.0",
        "info": {"title": "lorafleet", "version": own_version(), "description": _ABOUT},
        "tags": [{"name": tag} for tag in dict.fromkeys(one.tag for one in operations)],
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def own_version() -> str:
    try:
        return metadata.version("lorafleet")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "unknown"


def _describe(operation: Operation, references: _References) -> dict[str, Any]:
    described: dict[str, Any] = {
        "operationId": re.sub(r"\W+", "_", operation.summary.lower().replace("'", "")),
        "tags": [operation.tag],
        "summary": operation.summary,
        "description": operation.description.replace("\n", " ") + _NEEDS[operation.key],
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
        {"name": name, "in": "path", "required": True, "schema": text, "description": meaning}
        for name, meaning in _IN_PATH.items()
        if f"{{{name}}}" in operation.route
    ]
    fields = operation.query.model_json_schema()["properties"] if operation.query else {}
    for name, field in fields.items():
        meaning, schema = field.pop("description"), field.get("anyOf", [field])[0]  # never null
        parameters.append({"name": name, "in": "query", "schema": schema, "description": meaning})
    if operation.key in ("generate", "manage"):
        meaning = "With the admin key: the tenant to act for."
        parameters.append(
            {"name": TENANT_HEADER, "in": "header", "schema": text, "description": meaning}
        )
    return parameters


def _responses(operation: Operation, references: _References) -> dict[str, Any]:
    contents = {status: _as_list(answer) for status, answer in operation.answers.items()}
    codes = _codes(operation)
    responses = {}
    for status in sorted(contents.keys() | codes.keys()):
        own = [*contents.get(status, ()), *[Error] * (status in codes)]
        response: dict[str, Any] = {"description": f"{HTTPStatus(status).phrase}."}
        if status in codes:
            listed = ", ".join(f"`{code}`" for code in dict.fromkeys(codes[status]))
            response["description"] += f" Its codes include {listed}."
        content: dict[str, Any] = {
            media_type: {"schema": {"type": "object" if "json" in media_type else "string"}}
            for media_type in own
            if isinstance(media_type, str)
        }
        if models := [references[model] for model in own if isinstance(model, type)]:
            schema = {"anyOf": models} if models[1:] else models[0]
            content = {"application/json": {"schema": schema}} | content
        responses[str(status)] = response | ({"content": content} if content else {})
    return responses


def _codes(operation: Operation) -> dict[int, list[str]]:
    """Returns a route's error codes by status: its own, and those that its key, query and body
    bring.
    """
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


def _as_list(answer: Content | list[Content]) -> list[Content]:
    return answer if isinstance(answer, list) else [answer]
