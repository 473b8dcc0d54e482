import asyncio
import json
import logging

import httpx
import pytest

from lorafleet.cluster.common.logs import configure_logs, note
from lorafleet.cluster.config.settings import load_settings
from lorafleet.cluster.http.middleware.request_log import RequestLog
from lorafleet.registry.errors import SetupError

log = logging.getLogger("lorafleet.test")


@pytest.fixture
def logged(tmp_path, monkeypatch):
    """Serves one request, and returns its reply and the lines that were logged."""
    root = logging.getLogger("lorafleet")
    for name, value in {"handlers": [], "propagate": True, "level": root.level}.items():
        monkeypatch.setattr(root, name, value)

    async def app(scope, receive, send):
        note(tenant="t")
        if scope["path"] != "/ready":
            await asyncio.to_thread(log.warning, "Two\nlines.")
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def ask(path, headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(RequestLog(app))) as client:
            return await client.get(f"http://localhost{path}", headers=headers)

    def serve(path, log_format="json", file=tmp_path / "log", **headers):
        configure_logs(load_settings({"model": "m", "log_format": log_format, "log_file": file}))
        return asyncio.run(ask(path, headers)), file.read_text().splitlines()

    yield serve
    for handler in root.handlers:
        handler.close()


def test_every_line_of_a_request_is_json_with_its_id(logged):
    reply, lines = logged("/a?key=secret", **{"x-request-id": "mine-1"})
    inner, last = map(json.loads, lines)
    assert reply.headers["x-request-id"] == inner["request_id"] == last["request_id"] == "mine-1"
    assert (inner["message"], inner["level"]) == ("Two\nlines.", "warning")
    assert (last["path"], last["status"], last["tenant"]) == ("/a", 200, "t")


@pytest.mark.parametrize("given", ["", "a b", '"', "x" * 129])
def test_an_unusable_id_is_replaced(logged, given):
    reply, lines = logged("/a", **{"x-request-id": given})
    assert len(reply.headers["x-request-id"]) == 32
    assert json.loads(lines[-1])["request_id"] == reply.headers["x-request-id"]


def test_a_path_cannot_start_a_line_of_text(logged):
    _, lines = logged("/a%0AERROR", log_format="text")
    assert "path='/a\\nERROR'" in lines[-1]


def test_a_probe_that_passes_is_not_logged(logged):
    assert logged("/ready")[1] == []


def test_a_log_file_out_of_reach_stops_the_start(logged, tmp_path):
    with pytest.raises(SetupError, match="--log-file"):
        logged("/a", file=tmp_path / "no folder" / "log")
