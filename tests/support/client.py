"""A new tenant on a cluster with keys, and the `lorafleet` command as that tenant calls it."""

import copy
import json
import uuid
from types import SimpleNamespace

import requests

from lorafleet.cluster.cli import main
from support.tenants import ADMIN_KEY, bearer


def admin(cluster, method, path, **options):
    return cluster.call(method, f"/admin/tenants{path}", headers=bearer(ADMIN_KEY), **options)


def new_tenant(cluster, **terms):
    """The cluster's client, with the new tenant's `name` and `key`."""
    made = admin(cluster, "POST", "", json={"name": uuid.uuid4().hex[:8], **terms})
    assert made.status_code == 201, made.text
    tenant = copy.copy(cluster)
    tenant.name, tenant.key = made.json()["name"], made.json()["api_key"]
    tenant.http = requests.Session()
    tenant.http.trust_env = False
    tenant.http.headers["Authorization"] = f"Bearer {tenant.key}"
    return tenant


def traffic(tenant, name):
    return tenant.call("GET", f"/v1/adapters/{name}").json()["traffic"]


def command(capsys, *arguments):
    capsys.readouterr()
    status = main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    body = json.loads(out) if "--json" in arguments and out else None
    return SimpleNamespace(status=status, out=out, err=err, lines=lines, json=body)
