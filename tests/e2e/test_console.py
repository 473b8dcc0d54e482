"""The console and the reference in headless Chromium. Each test leaves a screenshot in tmp_path."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from lorafleet.cluster.http.app import operations
from support.browser import MARKUP, chromium, drop, press, region, sign_in, watched_page
from support.client import admin, new_tenant, traffic
from support.cluster import BASE, Cluster, eventually
from support.tenants import ADMIN_KEY


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def tenant(browser, guarded):
    return new_tenant(guarded)


@pytest.fixture
def page(browser, tmp_path):
    with watched_page(browser, tmp_path) as opened:
        yield opened


def test_a_dropped_folder_is_registered_and_its_map_is_drawn(page, tenant, base, adapter, tmp_path):
    options = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1, 2]}
    folder = shutil.copytree(adapter(base, **options), tmp_path / "my support")
    (folder / "optimizer.pt").write_text("not needed")
    sign_in(page, tenant.url, tenant.key)
    expect(page.get_by_role("heading", level=1)).to_have_text("Add your first adapter")
    drop(page, folder)
    expect(page.get_by_label("Name")).to_have_value("my-support")
    expect(page.locator(".chosen code")).to_have_count(2)
    page.keyboard.press("Enter")

    expect(page.locator(".notice")).to_contain_text("2 of its 4 modules apply")
    assert traffic(tenant, "my-support") == {"1": 100}
    for module, kind in (("q_proj", "applied"), ("down_proj", "skipped")):
        cells = page.locator(".map tr", has_text=module).locator(".cell")
        expect(cells).to_have_class([f"cell {k}" for k in ("absent", kind, kind, "absent")])


def test_a_refusal_says_why_as_text_and_stores_nothing(page, tenant, base, adapter, tmp_path):
    folder = adapter(base, target_modules=["down_proj"])
    sign_in(page, tenant.url, tenant.key)
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a zip or files")
    chooser.value.set_files(shutil.make_archive(tmp_path / "nowhere", "zip", folder))
    press(page, "Register")
    expect(page.get_by_role("alert")).to_contain_text("Refused applies_nowhere")
    expect(page.locator(".map .skipped")).to_have_count(4)
    page.screenshot(path=tmp_path / "nowhere.png", full_page=True)

    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {MARKUP: 1}))
    with page.expect_file_chooser() as chooser:
        press(page, "Choose a folder")
    chooser.value.set_files(folder)
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Check only")
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    assert tenant.call("GET", "/v1/adapters").json()["data"] == []


def test_base_and_adapter_answer_side_by_side_as_text(page, tenant, base, adapter):
    tenant.add("a", adapter(base, strength=0.5))
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 8}
    replies = (
        tenant.call("POST", "/v1/chat/completions", json=body | {"model": m}) for m in (BASE, "a")
    )
    expected = [reply.json()["choices"][0]["message"]["content"] for reply in replies]
    assert expected[0] != expected[1]
    sign_in(page, tenant.url, tenant.key, "adapters/a")
    page.get_by_label("Most tokens").fill("8")
    page.get_by_label("Prompt").fill("Hi")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("The answers differ")).to_be_visible()
    assert page.locator(".answer").all_text_contents() == expected

    events = [{"choices": [{"delta": {"content": MARKUP}}]}, {"error": {"message": "It broke."}}]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    press(page, "Compare")
    expect(page.get_by_role("alert")).to_have_text(["It broke."] * 2)
    expect(page.locator(".answer")).to_have_text([MARKUP] * 2)


def test_rollback_canary_and_deletion(page, tenant, base, adapter):
    for seed in (1, 2):
        tenant.add("team/a", adapter(base, seed=seed))
    sign_in(page, tenant.url, tenant.key)
    damage = {"status": 500, "json": {"error": {"message": "Version 2 is damaged."}}}
    page.route("**/v1/adapters/team/a", lambda route: route.fulfill(**damage), times=1)
    page.get_by_role("link", name="team/a v2").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("damaged")
    press(page, "Roll back to version 1")
    expect(page.get_by_role("link", name="Version 2")).to_be_focused()  # the page stays on it
    assert (
        tenant.complete("team/a", "the", max_tokens=1).headers["X-Lorafleet-Adapter"] == "team/a@1"
    )

    page.get_by_label("Traffic of version 2").fill("10")
    expect(page.get_by_role("button", name="Apply traffic")).to_be_disabled()
    page.get_by_label("Traffic of version 1").fill("90")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="team/a v1 + v2")).to_be_visible()
    assert traffic(tenant, "team/a") == {"1": 90, "2": 10}

    press(page, "Delete team/a")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert traffic(tenant, "team/a")
    press(page, "Delete team/a")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No adapters yet.")).to_be_visible()


def test_wrong_weak_and_revoked_keys_and_a_server_away(page, guarded, tenant, base, adapter):
    tenant.add("a", adapter(base))
    keys = f"/{tenant.name}/keys"
    weak = admin(guarded, "POST", keys).json()
    sign_in(page, tenant.url, "wrong", "adapters/a")
    expect(page.get_by_role("alert")).to_have_text("The server does not know this key.")
    page.get_by_label("API key").fill(weak["api_key"])
    page.route("**/v1/adapters/a", lambda route: route.abort(), times=1)
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("out of reach")
    press(page, "Try again")
    expect(page.get_by_role("main").get_by_role("button")).to_have_text(["Compare"])

    assert admin(guarded, "DELETE", f"{keys}/{weak['id']}").status_code == 204
    page.get_by_label("Prompt").fill("Hi")
    press(page, "Compare")
    expect(page.get_by_role("alert")).to_contain_text("no longer valid")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_the_map_has_a_border_between_stages(page, cluster, name, base, adapter):
    cluster.add(name, adapter(base, layers_to_transform=[1, 2, 3]))
    page.goto(f"{cluster.url}/ui#/adapters/{name}")
    expect(page.locator(".map .stage")).to_have_text(["Stage 0 · 2 modules", "Stage 1 · 4 modules"])
    expect(page.locator(".ruler.border")).to_have_text("2")
    assert cluster.call("DELETE", f"/v1/adapters/{name}").status_code == 204


def test_without_keys_nobody_signs_in_and_no_string_can_become_markup(page, cluster):
    policy = page.goto(cluster.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("heading", name="The last 30 days")).to_be_visible()
    page.get_by_role("link", name="Cluster").click()
    expect(page.get_by_role("list", name="Stages").get_by_role("listitem")).to_have_count(2)
    expect(page.get_by_role("link", name="Tenants")).to_have_count(0)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_either_router_shows_both_pipelines_the_bucket_and_the_refusals_of_both(lines):
    name, key = lines[0].new_tenant()
    assert [line.complete(key, "absent").status_code for line in lines] == [404, 404]

    def view(line):
        return line.call(ADMIN_KEY, "GET", "/admin/cluster").json()

    def counted(line):
        return [one["count"] for one in view(line)["refusals"]["data"] if one["tenant"] == name]

    eventually(lambda: [counted(line) for line in lines] == [[2], [2]])
    first, second = ([pipeline["id"] for pipeline in view(line)["pipelines"]] for line in lines)
    assert first == second and len(first) == 2
    store = view(lines[0])["store"]
    assert (store["location"], store["reachable"]) == ("s3://bucket/store", True)


@pytest.mark.long
def test_the_operator_sees_a_pipeline_die_and_another_take_its_place(page, base, tmp_path):
    flags = "--admin-key", ADMIN_KEY, "--pipelines", 2, "--device", "cpu"
    with Cluster(base, tmp_path / "state", *flags, key=ADMIN_KEY) as own:
        sign_in(page, own.url, ADMIN_KEY)
        expect(region(page, "Summary")).to_contain_text("Pipelines ready2")
        own.replicas("StageReplica")[0].kill()
        problems = page.get_by_label("Problems")
        expect(problems).to_contain_text("Only 1 of 2 pipelines answer.")
        view = own.call("GET", "/admin/cluster").json()
        assert not view["healthy"] and own.complete(BASE, "a", max_tokens=1).ok
        (lost,) = view["lost_pipelines"]
        expect(problems).to_contain_text(f"stopped answering lately: {lost['id']}", timeout=240_000)
        expect(region(page, "Summary")).to_contain_text("Pipelines ready2")
        page.goto("about:blank")


@pytest.mark.long
def test_the_reference_shows_every_route(page, guarded):
    page.goto(f"{guarded.url}/docs")
    expect(page.locator(".opblock")).to_have_count(len(operations()))
    page.get_by_text("Register an adapter").click()
    expect(page.get_by_text("applies_nowhere")).to_be_visible()
