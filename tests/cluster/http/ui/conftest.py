"""The console in headless Chromium, on a real router, Redis and pipeline in the test's process."""

import pytest

from support import oracle
from support.browser import chromium, watched_page
from support.loop import tenant_on
from support.operated import operated, store
from support.tenants import variant


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def site(browser, model, tmp_path_factory):
    with operated(model("llama"), tmp_path_factory.mktemp("state")) as running:
        yield running


@pytest.fixture
def page(browser, tmp_path):
    with watched_page(browser, tmp_path) as opened:
        yield opened


@pytest.fixture(scope="session")
def trained(model, tmp_path_factory):
    return oracle.save_adapter(model("llama"), tmp_path_factory.mktemp("trained"), strength=0.5)


@pytest.fixture
def owner(site, trained):
    """Makes a tenant with a version for each of `names`. A name's last one has its traffic."""

    def make(*names, **terms):
        tenant = tenant_on(site, **terms)
        store(site, tenant.name, [(name, variant(trained, i)) for i, name in enumerate(names)])
        tenant.show = lambda name: tenant.call("GET", f"/v1/adapters/{name}").json()
        tenant.numbers = lambda name: [one["version"] for one in tenant.show(name)["versions"]]
        tenant.set = lambda name, **body: tenant.call(
            "PATCH", f"/v1/adapters/{name}", json=body
        ).raise_for_status()
        return tenant

    return make
