"""A tenant's pages, each checked against the API; and every page by keyboard and on a phone."""

import datetime

import pytest
from playwright.sync_api import expect

from lorafleet.registry.storage import redis_keys
from support.browser import MARKUP, drop, press, region, sign_in
from support.proxy import proxy_to
from support.tenants import ADMIN_KEY

pytestmark = pytest.mark.long
PAGES = "cluster", "tenants", "tenants/{}", "add", "mix", "adapters/a", "usage", "audit"


def test_a_canarys_versions_stand_side_by_side(page, owner):
    tenant = owner("a", "a", "a")
    tenant.set("a", traffic={"1": 3, "3": 1})
    assert all(tenant.complete(f"a@{n}", [5], max_tokens=3, ignore_eos=True).ok for n in (1, 1, 3))
    assert tenant.complete("a@3", [5] * 600).status_code == 400
    sign_in(page, tenant.url, tenant.key, "adapters/a")
    rows = region(page, "Errors and latency").get_by_role("row")
    expect(rows.first).to_have_text("Version 1Version 3")
    cells = [row.locator("td").all_inner_texts() for row in rows.all()[1:]]
    assert cells[:3] == [["75%", "25%"], ["2", "2"], ["0", "1 (50%)"]]
    stats = tenant.show("a:stats")["data"][::2]
    kinds = [(k, p) for k in ("first_token_seconds", "seconds_per_token") for p in ("p50", "p95")]
    for texts, (kind, rank) in zip(cells[3:], kinds, strict=True):
        seconds = [float(text.split()[0]) / (1000 if "ms" in text else 1) for text in texts]
        assert seconds == pytest.approx([one[kind][rank] for one in stats], rel=0.05)


def test_the_chart_has_a_bar_for_each_day_as_high_as_its_tokens(page, site, owner):
    tenant, today = owner(), datetime.datetime.now(datetime.UTC).date()
    for ago, tokens in {1: 3000, 3: 750, 40: 9000}.items():
        day = str(today - datetime.timedelta(ago))
        counts = {"requests": 2, "prompt_tokens": tokens, "cached_tokens": 0}
        counts["completion_tokens"] = tokens // 3
        site.redis.client.zadd(redis_keys.DAYS + tenant.name, {day: 0})
        fields = {f"a@1:{name}": count for name, count in counts.items()}
        site.redis.client.hset(f"{redis_keys.USAGE}{tenant.name}:{day}", mapping=fields)
    sign_in(page, tenant.url, tenant.key, "usage")
    bars = page.locator(".bar")
    expect(bars).to_have_count(30)
    heights = bars.evaluate_all(
        "all => all.map(bar => [...bar.children].reduce((sum, i) => sum + i.offsetHeight, 0))"
    )
    assert heights == pytest.approx([0] * 26 + [45, 0, 178, 0], abs=2)
    page.get_by_label("Period").select_option("90")
    expect(bars).to_have_count(90)
    assert page.locator(".bar:has(i:not([hidden]))").evaluate_all(
        "all => all.map(b => b.title)"
    ) == [
        f"{row['day']}: {row['prompt_tokens']:,} prompt tokens, "
        f"{row['completion_tokens']:,} output tokens"
        for row in tenant.call("GET", "/v1/usage").json()["data"]
    ]


def test_the_audit_trail_is_newest_first_and_whole(page, owner):
    tenant = owner("a", "a")
    for share in range(1, 61):
        tenant.set("a", traffic={"1": share, "2": 100 - share})
    sign_in(page, tenant.url, tenant.key, "audit")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    expect(rows.first).to_contain_text("Changed acalls go to version 1 (60%) and version 2 (40%)")
    press(page, "Show older")
    expect(rows.last).to_contain_text("Made the tenant")
    trail = tenant.call("GET", "/v1/audit").json()["data"]
    shown = rows.locator("th span").evaluate_all("all => all.map(one => one.title)")
    assert shown == [entry["id"] for entry in reversed(trail)]
    expect(page.get_by_role("button", name="Show older")).to_have_count(0)


