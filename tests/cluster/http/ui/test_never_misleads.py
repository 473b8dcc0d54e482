"""What the console says is the server's state, and nothing of a tenant outlives signing out."""

import pytest
from playwright.sync_api import expect

from support.browser import agree, drop, enter_key, press, region, run_example, sign_in
from support.cluster import BASE, eventually
from support.operated import copy_name, store_under_wider_flags
from support.proxy import proxy_to
from support.tenants import ADMIN_KEY, CONFIG, WEIGHTS, variant


def compare(page, prompt="Hi", tokens=6):
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_label("Prompt").fill(prompt)
    press(page, "Compare")


def written(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def test_both_sides_answer_under_a_quota_of_one_and_a_verdict_on_them_does_not_linger(page, owner):
    tenant = owner("a", "a", quota={"concurrent_requests": 1})
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 6}
    asked = (
        tenant.call("POST", "/v1/chat/completions", json=body | {"model": m}) for m in (BASE, "a")
    )
    expected = [reply.json()["choices"][0]["message"]["content"] for reply in asked]
    sign_in(page, tenant.url, tenant.key, "adapters/a")
    differ = page.get_by_text("The answers differ")
    for change in (
        lambda: page.get_by_label("Prompt").fill("Another"),
        lambda: page.get_by_label("Left model").select_option("a@1"),
    ):
        compare(page)
        expect(differ).to_be_visible()
        assert page.locator(".answer").all_text_contents() == expected
        change()
        expect(differ).to_have_count(0)
    assert [one["errors"] for one in tenant.show("a:stats")["data"]] == [0, 0]


@pytest.mark.parametrize("how", ["signs out", pytest.param("is revoked", marks=pytest.mark.long)])
def test_the_next_tenant_in_the_tab_finds_nothing_of_the_last(page, site, owner, how):
    first, second = owner("private-one", "private-two"), owner("own")
    sign_in(page, site.url, first.key, "adapters/private-one")
    page.get_by_role("link", name="private-two v1").click()
    page.get_by_role("link", name="private-two v1").click()
    page.get_by_role("link", name="private-one v1").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("private-one")
    page.get_by_label("Prompt").fill("a private prompt")
    if how == "signs out":
        press(page, "Sign out")
    else:
        (key,) = site.line.admin("GET", f"/{first.name}/keys").json()["data"]
        site.line.admin("DELETE", f"/{first.name}/keys/{key['id']}")
        press(page, "Compare")
    expect(page.get_by_label("API key")).to_be_focused()
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    def assert_no_trace():
        kept = page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
        everything = "".join([page.content(), page.url, page.title(), kept, *asked])
        assert not any(trace in everything for trace in ("private", first.name, first.key))

    assert_no_trace()
    enter_key(page, second.key)
    for _ in range(2):
        expect(page.get_by_role("heading", level=1)).to_have_text("Add an adapter")
        assert_no_trace()
        page.go_back()
        page.wait_for_url("**/ui#/")
    page.get_by_role("link", name="own v1").click()
    expect(page.get_by_label("Prompt")).to_have_value("")
    assert_no_trace()


@pytest.mark.long
def test_a_canarys_folder_dropped_again_says_that_it_moves_the_traffic(
    page, owner, trained, tmp_path
):
    tenant = owner("a", "a")
    tenant.set("a", traffic={"1": 90, "2": 10})
    sign_in(page, tenant.url, tenant.key, "adapters/a")
    expect(page.get_by_role("heading", level=1)).to_have_text("a")
    drop(page, written(tmp_path / "canary", variant(trained, 1)))
    expect(page.locator(".chosen code")).to_have_count(2)
    press(page, "Register")
    agree(page, "Cancel", "version 1 (90%) and version 2 (10%)", "All of them will go")
    assert tenant.show("a")["traffic"] == {"1": 90, "2": 10}
    press(page, "Register")
    agree(page, "Register")
    expect(page.locator("#toast")).to_have_text(
        "This content is a@2. Calls to a now go to version 2."
    )
    assert tenant.show("a")["traffic"] == {"2": 100}


