import contextlib
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from lorafleet.registry.errors import SetupError
from support.hub import local_hub
from support.tenants import OwnRedis

ENOUGH = {"model": "m", "device": "cpu", "redis-url": "redis://127.0.0.1", "store": "/store"}


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (ENOUGH | {"max-lora": 2}, "max_lora"),
        (ENOUGH | {"max-loras": 0}, "max-loras"),
        (ENOUGH | {"device": "auto"}, "device"),
        (ENOUGH | {"store": None}, "store"),
        (ENOUGH | {"redis-url": None}, "redis-url"),
        (ENOUGH | {"port": 0}, "port"),
    ],
)
def test_a_serve_config_that_cannot_work_is_refused_by_name(args, named):
    from lorafleet.cluster.rayservice import build

    with pytest.raises(SetupError, match=named):
        build(args)


@pytest.fixture
def start(model, tmp_path, monkeypatch, one_sandbox):
    """Builds with a model on a local hub. Each pause before a retry runs the next of `pauses`."""
    from lorafleet.cluster import rayservice

    files = {path.name: path.read_bytes() for path in model("llama").iterdir()}
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(rayservice, "configure_logs", lambda settings: None)
    with local_hub(monkeypatch, {"main": files}) as hub, OwnRedis() as redis:

        def build(*pauses, **changes):
            waited = []

            def sleep(seconds):
                pauses[len(waited)]()
                waited.append(seconds)

            monkeypatch.setattr(rayservice, "time", SimpleNamespace(sleep=sleep))
            own = {"model": "org/repo", "redis-url": redis.url, "state-dir": tmp_path / "state"}
            assert rayservice.build(ENOUGH | own | {"store": str(tmp_path / "store")} | changes)
            return waited

        yield SimpleNamespace(build=build, hub=hub, redis=redis)


def test_the_start_waits_out_the_hub_redis_and_the_store(start, tmp_path, caplog):
    start.hub.failing, mark = 503, tmp_path / "store" / "store.json"
    mark.mkdir(parents=True)
    with contextlib.ExitStack() as away:
        away.enter_context(start.redis.killed())
        pauses = lambda: setattr(start.hub, "failing", None), away.close, mark.rmdir
        assert start.build(*pauses) == [1, 2, 4]
    told = [record.message for record in caplog.records if "tried again" in record.message]
    for line, cause in zip(told, ("the hub", "Redis", "store.json"), strict=True):
        assert cause in line


def test_what_waiting_cannot_mend_fails_at_once(start):
    with pytest.raises(SetupError, match="did not deliver"):
        start.build(model="org/misspelt")
    with pytest.raises(SetupError, match="--redis-url"):
        start.build(**{"redis-url": "reddish://127.0.0.1"})
    start.redis.client.config_set("requirepass", "secret")
    with pytest.raises(SetupError, match="password"):
        start.build()
