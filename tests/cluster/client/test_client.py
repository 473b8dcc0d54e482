"""The Python client and the commands on it, from a trainer's push to a judged canary."""

import asyncio
import contextlib
import functools
import http.server
import logging
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lorafleet.cluster.client import Client, Declined, OutOfReach, SetupError
from lorafleet.cluster.common.logs import request_facts
from lorafleet.registry.management import dump, maintenance
from lorafleet.registry.storage import metadata, redis_keys
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.store import adapter_key
from support import oracle
from support.client import command
from support.cluster import BASE, eventually
from support.local_router import local_router
from support.loop import tenant_on
from support.models import TEMPLATE, prompt
from support.tenants import ADMIN_KEY, Line, OwnRedis, code, variant

PROMPT = prompt(20)


@pytest.fixture(scope="module")
def base(model):
    return model("qwen2")


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    return [oracle.save_adapter(base, tmp_path_factory.mktemp("a"), seed=seed) for seed in range(4)]


@pytest.fixture(scope="module")
def collector():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def local(base, collector, tmp_path_factory):
    flags = {"otlp_traces_endpoint": f"http://127.0.0.1:{collector.server_port}", "max_loras": 3}
    with local_router(base, tmp_path_factory.mktemp("state"), flags, max_loras=3) as running:
        yield running


@pytest.fixture
def tenant(local):
    return tenant_on(local)


@pytest.fixture
def client(tenant, monkeypatch):
    monkeypatch.setenv("LORAFLEET_URL", tenant.url)
    monkeypatch.setenv("LORAFLEET_API_KEY", tenant.key)
    with Client(tenant.url, tenant.key) as own:
        yield own


def test_importing_it_loads_neither_torch_nor_ray():
    script = "import sys, lorafleet.cluster.client; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_model_in_memory_is_pushed_and_resident_and_acts_as_trained(base, tenant, client):
    model = oracle.train(base, seed=9)
    pushed = client.push("a", model, wait="resident")
    assert (pushed.created, pushed.version, pushed.coverage) == (True, 1, "full")
    assert [place.where for place in client.show("a").resident] == ["slot"]
    assert client.usage().requests == 0
    oracle.assert_equals_oracle(model.eval(), PROMPT, *tenant.score("a", PROMPT))
    assert not client.push("a", model).created
    with pytest.raises(SetupError, match="not a Qwen2ForCausalLM"):
        client.push("a", oracle.load_base(base))


def test_a_path_may_begin_at_home(client, folders, monkeypatch):
    monkeypatch.setenv("HOME", str(folders[0].parent))
    assert client.push("a", Path("~", folders[0].name)).created


def test_a_superseded_version_gives_up_its_slot_first(tenant, client, folders):
    """Of the three slots, the adapter that was used least keeps its own."""
    for name, folder, calls in zip(
        ("rare", "often", "policy"), folders, (40, 100, 100), strict=False
    ):
        client.push(name, folder)
        assert tenant.complete(name, PROMPT, max_tokens=1, n=calls).ok
    client.push("policy", folders[3], wait="resident")
    names = "rare", "often", "policy@1", "policy@2"
    assert [client.show(name).resident[0].where for name in names] == [
        "slot",
        "slot",
        "host",
        "slot",
    ]


def test_pruning_leaves_a_record_of_the_same_size(local, tenant, client, folders):
    line, redis, sizes = Line(local.url), local.fleet.registry.catalogue.redis, []
    with line.http:
        for number in range(10, 40):
            assert line.put(
                tenant.key, "a", variant(folders[0], number), keep_versions=2
            ).is_success
            sizes.append(local.run(redis.strlen(f"lorafleet:record:{tenant.name}:a")))
    assert [version.version for version in client.show("a").versions] == [29, 30]
    assert sizes[-1] == sizes[15] and not local.run(redis.exists(f"lorafleet:past:{tenant.name}"))


def test_a_push_never_prunes_the_version_that_it_reports(client, folders):
    first, _ = (client.push("a", folder) for folder in folders[:2])
    client.set("a@1", metadata={"step": "1"})
    again = client.push("a", folders[0], activate=False, keep_versions=1, wait="resident")
    assert (again.version, again.created, again.digest) == (3, True, first.digest)
    assert [(own.version, own.metadata) for own in client.show("a").versions] == [(2, {}), (3, {})]