def test_whatever_keep_versions_deletes_is_named_first(page, owner, trained, tmp_path):
    tenant = owner("a", "a", "a")
    assert tenant.call("POST", "/v1/adapters/a:rollback").json()["rolls_back_to"] == 1
    sign_in(page, tenant.url, tenant.key, "adapters/a")
    page.get_by_label("Versions to keep").fill("1")
    page.keyboard.press("Enter")
    agree(page, "Delete", "a limit of 1 version, this deletes version 1.")
    expect(page.locator("#toast")).to_contain_text("Deleted version 1.")
    assert (tenant.numbers("a"), tenant.show("a")["keep_versions"]) == ([2, 3], 1)

    page.reload()
    expect(page.get_by_label("Versions to keep")).to_have_value("1")
    press(page, "Serve version 3")
    agree(page, "Cancel", "They will go to version 3", "deletes version 2. You cannot roll back")
    assert tenant.numbers("a") == [2, 3]
    press(page, "Serve version 3")
    agree(page, "Serve")
    expect(page.get_by_role("heading", name="Verdict on version 3")).to_be_visible()
    assert tenant.numbers("a") == [3]

    drop(page, written(tmp_path / "next", variant(trained, 9)))
    expect(page.locator(".chosen code")).to_have_count(2)
    press(page, "Register")
    agree(page, "Register", "can delete version 3")
    expect(page.locator("#toast")).to_contain_text("now go to version 4. Deleted version 3.")
    assert tenant.numbers("a") == [4]


@pytest.mark.long
def test_a_change_made_elsewhere_is_shown_before_it_is_overwritten(page, owner):
    tenant = owner("a", "a", "a")
    sign_in(page, tenant.url, tenant.key, "adapters/a")
    page.get_by_label("Traffic of version 3").fill("50")
    page.get_by_label("Traffic of version 2").fill("50")
    tenant.set("a", traffic={"1": 100})
    press(page, "Apply traffic")
    expect(page.get_by_role("dialog")).to_contain_text("has changed since this page read it")
    tenant.set("a", keep_versions=1)
    agree(page, "Apply traffic")
    agree(page, "Cancel", "deletes version 1")
    assert (tenant.show("a")["traffic"], tenant.numbers("a")) == ({"1": 100}, [1, 3])


def test_a_name_whose_calls_fail_is_never_called_serving(page, site, owner, adapter):
    tenant = owner("a", "b")
    wider = adapter(site.base, target_modules=["q_proj", "down_proj"])
    store_under_wider_flags(site, tenant.name, "a", wider)
    assert tenant.complete("a", "a").status_code == 409
    sign_in(page, tenant.url, tenant.key, "adapters/a@1")
    expect(page.locator(".top .chip")).to_have_text("Failing")
    expect(page.get_by_text("a@2 has 100% of the traffic, but")).to_be_visible()
    expect(page.get_by_role("link", name="a v2 · barred")).to_be_visible()
    page.get_by_label("Left model").select_option("a@2")
    compare(page, tokens=1)
    expect(page.get_by_role("alert")).to_contain_text("accept partial coverage on its page")
    assert "PATCH" not in page.content()

    assert tenant.complete("b", [5] * 600).status_code == 400
    page.get_by_role("link", name="b v1").click()
    expect(page.locator(".top .chip")).to_have_text("Recent calls failed")
    assert tenant.complete("b", "a", max_tokens=1).ok
    page.get_by_role("link", name="b v1").click()  # which is open already
    expect(page.locator(".top .chip")).to_have_text("Serving", timeout=8000)  # before any poll


@pytest.mark.parametrize("role", ["tenant", "admin"])
def test_the_command_to_call_it_works_without_traffic_and_as_the_admin(page, site, owner, role):
    tenant = owner("team/a")
    assert tenant.call("POST", "/v1/unload_lora_adapter", json={"lora_name": "team/a"}).ok
    if role == "admin":
        page.goto(f"{site.url}/ui#/adapters/team/a")
        page.get_by_text("Using the admin key?").click()
        page.get_by_label("Tenant to act for").fill(tenant.name)
        page.get_by_label("API key").focus()
        enter_key(page, ADMIN_KEY)
    else:
        sign_in(page, site.url, tenant.key, "adapters/team/a")
    key = (
        {"LORAFLEET_ADMIN_KEY": ADMIN_KEY} if role == "admin" else {"LORAFLEET_API_KEY": tenant.key}
    )
    assert run_example(page, **key)["system_fingerprint"].startswith("team/a@1+")


def test_usage_keeps_totals_and_limits_apart_and_has_every_quota(page, owner):
    quota = {"adapters": 9, "bytes": 2 * 10**9, "pinned": 3}
    tenant = owner("a", quota=quota | {"concurrent_requests": 4, "tokens_per_minute": 5000})
    tenant.set("a", pinned=True)
    assert all(tenant.complete("a", [5, 6, 7], max_tokens=1).ok for _ in range(2))
    usage = tenant.call("GET", "/v1/usage").json()
    sign_in(page, tenant.url, tenant.key, "usage")
    expect(region(page, "Usage by day").locator("dl > div")).to_have_text(
        ["Requests2", "Prompt tokens6", "Of them cached0", "Output tokens2"]
    )
    expect(page.get_by_role("heading", name="The last 30 days")).to_be_visible()
    expect(region(page, "Quotas").locator("dl > div")).to_have_text(
        [
            "Adapters1 of 9",
            f"Stored{usage['storage']['bytes'] / 1000:.1f} kB of 2.0 GB",
            "Pinned adapters1 of 3",
            "Requests at once4 at most",
            "Tokens a minute5,000 at most",
        ]
    )
    assert (usage["requests"], usage["total_tokens"], len(usage["quota"])) == (2, 8, 5)
    tenant.set("a", pinned=False)


