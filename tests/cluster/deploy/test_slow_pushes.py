"""One tenant's slow or large push takes neither the disk nor the sandboxes from another's."""

import asyncio
import contextlib
import io
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lorafleet.registry import limits
from lorafleet.registry.limits import GIB, MIB
from lorafleet.registry.management import isolation
from lorafleet.registry.uploads import scratch
from lorafleet.registry.uploads.sandbox import SandboxPool
from support import shelf
from support.bare_router import bare_router, soon
from support.oracle import save_adapter
from support.tenants import ADMIN_KEY, WEIGHTS, OwnRedis, code, variant

pytestmark = pytest.mark.anyio
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
OVER_QUOTA = (403, "quota_exceeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    folder = save_adapter(model("llama"), tmp_path_factory.mktemp("adapter"))
    return lambda number: variant(folder, number)


@pytest.fixture
async def router(model, tmp_path, one_sandbox, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_ROOM_SLACK", 2 * MIB)
    with OwnRedis() as redis:
        async with bare_router(model("llama"), redis.url, tmp_path) as running:
            yield running


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return {"adapter.tar.gz": packed.getvalue()}


def put_slowly(router, key, name, megabytes, sent):
    """Announces 2 GiB, sends a few megabytes of one file, and then nothing."""

    async def body():
        disposition = f'Content-Disposition: form-data; name="files"; filename="{name}"'
        yield f"--b\r\n{disposition}\r\n\r\n".encode()
        for _ in range(megabytes):
            yield bytes(MIB)
        sent.set()
        await asyncio.Event().wait()

    headers = MULTIPART | {"Content-Length": str(2 * GIB)}
    return asyncio.create_task(router.call(key, "PUT", "/v1/adapters/a", headers, content=body()))


@pytest.mark.parametrize(
    ("quota", "name", "megabytes", "most_held"),
    [(100_000, WEIGHTS, 1, 3), (None, WEIGHTS, 5, 11), (100_000, "a.tar", 20, 3)],
)
async def test_slow_upload_holds_room_only_for_what_has_come(
    router, files, monkeypatch, quota, name, megabytes, most_held
):
    slow, other = await router.new_tenant(quota={"bytes": quota}), await router.new_tenant()
    disk = SimpleNamespace(free=limits.DISK_FLOOR + 2 * GIB)
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda path: disk)
    upload = put_slowly(router, slow, name, megabytes, sent := asyncio.Event())
    await asyncio.wait_for(sent.wait(), 20)
    (job,) = router.fleet.registry.scratch_root.iterdir()
    assert scratch._used(job) + scratch._unused(job) <= most_held * MIB
    assert (await router.put(other, "a", files(1))).status_code == 201
    assert upload.cancel()


async def test_upload_is_refused_as_soon_as_it_outgrows_the_quota(router, files, monkeypatch):
    key = await router.new_tenant(name="t", quota={"bytes": 100_000})
    assert code(await put_slowly(router, key, WEIGHTS, 3, asyncio.Event())) == OVER_QUOTA
    large = files(1) | {WEIGHTS: bytes(3 * MIB)}
    assert code(await router.put(key, "a", archive(large))) == OVER_QUOTA  # once it is unpacked
    assert code(await router.put(key, "a", {"a.tar": bytes(3 * MIB)})) == OVER_QUOTA
    assert await router.fleet.registry.catalogue.rejections() == {("t", "quota_exceeded"): 3}

    disk = SimpleNamespace(free=limits.DISK_FLOOR + GIB)
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda path: disk)
    too_much = put_slowly(router, await router.new_tenant(), WEIGHTS, 0, asyncio.Event())
    assert code(await too_much) == (507, "no_space")  # before any of it is sent


async def test_what_is_not_stored_needs_no_quota(router, files, monkeypatch):
    size, extra = sum(map(len, files(1).values())), {"optimizer.pt": bytes(5 * MIB)}
    key = await router.new_tenant(name="t", quota={"bytes": size})
    assert (await router.put(key, "a", extra | files(1))).status_code == 201
    for again in (files(1) | extra, archive(files(1) | extra), files(1)):
        assert (await router.put(key, "a", again)).status_code == 200
    monkeypatch.setattr(limits, "UPLOAD_ROOM_SLACK", 0)
    await router.admin("PATCH", "/t", json={"quota": {"bytes": 1}})
    assert (await router.put(key, "a", files(1))).status_code == 200
    assert code(await router.put(key, "a", files(2))) == OVER_QUOTA


