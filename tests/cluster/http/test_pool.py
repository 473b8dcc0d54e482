"""--lora-pool-gb, as tenants and operators see it."""

import pytest

from lorafleet.registry.limits import GIB
from support import oracle
from support.cluster import eventually
from support.local_router import local_router
from support.loop import tenant_on
from support.models import prompt
from support.oracle import PROJECTIONS
from support.tenants import ADMIN_KEY, code

POOL = 300 * 1024


@pytest.fixture(scope="module")
def base(model):
    return model("llama")


@pytest.fixture(scope="module")
def local(base, tmp_path_factory):
    with local_router(base, tmp_path_factory.mktemp("state"), {"lora_pool_gb": POOL / GIB}) as own:
        yield own


def gauge(local, name):
    lines = local.line.call(ADMIN_KEY, "GET", "/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"lorafleet_{name}{{"))


def test_many_small_adapters_and_several_saved_heads_are_resident_at_once(local, base, adapter):
    tenant, forms = tenant_on(local), [{"r": 1}] * 12 + [{"modules_to_save": ["lm_head"]}] * 2
    folders = [adapter(base, seed=seed, **form) for seed, form in enumerate(forms)]
    reports = [tenant.add(f"a{i}", folder, wait="resident") for i, folder in enumerate(folders)]
    total = sum(report["slot_bytes"] for report in reports)
    assert eventually(lambda: gauge(local, "pool_filled_bytes") == total)
    assert (gauge(local, "slots_filled"), gauge(local, "pool_bytes")) == (14, POOL)
    assert gauge(local, "slots") == 14 * POOL // total
    deployment = tenant.call("GET", "/v1/deployment").json()
    assert (deployment["lora_pool_bytes"], deployment["shards"]) == ([POOL], 1)
    for i in (0, 13):
        peft = oracle.load_oracle(base, folders[i])
        oracle.assert_equals_oracle(peft, prompt(9), *tenant.score(f"a{i}", prompt(9)))


def test_an_adapter_that_exceeds_the_pool_is_refused_at_registration(local, base, adapter):
    tenant = tenant_on(local)
    refused = tenant.put("a", adapter(base, r=32, target_modules=PROJECTIONS))
    assert code(refused) == (413, "too_large") and "--lora-pool-gb" in refused.text
    assert refused.json()["error"]["report"]["coverage"] == "none"
    assert tenant.call("GET", "/v1/adapters/a").status_code == 404


def test_a_stored_version_that_a_smaller_pool_cannot_hold_is_barred(
    local, base, adapter, monkeypatch
):
    tenant = tenant_on(local)
    tenant.add("a", adapter(base))
    assert gauge(local, "adapter_barred") == 0
    monkeypatch.setattr(local.fleet.registry.footprints, "pools", lambda: (1024,))
    assert code(tenant.complete("a", prompt(5))) == (409, "too_large")
    assert tenant.call("GET", "/v1/adapters/a").json()["refused"]["code"] == "too_large"
    (listed,) = tenant.call("GET", "/v1/adapters").json()["data"]
    assert listed["refused"]["code"] == "too_large" and gauge(local, "adapter_barred") >= 1


def test_pins_may_take_half_of_the_pool(local, base, adapter):
    tenant = tenant_on(local)
    for seed, name in enumerate("ab"):
        tenant.add(name, adapter(base, seed=seed, modules_to_save=["lm_head"]))
    first, second = (tenant.call("PATCH", f"/v1/adapters/{n}", json={"pinned": True}) for n in "ab")
    assert first.ok and code(second) == (409, "no_slot_to_pin")