def test_a_download_registers_to_the_same_digest(base, adapter, tenant, client, tmp_path, capsys):
    folder = adapter(base, use_dora=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATE + "x")
    digest = client.push("team/a", folder).digest
    client.push("team/a", adapter(base))
    pulled = command(capsys, "adapters", "pull", "team/a@1", tmp_path / "new" / "a")
    assert pulled.status == 0 and "Wrote team/a@1" in pulled.out
    files = [path for path in (tmp_path / "new" / "a").rglob("*") if path.is_file()]
    assert len(files) == 4
    for path in files:
        assert path.read_bytes() == (folder / path.relative_to(tmp_path / "new" / "a")).read_bytes()
    (tmp_path / "a.tar").write_bytes(tenant.call("GET", "/v1/adapters/team/a@1:download").content)
    assert client.push("b", tmp_path / "a.tar").digest == digest
    latest = tenant.call("GET", "/v1/adapters/team/a:download")
    with tarfile.open(fileobj=BytesIO(latest.content)) as archive:
        assert len(archive.getnames()) == 2
    assert client.audit()[-1].as_sent().items() >= {"action": "download", "version": 2}.items()
    with pytest.raises(SetupError, match="not empty"):
        client.pull("team/a", tmp_path)
    with pytest.raises(Declined, match="no version"):
        client.pull("team/a@9", tmp_path / "other")


def test_stalled_downloads_hold_up_no_push(tenant, client, folders, monkeypatch):
    async def stalling(folder, created):
        yield b"a"
        await asyncio.Event().wait()

    client.push("a", folders[0])
    monkeypatch.setattr("lorafleet.cluster.http.routes.versions._tar", stalling)
    download = functools.partial(tenant.call, "GET", "/v1/adapters/a:download", stream=True)
    with download() as first, download() as second:
        assert first.ok and second.ok and tenant.add("a", folders[1])["version"] == 2


def test_a_damaged_upload_is_not_downloaded(local, tenant, client, folders):
    digest = client.push("a", folders[0]).digest
    stored = local.folder / "store" / "adapters" / tenant.name / digest[7:] / "upload"
    with (stored / "adapter_model.safetensors").open("ab") as file:
        file.write(b"x")
    assert code(tenant.call("GET", "/v1/adapters/a:download")) == (500, "adapter_damaged")


def test_metadata_is_kept_shown_bounded_and_backed_up(local, client, folders, capsys, monkeypatch):
    digest = client.push("a", folders[0]).digest
    client.push("a", folders[1])
    notes = {f"clé {i}": "[red]\x1b🙂" * 100 for i in range(32)}
    client.set("a@1", metadata=notes)
    assert command(capsys, "adapters", "set", "a@2", "--metadata", "step=2", "b=x=y").status == 0
    ((first, second),) = [entry.versions for entry in client.adapters()]
    assert (first.metadata, first.digest) == (notes, digest)
    assert second.metadata == {"step": "2", "b": "x=y"}
    shown = command(capsys, "adapters", "show", "a").out
    assert "step=2" in shown and "\x1b" not in shown

    async def restored(url, lines, tenant):
        await dump.load(catalogue := Catalogue(url), lines)
        found = await metadata.read(catalogue.redis, tenant, [("a", 2)])
        await catalogue.close()
        return bytes(found["a", 2])

    with OwnRedis() as redis:
        lines, own = local.run(dump.dump(local.fleet.registry.catalogue)), client.usage().tenant
        assert local.run(restored(redis.url, lines, own)) == b'{"step":"2","b":"x=y"}'
    for name, wrong in (("a", {}), ("a@1", notes | {"a": ""}), ("a@1", {"a": "a" * 1025})):
        with pytest.raises(Declined, match="metadata"):
            client.set(name, metadata=wrong)
    monkeypatch.setattr(metadata, "TENANT_BYTES", 60_000)
    with pytest.raises(Declined, match="bytes of metadata"):
        client.set("a@2", metadata=notes)
    client.delete("a@1")
    assert client.set("a@2", metadata=notes).versions[0].metadata == notes
    assert client.set("a@2", metadata={}).versions[0].metadata == {}


