"""The operator's pages, each checked against the API, and that no tenant reaches them."""

import re
import time

import pytest
from playwright.sync_api import expect

from support.browser import MARKUP, agree, press, region, sign_in
from support.client import command
from support.cluster import BASE
from support.local_router import local_router
from support.operated import (
    copy_name,
    files_of,
    pipeline_down,
    store,
    store_under_wider_flags,
    view_of,
)
from support.tenants import ADMIN_KEY


def take_secret(page):
    """Reads a new key, and sees that it leaves the page with the very click that closes it."""
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("shown only this once")
    secret = dialog.locator("pre").inner_text()
    at_once = dialog.get_by_role("button", name="Done").evaluate(
        "done => (done.click(), document.documentElement.outerHTML)"
    )
    assert secret not in at_once + page.content() + page.evaluate("JSON.stringify(sessionStorage)")
    return secret


def test_a_tenant_from_its_making_through_its_keys_to_its_deletion(page, site):
    def scope(key):
        return site.line.call(key, "GET", "/v1/deployment").json().get("scope")

    def shown():
        return site.line.admin("GET", "/acme").json()

    sign_in(page, site.url, ADMIN_KEY, "tenants")
    for label, value in {"Name": "acme", "Weight": "2.5", "Stored, in GB": "1.5"}.items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Enter")
    first = take_secret(page)
    expect(page.get_by_role("heading", level=1)).to_have_text("acme")
    assert (scope(first), shown()["weight"], shown()["quota"]) == ("manage", 2.5, {"bytes": 15e8})

    site.line.admin("PATCH", "/acme", json={"quota": {"adapters": 7}})  # which Save must not undo
    page.get_by_label("Stored, in GB").fill("")
    page.get_by_label("Pinned adapters").fill("0")
    page.keyboard.press("Enter")
    expect(page.get_by_role("spinbutton", name="Adapters", exact=True)).to_have_value("7")
    assert shown()["quota"] == {"adapters": 7, "pinned": 0}

    page.get_by_label("Label").fill(MARKUP)
    page.keyboard.press("Enter")
    second = take_secret(page)
    expect(region(page, "Keys")).to_contain_text(MARKUP)
    ids = [key["id"] for key in shown()["keys"]]
    press(page, f"Rotate {ids[1]}")
    agree(page, "Rotate", "fail at once")
    expect(page.get_by_role("dialog")).to_contain_text("The new generate key")
    third = take_secret(page)
    expect(page.get_by_role("button", name=f"Rotate {ids[1]}")).to_have_count(0)
    press(page, f"Revoke {ids[0]}")
    agree(page, "Revoke")
    expect(region(page, "Changes, the newest first").locator("tbody tr").first).to_contain_text(
        f"revoked {ids[0]}"
    )
    assert [scope(key) for key in (first, second, third)] == [None, None, "generate"]

    press(page, "Delete acme")
    agree(page, "Delete", "revokes 1 key and deletes 0 adapters")
    expect(page.get_by_role("heading", level=1)).to_have_text("Tenants")
    assert site.line.admin("GET", "/acme").status_code == 404


@pytest.mark.long
def test_acting_for_one_tenant_and_then_another_carries_nothing_over(page, site, owner):
    first, second = owner("of-first"), owner("of-second")
    sign_in(page, site.url, ADMIN_KEY, "tenants")
    press(page, f"Act for {first.name}")
    page.get_by_role("link", name="of-first v1").click()
    page.get_by_label("Prompt").fill("for the first")
    press(page, "Pin")
    press(page, "Unpin")
    expect(page.get_by_role("button", name="Pin", exact=True)).to_be_focused()
    assert first.call("GET", "/v1/audit?order=desc").json()["data"][0]["actor"] == "admin"
    press(page, f"Acting for {first.name}")
    page.get_by_role("dialog").get_by_role("combobox").select_option(second.name)
    agree(page, "Switch")
    page.get_by_role("link", name="of-second v1").click()
    expect(page.get_by_label("Prompt")).to_have_value("")
    assert "of-first" not in page.content()

    assert site.line.admin("DELETE", f"/{second.name}").status_code == 204
    page.reload()
    expect(page.locator("#toast")).to_have_text(f"There is no tenant {second.name} any more.")
    expect(page.get_by_role("button", name="Acting for default")).to_be_visible()


