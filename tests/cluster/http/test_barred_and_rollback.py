"""After a restart with narrower targets, through the routes, the commands and the console.

The router has no pipeline, so a call that is not refused earlier ends as `no_pipeline`.
"""

import asyncio
import contextlib
import functools
import socket
import uuid

import anyio.from_thread
import pytest
import uvicorn
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from lorafleet.cluster.http.app import create_app
from lorafleet.cluster.http.spec.responses import Entry, Page
from lorafleet.registry.management import maintenance
from support import oracle, shelf
from support.bare_router import bare_router
from support.browser import chromium
from support.client import command
from support.tenants import ADMIN_KEY, Line, OwnRedis, code, variant

KEY = "secret"


@contextlib.asynccontextmanager
async def restarted(base, state, stored):
    """Stores adapters under wide targets, and yields the URL of a router with narrow ones."""
    with OwnRedis() as redis, socket.create_server(("127.0.0.1", 0)) as listener:
        async with bare_router(base, redis.url, state) as wide:
            for name, files in stored:
                await shelf.register(wide.fleet.registry, name, files)
        flags = {"lora_target_modules": ["qkv_proj"], "api_key": KEY}
        async with bare_router(base, redis.url, state, **flags) as narrow:
            await maintenance.review_at_start(narrow.fleet.registry)
            config = uvicorn.Config(create_app(narrow.fleet), log_config=None, lifespan="off")
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.should_exit = True
            await serving


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    targets = {"q": ["q_proj"], "both": ["q_proj", "down_proj"], "down": ["down_proj"]}
    top = tmp_path_factory.mktemp("adapters")
    return {
        name: oracle.save_adapter(model("llama"), top / name, target_modules=modules)
        for name, modules in targets.items()
    }


@pytest.fixture(scope="module")
def line(model, folders, tmp_path_factory):
    """Version 1 of each name under `own/` is whole, and version 2, in service, is partial."""
    files = {
        name: {path.name: path.read_bytes() for path in folder.glob("adapter_*")}
        for name, folder in folders.items()
    }
    own = [(f"own/{use}", files[n]) for use in ("api", "cli", "ui", "noted") for n in ("q", "both")]
    router = restarted(model("llama"), tmp_path_factory.mktemp("state"), [*files.items(), *own])
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(router) as url,
        contextlib.closing((line := Line(url)).http),
    ):
        line.url = url
        yield line


@pytest.fixture
def run(line, capsys, monkeypatch):
    monkeypatch.setenv("LORAFLEET_URL", line.url)
    monkeypatch.setenv("LORAFLEET_API_KEY", KEY)
    monkeypatch.delenv("LORAFLEET_ADMIN_KEY", raising=False)
    return functools.partial(command, capsys)


def metric(line, name, **labels):
    """Returns the labels and the value of each sample that has `labels`."""
    families = text_string_to_metric_families(line.call(ADMIN_KEY, "GET", "/metrics").text)
    return [
        (sample.labels, sample.value)
        for family in families
        for sample in family.samples
        if sample.name == f"lorafleet_{name}" and labels.items() <= sample.labels.items()
    ]


def models(line):
    return {card["id"] for card in line.call(KEY, "GET", "/v1/models").json()["data"]}


def test_no_listing_says_that_a_barred_version_serves(line):
    page = line.call(KEY, "GET", "/v1/adapters")
    assert Page[Entry].model_validate_json(page.text, strict=True).model_dump() == page.json()
    listed = {entry["name"]: entry for entry in page.json()["data"]}
    loaded = line.call(KEY, "POST", "/unload_lora_adapter", json={"lora_name": "absent"}).json()
    assert (listed["q"]["active"], listed["q"]["refused"]) == (True, None)
    assert "q" in models(line) and "q" in loaded["loaded_adapters"]
    assert metric(line, "adapter_barred", adapter="q") == []
    for name, verdict in (("both", "partial_coverage"), ("down", "applies_nowhere")):
        entry, shown = listed[name], line.call(KEY, "GET", f"/v1/adapters/{name}").json()
        assert (entry["active"], entry["refused"]["code"]) == (False, verdict)
        assert entry["refused"] == entry["versions"][0]["refused"] == shown["refused"]
        assert name not in models(line) | loaded["loaded_adapters"].keys()
        assert code(line.call(KEY, "GET", f"/v1/models/{name}")) == (404, "model_not_found")
        labels = {"tenant": "default", "adapter": name, "version": "1", "code": verdict}
        assert metric(line, "adapter_barred", adapter=name) == [(labels, 1)]