async def test_plan_is_read_once_and_while_the_shared_threads_are_busy(router, files, monkeypatch):
    registry, reads = router.fleet.registry, []
    await shelf.register(registry, "a", files(1))
    version, read = (
        (await registry.catalogue.record("default", "a")).versions[1],
        registry.store.read,
    )
    monkeypatch.setattr(registry.store, "read", lambda path: reads.append(path) or read(path))
    loop, release = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, release.wait)
    try:
        async with asyncio.timeout(10):
            await asyncio.gather(*(registry.plan_of("default", version) for _ in range(20)))
            await shelf.register(registry, "b", files(2))
    finally:
        release.set()
        loop.set_default_executor(ThreadPoolExecutor())
    assert len(reads) == len(set(reads)) > 0


async def test_pool_grows_for_slow_jobs_alone_and_shrinks_again(monkeypatch):
    monkeypatch.setattr(isolation, "SLOW_SECONDS", 0.2)
    monkeypatch.setattr(isolation, "warm_up", lambda sandbox: threading.Event().wait(0.3))
    made, closed, release = [], [], threading.Event()

    def new_sandbox():  # its process would start with the first call, and these jobs make none
        made.append(sandbox := SandboxPool(1))
        return SimpleNamespace(run=sandbox.run, close=lambda: closed.append(sandbox.close()))

    async def two_are_left():
        return len(made) - len(closed) == 2

    pool = isolation.GrowingPool(new_sandbox)
    await asyncio.gather(*(pool.run(id) for _ in range(50)))
    assert len(made) == 2
    slow = asyncio.gather(*(pool.run(lambda sandbox: release.wait(30)) for _ in range(4)))
    await asyncio.sleep(0)
    await asyncio.wait_for(pool.run(id), 10)
    release.set()
    assert await slow == [True] * 4
    await soon(two_are_left)
    pool.close()


@contextlib.contextmanager
def silent_hub(monkeypatch):
    """A hub on loopback that holds every request until `release` is set. It lists the askers."""
    hub = SimpleNamespace(asked=[], release=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            while not hub.release.wait(1):
                self.wfile.write(b" ")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield hub
        finally:
            hub.release.set()
            server.shutdown()


@pytest.mark.long
async def test_slow_fetches_hold_up_no_push_and_no_replan(model, files, tmp_path, monkeypatch):
    with OwnRedis() as redis, silent_hub(monkeypatch) as hub:
        others = {*psutil.Process().children()}
        flags = {"adapter_root": ["hf://org"]}
        async with bare_router(model("llama"), redis.url, tmp_path, **flags) as router:
            slow = [await router.new_tenant(), await router.new_tenant(), ADMIN_KEY, ADMIN_KEY]
            assert (await router.put(slow[0], "old", files(1))).status_code == 201
            for packed in Path(tmp_path, "store").glob("adapters/*/*/packed-*"):
                shutil.rmtree(packed)
            fetches = asyncio.gather(
                *(
                    router.call(key, "PUT", "/v1/adapters/a", json={"source": f"hf://org/{n}"})
                    for n, key in enumerate(slow)
                )
            )

            async def all_are_fetching():
                return len({path for path in hub.asked if "/org/" in path}) == len(slow)

            async def two_sandboxes_are_left():
                return len({*psutil.Process().children()} - others) == 2

            await soon(all_are_fetching, 120)
            for key in (await router.new_tenant(), ADMIN_KEY):
                assert (await router.put(key, "b", files(2))).status_code == 201
            replanned = await router.call(slow[0], "GET", "/v1/adapters/old")
            assert replanned.json()["coverage"] == "full"
            assert not fetches.done()
            hub.release.set()
            assert {code(response) for response in await fetches} == {(422, "invalid_adapter")}
            await soon(two_sandboxes_are_left, 60)