def test_a_canary_is_sticky_and_judged_by_version(tenant, client, folders, capsys):
    digests = [client.push("a", folder).digest for folder in folders[:3]]
    client.set("a", traffic={1: 50, 2: 50})

    def served(header=None, **more):
        body = {"model": "a", "prompt": PROMPT, "max_tokens": 3, "ignore_eos": True} | more
        reply = tenant.call("POST", "/v1/completions", json=body, headers={"X-Session-ID": header})
        return reply.json()["system_fingerprint"]

    users = {user: served(user=user) for user in map(str, range(16))}
    assert {*users.values()} == {f"a@{n}+{digests[n - 1][7:19]}" for n in (1, 2)}
    for user, version in users.items():
        assert served(user, prompt_cache_key="x", user="y") == version
        assert served(prompt_cache_key=user, user="y") == version
    assert tenant.complete("a@2", PROMPT, max_tokens=10_000).status_code == 400
    first, second, unused = client.stats("a")
    assert first.requests == 3 * sum(own.startswith("a@1") for own in users.values())
    assert (first.requests + second.requests, first.errors, second.errors) == (49, 0, 1)
    assert 0 < first.seconds_per_token.p50 <= first.seconds_per_token.p95 < 1
    assert 0 < first.first_token_seconds.p50 <= first.first_token_seconds.p95 < 5
    assert (unused.requests, unused.first_token_seconds.p50) == (0, None)
    assert (
        command(capsys, "adapters", "stats", "a@2").lines[-1].startswith(f"2 {second.requests} 1")
    )


def test_a_session_reaches_one_version_by_every_route(tenant, client, folders):
    for folder in folders[:2]:
        client.push("a", folder)
    client.set("a", traffic={1: 50, 2: 50})
    chat = {"model": "a", "messages": [{"role": "user", "content": "a"}]}
    bodies = {
        "/v1/messages": chat | {"max_tokens": 1},
        "/v1/messages/count_tokens": chat,
        "/tokenize": chat,
        "/detokenize": {"model": "a", "tokens": [5]},
        "/v1/adapters/a:verify": {},
    }
    for session in ({"X-Session-ID": str(number)} for number in range(8)):
        replies = [tenant.call("POST", path, json=bodies[path], headers=session) for path in bodies]
        assert len({reply.headers["X-Lorafleet-Adapter"] for reply in replies}) == 1


def test_statistics_cover_the_minutes_asked_for(tenant, client, folders, monkeypatch):
    client.push("a", folders[0])
    for minute in (28_000_000 - 1440, 28_000_000 - 60, 28_000_000 - 59, 28_000_000):
        monkeypatch.setattr("lorafleet.cluster.accounting.version_stats._minute", lambda: minute)  # noqa: B023
        assert tenant.complete("a", PROMPT, max_tokens=1).ok
        eventually(lambda: client.stats("a", 1)[0].requests == 1)
    assert [client.stats("a", minutes)[0].requests for minutes in (1, 60, 61, 1440)] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("trained_on", "refused"),
    [
        ("Qwen/Qwen3-8B", True),
        ("/models/other", False),
        ("./out/merged", False),
        (f"unsloth/{BASE}-bnb-4bit", False),
        (None, False),
    ],
)
def test_require_base_refuses_only_another_hub_id(base, adapter, client, trained_on, refused):
    folder = oracle.edit_config(adapter(base), base_model_name_or_path=trained_on)
    if refused:
        with pytest.raises(Declined, match="Qwen3-8B") as raised:
            client.push("a", folder, require_base=True)
        assert (raised.value.status, raised.value.code, client.adapters()) == (
            422,
            "other_base",
            [],
        )
    assert client.push("a", folder, require_base=not refused).created


def test_check_takes_require_base_with_names_or_none(base, adapter, capsys):
    folder = oracle.edit_config(adapter(base), base_model_name_or_path="org/twin")
    check = "check", folder, "--model", base, "--require-base"
    assert "other_base" in command(capsys, *check).out
    assert command(capsys, *check, "org/twin").status == 0


