"""Prints the public names of the installed release, for test_released_names.py.

Run it in a checkout of a release, and keep its output as RELEASE/names.json.
"""

import ast
import importlib
import inspect
import json
import pkgutil

PACKAGES = ("cluster", "kernels", "registry", "replicas")


def parameters(thing):
    """Each parameter's name, its kind and whether it is required. None if it takes no call."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keyword": [p.name for p in named if p.kind == p.KEYWORD_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
    }


def defined(body, owner, prefix=""):
    """The public constants, functions, classes and methods that these statements define."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if not node.name.startswith("_"):
                thing = getattr(owner, node.name)
                yield prefix + node.name, parameters(thing)
                if isinstance(node, ast.ClassDef):
                    yield from defined(node.body, thing, f"{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not prefix:
            for name in ast.walk(node):
                assigned = isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
                if assigned and name.id.isupper() and not name.id.startswith("_"):
                    yield name.id, None


if __name__ == "__main__":
    lines = []
    for package in PACKAGES:
        root = importlib.import_module(f"lorafleet.{package}")
        for found in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            module = importlib.import_module(found.name)
            names = dict(defined(ast.parse(inspect.getsource(module)).body, module))
            lines.append(f"{json.dumps(found.name)}: {json.dumps(names, separators=(',', ':'))}")
    print("{\n" + ",\n".join(lines) + "\n}")
