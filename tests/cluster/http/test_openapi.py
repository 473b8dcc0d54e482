"""The OpenAPI document against the application's own routes."""

import ast
import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from fastapi.routing import iter_route_contexts
from openapi_spec_validator import validate

from lorafleet import cluster, registry, replicas
from lorafleet.cluster.http.app import create_app, document, operations

DESCRIBED = operations()


def undecorated(source):
    """Returns the source's syntax tree without decorators, in which routes describe themselves."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if hasattr(node, "decorator_list"):
            node.decorator_list = []
    return tree


@pytest.fixture(scope="module")
def endpoints():
    return {
        f"{method} {route.path_format}": route.endpoint
        for route in iter_route_contexts(create_app(Mock()).routes)
        for method in route.methods
    }


def test_every_route_is_described_and_no_other(endpoints):
    assert sorted(operation.route for operation in DESCRIBED) == sorted(endpoints)


def test_the_document_is_valid_and_every_operation_says_what_it_does():
    validate(document())
    operations = [one for path in document()["paths"].values() for one in path.values()]
    assert len(operations) == len(DESCRIBED)
    for one in operations:
        assert one["summary"] and one["description"]
        assert min(one["responses"]) < "400"


@pytest.mark.parametrize("operation", DESCRIBED, ids=lambda operation: operation.route)
def test_the_described_body_query_and_key_are_those_that_the_route_reads(endpoints, operation):
    source = ast.unparse(undecorated(inspect.getsource(endpoints[operation.route])))
    for reader, model in (("read_json", operation.body), ("read_query", operation.query)):
        read = set(re.findall(rf"{reader}\(request, (\w+)\)", source)) - {"Body"}
        if not (operation.takes_files and reader == "read_json"):  # a helper reads that one
            assert read == {model.__name__} - {"Body"} if model else not read
    assert ("'manage')" in source) == (operation.key == "manage")
    if operation.example:
        operation.body.model_validate(operation.example)


@pytest.fixture(scope="module")
def strings():
    """Every string in the code that runs, leaving out all that only describes the routes."""
    folders = [Path(package.__file__).parent for package in (cluster, registry, replicas)]
    files = (p for folder in folders for p in folder.rglob("*.py") if p.parent.name != "spec")
    nodes = (node for path in files for node in ast.walk(undecorated(path.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


def test_every_described_error_code_is_one_that_the_source_has(strings):
    codes = {code for one in DESCRIBED for words in one.errors.values() for code in words.split()}
    assert codes - strings == set()


def test_a_routes_own_description_does_not_count_as_source(strings):
    assert "POST /admin/tenants" not in strings  # which only a decorator has
    assert "tenant_not_found key_not_found" not in strings  # which only spec/ has
