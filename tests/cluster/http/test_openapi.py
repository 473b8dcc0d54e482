"""The OpenAPI document against the application's own routes."""

import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from fastapi.routing import iter_route_contexts
from openapi_spec_validator import validate

from lorafleet import cluster, registry, replicas
from lorafleet.cluster.http.app import create_app
from lorafleet.cluster.http.spec.openapi import document
from lorafleet.cluster.http.spec.operations import OPERATIONS

DESCRIBED = [operation for group in OPERATIONS.values() for operation in group]


def unnamed(route):
    return re.sub(r"{[^}]*}", "{}", route)


@pytest.fixture(scope="module")
def endpoints():
    return {
        unnamed(f"{method} {route.path}"): route.endpoint
        for route in iter_route_contexts(create_app(Mock()).routes)
        for method in route.methods
    }


def test_every_route_is_described_and_no_other(endpoints):
    assert sorted(unnamed(operation.route) for operation in DESCRIBED) == sorted(endpoints)


def test_the_document_is_valid_and_every_operation_says_what_it_does():
    validate(document())
    operations = [one for path in document()["paths"].values() for one in path.values()]
    assert len(operations) == len(DESCRIBED)
    for one in operations:
        assert one["summary"] and one["description"]
        assert min(one["responses"]) < "400"


@pytest.mark.parametrize("operation", DESCRIBED, ids=lambda operation: operation.route)
def test_the_described_body_query_and_key_are_those_that_the_route_reads(endpoints, operation):
    source = inspect.getsource(endpoints[unnamed(operation.route)])
    for reader, model in (("read_json", operation.body), ("read_query", operation.query)):
        read = set(re.findall(rf"{reader}\(request, (\w+)\)", source)) - {"Body"}
        if not (operation.takes_files and reader == "read_json"):  # a helper reads that one
            assert read == {model.__name__} - {"Body"} if model else not read
    assert ('"manage")' in source) == (operation.key == "manage")
    if operation.example:
        operation.body.model_validate(operation.example)


def test_every_described_error_code_is_one_that_the_source_has():
    folders = [Path(package.__file__).parent for package in (cluster, registry, replicas)]
    files = (path for folder in folders for path in folder.rglob("*.py"))
    source = "".join(path.read_text() for path in files if path.name != "operations.py")
    codes = {code for one in DESCRIBED for words in one.errors.values() for code in words.split()}
    assert {code for code in codes if f'"{code}"' not in source} == set()