def test_accepting_the_coverage_serves_a_partial_version_and_no_other(line):
    for name, body, refusal in (
        ("own/api", {"accept_coverage": True}, (400, "invalid_request")),
        ("own/api@2", {"accept_coverage": True, "pinned": True}, (400, "invalid_name")),
        ("own/api@2", {"accept_coverage": "yes"}, (400, "invalid_request")),
        ("own/api@3", {"accept_coverage": True}, (404, "adapter_not_found")),
        ("down@1", {"accept_coverage": True}, (409, "applies_nowhere")),
    ):
        assert code(line.patch(KEY, name, **body)) == refusal
    assert line.patch(KEY, "own/api@2", accept_coverage=False).json()["refused"]
    shown = line.patch(KEY, "own/api@2", accept_coverage=True).json()
    assert (shown["active"], shown["refused"], shown["coverage"]) == (True, None, "partial")
    assert code(line.complete(KEY, "own/api")) == (503, "no_pipeline")
    assert "own/api" in models(line) and not metric(line, "adapter_barred", adapter="own/api")
    last = line.call(KEY, "GET", "/v1/audit").json()["data"][-1]
    assert (last["action"], last["adapter"], last["version"]) == ("accept_coverage", "own/api", 2)


def test_coverage_and_metadata_change_together_or_not_at_all(line, monkeypatch):
    both = {"accept_coverage": True, "metadata": {"why": "tried"}}

    def stored(reference):
        shown = line.call(KEY, "GET", f"/v1/adapters/{reference}").json()
        return bool(shown["refused"]), shown["versions"][-1]["metadata"]

    with monkeypatch.context() as patch:
        patch.setattr("lorafleet.registry.storage.metadata.TENANT_BYTES", 5)
        assert code(line.patch(KEY, "own/noted@2", **both)) == (403, "quota_exceeded")
    assert code(line.patch(KEY, "down@1", **both)) == (409, "applies_nowhere")
    assert stored("own/noted@2") == stored("down@1") == (True, {})
    assert line.patch(KEY, "own/noted@2", **both).is_success
    assert stored("own/noted@2") == (False, both["metadata"])
    trail = line.call(KEY, "GET", "/v1/audit").json()["data"][-2:]
    assert [(entry["action"], entry["adapter"], entry["version"]) for entry in trail] == [
        (action, "own/noted", 2) for action in ("accept_coverage", "set_metadata")
    ]


def test_no_command_says_that_a_barred_version_serves(run, folders):
    advice = "To serve it in part: lorafleet adapters set own/cli@2 --accept-coverage"
    listed = run("adapters", "list").lines
    assert any(row.startswith("own/cli @2 100% (barred) 2 (1 barred)") for row in listed)
    assert any(row.startswith("q @1 100% 1 ") for row in listed)
    refused = run("adapters", "set", "own/cli", "--traffic", "2=100")
    assert (refused.status, refused.out) == (1, "") and "partial_coverage" in refused.err
    for words in (
        ("show", "own/cli"),
        ("push", "own/cli", folders["both"]),
        ("set", "own/cli", "--keep-versions", 5),
        ("set", "own/cli", "--traffic", "1=10", "2=90"),
    ):
        out = run("adapters", *words).out
        assert advice in out and "serves" not in out and "serving" not in out, out
    assert "--accept-coverage" not in run("adapters", "show", "down").out
    assert run("adapters", "set", "own/cli", "--accept-coverage").status == 2
    assert run("adapters", "set", "own/cli@2", "--accept-coverage").lines[0] == (
        "The coverage of own/cli@2 is accepted. own/cli now serves @1 10%, @2 90%."
    )


def test_rollback_does_not_promote_a_rejected_canary(line, run, folders):
    name = uuid.uuid4().hex
    rollback = functools.partial(line.call, KEY, "POST", f"/v1/adapters/{name}:rollback")
    assert code(rollback()) == (404, "adapter_not_found")
    line.put(KEY, name, variant(folders["q"], 1))
    line.put(KEY, name, variant(folders["q"], 2), activate=False)
    line.patch(KEY, name, traffic={1: 90, 2: 10})
    for wrong in ({"json": {"version": 2}}, {"params": {"version": 2}}):
        assert code(rollback(**wrong)) == (400, "unsupported_parameter")
    assert rollback().json()["traffic"] == {"1": 100}
    line.put(KEY, name, variant(folders["q"], 3))
    assert "A rollback goes to @1." in run("adapters", "show", name).out
    assert run("adapters", "rollback", name).lines == [f"{name} now serves @1 100%."]
    assert code(rollback()) == (409, "nothing_to_roll_back_to")
    assert run("adapters", "rollback", name).status == 1
    assert run("adapters", "rollback", f"{name}@9").status == 2
    assert run("adapters", "rollback", name, "--to", 3).lines == [f"{name} now serves @3 100%."]