def test_a_tenants_key_reaches_nothing_of_the_operators(page, site, owner):
    other, tenant, asked = owner("theirs"), owner(), []
    page.on("request", lambda request: asked.append(request.url))
    sign_in(page, site.url, tenant.key)
    links = page.get_by_role("navigation", name="Pages").get_by_role("link")
    expect(links).to_have_text(["Adapters", "Usage", "Audit", "API"])
    for view in ("cluster", "tenants", f"tenants/{other.name}"):
        page.goto(f"{site.url}/ui#/{view}")
        expect(page.get_by_role("main")).to_have_text("This page takes the admin key.")
    assert not any("/admin/" in url for url in asked)
    for path in ("cluster", "tenants", f"tenants/{other.name}/usage"):
        assert tenant.call("GET", f"/admin/{path}").status_code == 401

    press(page, "Sign out")
    page.get_by_text("Using the admin key?").click()
    page.get_by_label("Tenant to act for").fill(other.name)
    page.get_by_label("API key").fill(tenant.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Only the admin key may name another tenant")


@pytest.mark.long
def test_the_cluster_view_follows_the_api_by_itself(page, site, owner, adapter):
    tenant = owner("a")
    sign_in(page, site.url, ADMIN_KEY)
    pipeline = region(page, f"Pipeline {view_of(site)['pipelines'][0]['id']}")
    expect(pipeline.get_by_role("list", name="Stages").locator("p")).to_have_text(
        ["Stage 0 · layers 0\N{EN DASH}1", "Stage 1 · layers 2\N{EN DASH}3"]
    )
    assert tenant.complete("a", [5], max_tokens=2).ok and not tenant.complete(MARKUP, "a").ok
    wider = adapter(site.base, target_modules=["down_proj"])
    store_under_wider_flags(site, tenant.name, "old", wider)
    expect(pipeline.locator(".pool li", has_text=tenant.name)).to_have_text(f"a@1{tenant.name}")
    expect(region(page, "Barred versions").locator("tbody tr")).to_have_text(
        f"{tenant.name}old@1applies_nowhereIts calls fail"
    )
    expect(region(page, "Recent refusals")).to_contain_text(MARKUP)
    expect(page.get_by_label("Problems").locator(".notice")).to_have_text(
        [problem["message"] for problem in view_of(site)["problems"]]
    )
    expect(page.locator(".top .chip")).to_have_text("Needs attention")
    assert tenant.call("DELETE", "/v1/adapters/old").ok


@pytest.mark.long
def test_a_view_that_no_longer_arrives_is_not_left_standing_as_well(page, site):
    sign_in(page, site.url, ADMIN_KEY)
    state = page.locator(".top .chip")
    expect(state).to_have_text(re.compile("All is well|with warnings"))
    hanging = []
    page.route("**/admin/cluster", lambda route: hanging.append(route), times=1)
    expect(state).to_have_text("Not known")
    expect(page.get_by_label("Problems")).to_contain_text("What is below is out of date")
    expect(state).to_have_text(re.compile("All is well|with warnings"))


@pytest.mark.long
def test_with_redis_away_both_consoles_open_and_say_so(page, site, owner):
    tenant = owner("a")
    assert tenant.complete("a", [5], max_tokens=1).ok
    with site.redis.killed():
        sign_in(page, site.url, ADMIN_KEY)
        expect(page.get_by_label("Problems")).to_contain_text("Redis is out of reach.")
        expect(region(page, "Barred versions")).to_contain_text("not known")
        expect(region(page, "Recent refusals")).to_contain_text("not known")
        assert view_of(site)["redis"]["reachable"] is False
        page.get_by_role("link", name="Tenants").click()
        expect(page.get_by_role("alert")).to_contain_text("The catalogue is out of reach")
        press(page, "Sign out")
        expect(page.get_by_label("API key")).to_be_focused()
        sign_in(page, site.url, tenant.key, "adapters/a")
        expect(page.locator(".top .chip")).to_have_text("Not known")
        expect(page.get_by_role("navigation", name="Adapters")).to_contain_text("out of reach")
        expect(page.get_by_text("No adapters yet")).to_have_count(0)
        expect(page.get_by_text("Its metadata cannot be read just now.")).to_be_visible()
    expect(page.locator(".top .chip")).to_have_text("Serving")
    expect(page.get_by_role("link", name="a v1")).to_be_visible()
    assert tenant.complete("a", [5], max_tokens=1).ok


@pytest.mark.long
def test_with_the_pipeline_down_nothing_is_called_well_or_serving(page, site, owner):
    tenant = owner("a")
    sign_in(page, site.url, ADMIN_KEY)
    expect(region(page, "Summary")).to_contain_text("Pipelines ready1")
    with pipeline_down(site):
        expect(page.get_by_label("Problems")).to_contain_text("No pipeline is running")
        expect(region(page, "Summary")).to_contain_text("Pipelines ready0")
        assert tenant.complete(BASE, "a").status_code == 503
        page.get_by_role("link", name="Tenants").click()
        press(page, f"Act for {tenant.name}")
        page.get_by_role("link", name="a v1").click()
        expect(page.locator(".top .chip")).to_have_text("No pipeline")
    expect(page.locator(".top .chip")).to_have_text("Serving")
    assert tenant.complete("a", "a", max_tokens=1).ok


@pytest.mark.long
def test_a_thousand_adapters_can_all_be_reached(page, site, owner):
    names = [f"team-{i % 10}/adapter-{i:04}" for i in range(1005)]
    tenant = owner(names[0])
    copy_name(site, tenant.name, names[0], names[1:])
    began = time.monotonic()
    assert view_of(site)["barred"]["unplanned"] == 0
    surveyed = time.monotonic()
    sign_in(page, site.url, tenant.key, f"adapters/{max(names)}")
    listed = page.locator(".adapters a")
    expect(page.locator(".top .chip")).to_have_text("Serving")
    print(f"view {surveyed - began:.2f} s, page {time.monotonic() - surveyed:.2f} s")
    expect(listed).to_have_count(201)  # and the one that is open
    for _ in range(5):
        page.get_by_role("button", name="Show more").press("Enter")
    titles = listed.evaluate_all("all => all.map(one => one.title)")
    assert titles == sorted(names)
    page.get_by_label("Filter adapters").fill("ADAPTER-1003")
    listed.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(tenant.show(names[1003])["name"])


@pytest.mark.long
def test_each_stage_shows_its_shards(page, model, trained, tmp_path, capsys, monkeypatch):
    flags = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}
    with local_router(model("llama"), tmp_path / "state", flags, tensor_parallel_size=2) as site:
        store(site, "default", [("a", files_of(trained))])
        assert site.line.served(ADMIN_KEY, "a") == "a@1"
        sign_in(page, site.url, ADMIN_KEY)
        stages = page.get_by_role("list", name="Stages").get_by_role("listitem")
        expect(stages).to_contain_text(["Shard 0Shard 11 adapter load,"] * 2)
        (pipeline,) = view_of(site)["pipelines"]
        assert [stage["shards"] for stage in pipeline["stages"]] == [2, 2]
        assert pipeline["pool"]["adapters"][0]["modules"] == [4, 4]
        monkeypatch.setenv("LORAFLEET_ADMIN_KEY", ADMIN_KEY)
        assert "Stage 1: layers 2-3, 2 shards;" in command(capsys, "status", "--url", site.url).out
        page.goto("about:blank")
