"""A router and engine in the test's process, and a new tenant on it."""

from support.cluster import Client
from support.tenants import Line


def tenant_on(local, **terms):
    """Returns a client of `local_router` with a new tenant's `name` and `key`."""
    line = Line(local.url)
    with line.http:
        name, key = line.new_tenant(**terms)
    client = Client(local.url, key)
    client.name, client.key = name, key
    return client