@pytest.mark.parametrize(
    ("words", "keys", "advice"),
    [
        ("tenants show default", {"API": KEY}, "Set LORAFLEET_ADMIN_KEY: without it"),
        ("tenants usage default", {"API": KEY}, "Set LORAFLEET_ADMIN_KEY: without it"),
        ("tenants list", {}, "Set LORAFLEET_ADMIN_KEY."),
        ("tenants list", {"API": KEY, "ADMIN": "wrong"}, "the one in LORAFLEET_ADMIN_KEY"),
        ("tenants usage", {}, "Set LORAFLEET_API_KEY."),
        ("adapters list --tenant other", {"API": KEY}, "Set LORAFLEET_ADMIN_KEY: without it"),
        ("adapters list", {"API": "wrong", "ADMIN": ADMIN_KEY}, "the one in LORAFLEET_API_KEY"),
        ("adapters list", {"ADMIN": "wrong"}, "the key in LORAFLEET_ADMIN_KEY was sent"),
        ("tenants list", {"ADMIN": "two words"}, "key in LORAFLEET_ADMIN_KEY holds a space"),
    ],
)
def test_a_key_that_does_not_do_is_named_by_its_variable(run, monkeypatch, words, keys, advice):
    monkeypatch.delenv("LORAFLEET_API_KEY")
    for kind, key in keys.items():
        monkeypatch.setenv(f"LORAFLEET_{kind}_KEY", key)
    done = run(*words.split())
    assert done.status == 2 and advice in done.err


@pytest.mark.long
def test_the_console_marks_a_barred_version_accepts_its_coverage_and_rolls_back(line, tmp_path):
    with chromium() as browser:
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.goto(f"{line.url}/ui#/adapters/own/ui@1")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.get_by_text("Failing")).to_be_visible(timeout=60_000)
        expect(page.get_by_role("row", name="Version 2 Barred")).to_be_visible()
        page.get_by_role("link", name="own/ui v2 · barred").click()
        expect(page.get_by_role("alert")).to_contain_text("Barred partial_coverage")
        expect(page.get_by_role("alert")).not_to_contain_text("PATCH")
        page.screenshot(path=tmp_path / "barred.png", full_page=True)
        page.get_by_role("button", name="Accept partial coverage").click()
        expect(page.locator(".top .chip")).to_have_text("No pipeline")  # all that is left wrong
        assert line.call(KEY, "GET", "/v1/adapters/own/ui").json()["active"]
        with page.expect_request("**:rollback"):
            page.get_by_role("button", name="Roll back to version 1").click()
        expect(page.get_by_role("link", name="own/ui v1")).to_be_visible()
    assert faults == []


def test_a_call_that_is_refused_once_its_model_is_known_is_counted_once(line, folders):
    tenant, key = line.new_tenant()
    line.put(key, "a", variant(folders["q"], 1))
    base = line.call(key, "GET", "/v1/deployment").json()["model"]
    for model in ("a", "a@1", base):
        assert code(line.complete(key, model)) == (503, "no_pipeline")
    assert code(line.call(key, "POST", "/detokenize", json={"tokens": [10**6]}))[0] == 400
    assert code(line.complete(key, "absent"))[0] == 404
    assert line.call(key, "POST", "/tokenize", json={"prompt": "a"}).status_code == 200
    counted = metric(line, "requests_total", tenant=tenant)
    assert {(of["adapter"], of["version"], of["outcome"]): count for of, count in counted} == {
        ("a", "1", "no_pipeline"): 2,
        ("", "", "no_pipeline"): 1,
        ("", "", "invalid_request"): 1,
    }
    assert line.call(key, "GET", "/v1/usage").json()["requests"] == 0

    chat = {"model": "both", "messages": [{"role": "user", "content": "a"}], "stream": True}
    for refused in (
        line.complete(KEY, "both"),
        line.call(KEY, "POST", "/v1/chat/completions", json=chat),
        line.call(KEY, "POST", "/v1/adapters/both:verify"),
    ):
        assert code(refused) == (409, "partial_coverage")
    ((labels, count),) = metric(line, "requests_total", adapter="both")
    assert (labels["version"], labels["outcome"], count) == ("1", "partial_coverage", 3)