def test_the_log_line_and_the_trace_tell_where_the_time_went(
    local, tenant, client, folders, collector
):
    class Lines(logging.Handler):
        def emit(self, record):
            lines.append((record.getMessage(), dict(request_facts.get() or {})))

    lines, log, trace, parent = [], logging.getLogger("lorafleet"), "ab" * 16, "cd" * 8
    client.push("a", folders[0])
    level, handler = log.level, Lines()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        body = {"model": "a", "prompt": "a secret", "max_tokens": 5, "ignore_eos": True}
        tenant.call(
            "POST", "/v1/completions", json=body, headers={"traceparent": f"00-{trace}-{parent}-01"}
        )
        tenant.complete("absent", PROMPT)
        eventually(
            lambda: (
                [text for text, _ in lines].count("Answered.") >= 2
                and lines[-1][1].get("status") == 404
            )
        )
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    answered, refused = (facts for text, facts in lines[-3:] if text == "Answered.")
    assert any(f"loaded a@1 of {tenant.name} into slot" in text for text, _ in lines)
    assert (answered["pipeline"], answered["trace_id"]) == ("only", trace)
    waits = sum(answered[f"{phase}_seconds"] for phase in ("prepare", "load", "queue"))
    assert (
        0 < answered["load_seconds"] < waits < answered["first_token_seconds"] < answered["seconds"]
    )
    assert (refused["error"], "absent" in refused["reason"]) == ("model_not_found", True)

    local.router._traces._provider.force_flush()
    *phases, call = (span for span in collector.spans if span.trace_id.hex() == trace)
    assert (call.name, call.parent_span_id.hex()) == ("POST /v1/completions", parent)
    assert [span.name for span in phases] == ["prepare", "load", "queue", "prefill", "decode"]
    times = [(span.start_time_unix_nano, span.end_time_unix_nano) for span in phases]
    assert [start for start, _ in times] == [
        call.start_time_unix_nano,
        *(end for _, end in times[:-1]),
    ]
    assert times[-1][1] == call.end_time_unix_nano and "secret" not in str(collector.spans)


def test_the_admin_manages_tenants_through_it(local):
    with Client(local.url, ADMIN_KEY) as admin:
        made = admin.create_tenant("typed", quota={"adapters": 2})
        assert admin.set_tenant("typed", weight=2, quota={"adapters": None}).quota == {}
        key = admin.add_key("typed", label="reader")
        assert Client(local.url, key.api_key).deployment["scope"] == "generate"
        assert [own.id for own in admin.show_tenant("typed").keys] == [made.keys[0].id, key.id]
        assert "typed" in [tenant.name for tenant in admin.tenants()]
        assert [entry.action for entry in admin.audit("typed")][-1] == "add_key"


def test_a_download_that_waits_its_turn_keeps_its_files(local, tenant, client, folders, tmp_path):
    registry, others = local.fleet.registry, contextlib.AsyncExitStack()
    digest = client.push("a", folders[0]).digest
    key = adapter_key(tenant.name, digest)
    for _ in range(2):
        local.run(others.enter_async_context(registry.download_space(tenant.name)))
    with ThreadPoolExecutor(1) as threads:
        pulling = threads.submit(client.pull, "a", tmp_path / "a")
        try:
            eventually(lambda: local.redis.client.zscore(redis_keys.LEASES, key))
            assert tenant.call("DELETE", "/v1/adapters/a").ok
            local.run(maintenance.collect(registry, grace=0))
        finally:
            local.run(others.aclose())
        assert pulling.result() == "a@1"


def test_a_wrong_argument_is_a_setup_error(client):
    for call in (
        lambda: client.set("a@1", metadata={"output": Path("out")}),
        lambda: client.mix("m", {"a": "0.5"}),
        lambda: client.push("a", "~no-such-user"),
    ):
        with pytest.raises(SetupError):
            call()


def test_another_service_at_the_url_is_out_of_reach(folders):
    with Client("http://127.0.0.1:1") as client:
        other = httpx.MockTransport(lambda request: httpx.Response(200, json={"status": "ok"}))
        client._http = httpx.Client(base_url=client.url, transport=other, trust_env=False)
        for call in (client.adapters, client.audit, lambda: client.push("a", folders[0])):
            with pytest.raises(OutOfReach, match="does not answer as lorafleet does"):
                call()
