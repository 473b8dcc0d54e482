"""`lorafleet adapters`, `tenants`, `check --url` and `replan`, against a running cluster."""

import contextlib
import functools
import os
import pty
import shutil
import subprocess
import uuid

import pytest

from support.client import command, new_tenant, traffic
from support.cluster import COMMAND, eventually
from support.tenants import ADMIN_KEY


@pytest.fixture
def tenant(guarded):
    return new_tenant(guarded)


@pytest.fixture
def run(tenant, capsys, monkeypatch):
    monkeypatch.setenv("LORAFLEET_URL", tenant.url)
    monkeypatch.setenv("LORAFLEET_API_KEY", tenant.key)
    return functools.partial(command, capsys)


@pytest.fixture
def as_admin(monkeypatch):
    monkeypatch.setenv("LORAFLEET_ADMIN_KEY", ADMIN_KEY)


def test_an_adapter_from_push_to_delete(run, tenant, base, adapter):
    first, second = adapter(base, seed=1), adapter(base, seed=2)
    pushed = run("adapters", "push", "team/a", first)
    assert (pushed.status, pushed.lines[0]) == (0, "Accepted: full coverage")
    assert pushed.lines[-1] == "Registered team/a@1. It is serving."
    assert run("adapters", "rollback", "team/a").status == 1

    assert run("adapters", "push", "team/a", second, "--no-activate", "--json").json["version"] == 2
    assert run("adapters", "set", "team/a", "--traffic", "1=3", "2=1").status == 0
    assert run("adapters", "list").lines[1].startswith("team/a @1 75%, @2 25% 2 ")
    assert run("adapters", "rollback", "team/a").lines == ["team/a now serves @1 100%."]
    assert traffic(tenant, "team/a") == {"1": 100}

    shown = tenant.call("GET", "/v1/adapters/team/a@2").json()
    assert run("adapters", "show", "team/a@2", "--json").json == shown
    assert "q_proj ████ rank 4" in run("adapters", "show", "team/a").lines
    assert run("adapters", "verify", "team/a@2", "--json").json["applied"]

    in_use = run("adapters", "delete", "team/a@1", "--json")
    assert (in_use.status, in_use.json["error"]["code"]) == (1, "version_in_use")
    assert run("adapters", "delete", "team/a").status == 0
    assert run("adapters", "show", "team/a").status == 2
    assert run("adapters", "list", "--json").json["data"] == []


def test_verify_is_1_for_an_adapter_that_does_nothing(run, base, adapter):
    assert run("adapters", "push", "idle", adapter(base, strength=0)).status == 0
    assert run("adapters", "verify", "idle").status == 1


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "only nothing"),
        (["model.safetensors", "config.json"], "full or merged model"),
        (["a/adapter_config.json", "b/adapter_config.json"], "several adapters"),
    ],
)
def test_a_folder_that_is_no_adapter_gets_the_servers_reason(run, tmp_path, files, cause):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    done = run("adapters", "push", "a", tmp_path)
    assert (done.status, done.lines[0]) == (1, "Refused: invalid_adapter")
    assert cause in " ".join(done.lines)


def test_check_with_a_url_gives_that_deployments_verdict_and_stores_nothing(
    run, tenant, base, adapter, tmp_path
):
    folder = adapter(base, target_modules=["q_proj", "down_proj"])
    archive = shutil.make_archive(tmp_path / "a", "zip", folder)
    expected = tenant.put("a", folder, dry_run=True).json() | {"name": None}
    assert expected["coverage"] == "partial"
    assert run("check", archive, "--url", tenant.url, "--json").json == expected
    strict = run("check", folder, "--url", "--lora-strict-loading")
    assert (strict.status, strict.lines[0]) == (1, "Refused: partial_coverage")
    assert run("adapters", "list", "--json").json["data"] == []