def test_metadata_is_edited_as_text_and_a_download_registers_to_the_same_digest(page, owner):
    tenant = owner("team/a")
    tenant.set("team/a@1", metadata={"note": "two\nlines", "old": "1"})
    sign_in(page, tenant.url, tenant.key, "adapters/team/a")
    press(page, "Edit metadata")
    page.get_by_role("button", name="Remove").last.press("Enter")
    press(page, "Add an entry")
    page.keyboard.insert_text("note")
    page.get_by_label("Value").last.fill(MARKUP)
    press(page, "Save metadata")
    expect(page.get_by_role("alert")).to_have_text('The key "note" is there twice.')
    page.get_by_label("Key", exact=True).last.fill("__proto__")
    press(page, "Save metadata")
    expect(page.get_by_role("button", name="Edit metadata")).to_be_focused()
    expect(region(page, "About version 1")).to_contain_text(f"__proto__{MARKUP}")
    (version,) = tenant.show("team/a")["versions"]
    assert version["metadata"] == {"note": "two\nlines", "__proto__": MARKUP}

    with page.expect_download() as download:
        page.get_by_role("button", name="Download").press("Enter")
    assert download.value.suggested_filename == "team-a-1.tar"
    assert tenant.add("again", download.value.path())["digest"] == version["digest"]


def test_every_page_works_under_a_proxys_prefix(page, site, owner, trained):
    tenant = owner("a")
    with proxy_to(site.url) as proxy:
        page.goto(f"{proxy.url}/")
        page.get_by_label("API key").fill(ADMIN_KEY)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Tenants").click()
        press(page, f"Act for {tenant.name}")
        expect(page.get_by_role("link", name="a v1")).to_be_visible()
        drop(page, trained)
        expect(page.locator(".chosen code")).to_have_count(2)
        page.get_by_label("Name", exact=True).fill("b")
        press(page, "Register")
        expect(region(page, "Call it")).to_contain_text(f"curl {proxy.url}/v1/chat/completions")
        page.get_by_label("Most tokens").fill("4")
        page.get_by_label("Prompt").fill("Hi")
        press(page, "Compare")
        expect(page.get_by_text("The answers differ")).to_be_visible()
        with page.expect_download():
            page.get_by_role("button", name="Download").click()
        for _ in each_page(page, proxy.url, tenant):
            expect(page.get_by_role("alert")).to_have_count(0)
        press(page, "Sign out")
        expect(page.get_by_label("API key")).to_be_focused()
        assert (page.url, proxy.strays) == (f"{proxy.url}/ui#/", [])
    assert tenant.show("b")["traffic"] == {"1": 100}


def each_page(page, url, tenant):
    for view in PAGES:
        page.goto(f"{url}/ui#/{view.format(tenant.name)}")
        page.reload()
        expect(page.locator("main .card").first).to_be_visible()
        yield view


def as_admin_for(page, site, tenant):
    sign_in(page, site.url, ADMIN_KEY, f"tenants/{tenant.name}")
    press(page, "Act for this tenant")
    expect(page.get_by_role("button", name=f"Acting for {tenant.name}")).to_be_visible()


def test_tab_reaches_every_control_and_each_has_a_name(page, site, owner):
    tenant = owner("a", "a")
    as_admin_for(page, site, tenant)
    for view in each_page(page, site.url, tenant):
        controls = page.locator(":is(a, button, input, select, textarea, summary):visible")
        page.evaluate("addEventListener('focusin', event => event.target.reached = true)")
        for _ in range(controls.count() + 5):  # a few regions that scroll take the focus too
            page.keyboard.press("Tab")
        missed = controls.evaluate_all(
            """all => all.filter(one => !one.reached
                || !(one.ariaLabel || one.labels?.length || one.matches("a, button, summary")
                    && one.textContent)).map(one => one.outerHTML)"""
        )
        assert missed == [], view


def test_nothing_lies_past_the_edge_at_any_width_with_the_longest_names(
    page, site, owner, tmp_path
):
    tenant = owner("a", "a", "x" * 128, name="t" * 64)
    tenant.set("a@1", metadata={"k" * 200: "v" * 1024})
    assert tenant.complete("x" * 128, [5], max_tokens=1).ok
    assert tenant.complete("x" * 128, [5] * 600).status_code == 400
    page.emulate_media(color_scheme="dark")
    as_admin_for(page, site, tenant)
    for view in each_page(page, site.url, tenant):
        for width in (1170, 1000, 770, 360):
            page.set_viewport_size({"width": width, "height": 740})
            cut_off = page.locator("html, .scroll").evaluate_all(
                "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)"
            )
            assert cut_off == [], (view, width)
        page.screenshot(path=tmp_path / f"{view.replace('/', '-')}.png", full_page=True)