def test_names_with_a_long_common_start_can_be_told_apart(page, site, owner):
    start = "customer-support-finetune-2026-llama-rank16-lr2e-4"
    names = [f"{start}-{area}-run-{i:03}-final" for area in ("eu", "us") for i in range(75)]
    tenant = owner(names[0])
    copy_name(site, tenant.name, names[0], names[1:])
    sign_in(page, tenant.url, tenant.key)
    ends = page.locator(".adapters a span")
    expect(ends).to_have_count(150)
    shared = page.locator(".group > p").inner_text().removesuffix("…")
    listed = [one["name"] for one in tenant.call("GET", "/v1/adapters?limit=200").json()["data"]]
    assert [shared + end.removeprefix("…") for end in ends.all_inner_texts()] == listed == names
    assert ends.evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")


@pytest.mark.long
def test_a_file_that_the_server_asks_for_joins_the_selection(page, owner, trained, tmp_path):
    tenant = owner()
    sign_in(page, tenant.url, tenant.key)
    expect(page.get_by_role("heading", level=1)).to_have_text("Add your first adapter")
    drop(page, written(tmp_path / "half", {CONFIG: (trained / CONFIG).read_bytes()}))
    expect(page.get_by_label("Name")).to_have_value("half")
    press(page, "Register")
    expect(page.get_by_role("alert")).to_contain_text("Send it too.")
    drop(page, trained / WEIGHTS)
    expect(page.locator(".chosen code")).to_have_text([f"half/{CONFIG}", f"half/{WEIGHTS}"])
    press(page, "Register")
    expect(page.locator(".top .chip")).to_have_text("Serving")
    assert tenant.show("half")["coverage"] == "full"


def test_half_a_percent_from_version_2s_page_keeps_the_page_and_its_comparison(page, owner):
    tenant = owner("a", "a")
    tenant.set("a", traffic={"1": 100})
    sign_in(page, tenant.url, tenant.key, "adapters/a@2")
    compare(page)
    expect(page.get_by_text("The answers differ")).to_be_visible()
    answers = page.locator(".answer").all_text_contents()
    page.get_by_label("Traffic of version 2").fill("0.5")
    page.get_by_label("Traffic of version 1").fill("99.5")
    expect(page.get_by_text("will go to version 1 (99.5%) and version 2 (0.5%)")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="a v1 + v2")).to_be_visible()
    expect(page.get_by_role("button", name="Apply traffic")).to_have_count(0)
    assert tenant.show("a")["traffic"] == {"1": 995, "2": 5}
    expect(page.get_by_label("Traffic of version 1")).to_be_focused()
    expect(page.get_by_role("heading", name="Verdict on version 2")).to_be_visible()
    assert page.url.endswith("a@2") and page.locator(".answer").all_text_contents() == answers


@pytest.mark.long
def test_back_closes_a_dialog_and_a_link_to_what_is_deleted_leads_on(page, owner):
    tenant = owner("a", "a", "b")
    sign_in(page, tenant.url, tenant.key, "adapters/b")
    page.get_by_role("link", name="a v2").click()
    press(page, "Delete a")
    expect(page.get_by_role("dialog")).to_contain_text("removes 2 versions")
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert tenant.call("DELETE", "/v1/adapters/a@1").ok and tenant.numbers("a") == [2]
    page.goto(f"{tenant.url}/ui#/adapters/a@1")
    expect(page.get_by_text("a has no version 1: it may have been deleted.")).to_be_visible()
    expect(page.get_by_role("heading", name="Verdict on version 2")).to_be_visible()
    page.goto(f"{tenant.url}/ui#/adapters/gone@1")
    page.get_by_role("link", name="Add one of that name").click()
    expect(page.get_by_label("Name", exact=True)).to_have_value("gone")


@pytest.mark.long
def test_a_reply_that_breaks_off_is_told_in_words(page, site, owner):
    tenant = owner("a")
    with proxy_to(site.url) as proxy:
        proxy.cuts = lambda path: path.endswith(("completions", ":download"))
        sign_in(page, proxy.url, tenant.key, "adapters/a")
        compare(page)
        closed = "The connection closed before the answer was complete."
        expect(page.get_by_role("alert")).to_have_text([closed] * 2)
        page.get_by_role("button", name="Download").click()
        expect(page.get_by_role("alert").last).to_have_text("The download broke off.")
    eventually(lambda: tenant.show("a:stats")["data"][0]["requests"] == 1)