def test_an_upload_draws_a_bar_on_a_terminal_and_leaves_stdout_alone(run, base, adapter):
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "adapters", "push", "a", adapter(base), "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as push:
        os.close(theirs)
        drawn = b""
        with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):  # when it ends
            while block := terminal.read(4096):
                drawn += block
        assert push.stdout.read().startswith(b'{"name": "a", "version": 1')
    assert "adapter_model.safetensors" in drawn.decode() and "━" in drawn.decode()


def test_a_tenant_from_create_to_delete(run, as_admin, base, adapter, monkeypatch):
    name = uuid.uuid4().hex[:8]
    made = run("tenants", "create", name, "--weight", 2, "--adapters", 1, "--bytes", "2GB")
    assert f"{name} 2 1 0 0 bytes adapters 1, bytes 2.0 GB" in run("tenants", "list").lines
    assert run("tenants", "create", name).status == 1
    assert run("adapters", "push", "a", adapter(base), "--tenant", name).status == 0

    monkeypatch.setenv("LORAFLEET_API_KEY", made.lines[-1])
    over = run("adapters", "push", "b", adapter(base))
    assert (over.status, "quota_exceeded" in over.err) == (1, True)
    lifted = run("tenants", "set", name, "--adapters", "none", "--json")
    assert lifted.json["quota"] == {"bytes": 2_000_000_000}
    assert any("admin register adapter=a" in line for line in run("tenants", "audit").lines)

    added = run("tenants", "add-key", name, "--label", "[red]app", "--json").json
    assert any(line.endswith("[red]app") for line in run("tenants", "show", name).lines)
    rotated = run("tenants", "rotate-key", name, added["id"], "--json").json
    for key, status in ((added, 2), (rotated, 0)):
        monkeypatch.setenv("LORAFLEET_API_KEY", key["api_key"])
        assert run("adapters", "list").status == status
    assert run("tenants", "revoke-key", name, rotated["id"]).status == 0
    assert run("adapters", "list").status == 2
    assert run("tenants", "delete", name).status == 0
    assert run("tenants", "show", name).status == 2


def test_usage_is_the_tenants_own(run, tenant):
    assert tenant.complete("base", [5, 6, 7], max_tokens=2, ignore_eos=True).status_code == 200
    eventually(lambda: run("tenants", "usage").lines[-1] == "in all 1 3 0 2")


def test_replan_lists_what_new_flags_would_bar_or_change_and_writes_nothing(
    run, tenant, s3, base, adapter
):
    for name, modules in (
        ("same", ["q_proj"]),
        ("less", ["q_proj", "v_proj"]),
        ("gone", ["v_proj"]),
    ):
        tenant.add(name, adapter(base, target_modules=modules))
    tenant.add("more", adapter(base, target_modules=["q_proj", "down_proj"]))

    def stored():
        return s3.find(f"bucket/store/adapters/{tenant.name}")

    before = stored()
    flags = ["--redis-url", tenant.redis.url, "--store", "s3://bucket/store"]
    flags += ["--lora-target-modules", "q_proj", "down_proj"]
    done = run("replan", base, *flags, "--device", "cpu", "--dry-run", "--json", "--exit-code")
    own = {r["name"]: r["code"] for r in done.json["data"] if r["tenant"] == tenant.name}
    assert own == {"less": "partial_coverage", "gone": "applies_nowhere", "more": "wider_coverage"}
    assert (done.status, stored()) == (1, before)


def test_replan_finds_the_private_catalogue_of_a_running_server(
    cluster, name, base, adapter, capsys, tmp_path
):
    cluster.add(name, adapter(base, r=8))
    words = ["replan", "--dry-run", base, "--max-lora-rank", 4, "--device", "cpu", "--state-dir"]
    done = command(capsys, *words, cluster.state)
    assert done.status == 0
    assert any(f"default {name}@1 yes refused: rank_too_high" in line for line in done.lines)
    assert (command(capsys, *words, tmp_path).status, [*tmp_path.iterdir()]) == (2, [])
    assert cluster.call("DELETE", f"/v1/adapters/{name}").status_code == 204
