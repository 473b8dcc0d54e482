"""A keyed cluster whose Redis is killed or frozen, and comes back."""

import time

import pytest

from support.cluster import BASE, eventually
from support.tenants import code

AWAY = (503, "catalogue_unavailable")


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        ("killed", 1.5),
        pytest.param("frozen", 15, marks=pytest.mark.long),
        pytest.param("killed", 58, marks=pytest.mark.long),
    ],
)
def test_known_keys_and_adapters_serve_and_all_recovers(guarded, lines, files, fault, seconds):
    tenant, key = lines[0].new_tenant(quota={"concurrent_requests": 4})
    for number in (1, 2):
        lines[0].put(key, "a", files(number))
    lines[0].patch(key, "a", traffic={"1": 100})  # the other router only hears of all this
    assert lines[0].served(key, "a") == "a@1"
    served = 1
    with getattr(guarded.redis, fault)():
        began = time.monotonic()
        for line in lines:
            refused = [
                line.complete(key, "unknown"),
                line.complete("lf-unknown", BASE),
                line.put(key, "a", files(3)),
                line.patch(key, "a", traffic={"2": 100}),
                line.call(key, "DELETE", "/v1/adapters/a"),
                line.admin("DELETE", f"/{tenant}"),
            ]
            assert {(*code(r), r.headers["Retry-After"]) for r in refused} == {(*AWAY, "1")}
            assert max(response.elapsed.total_seconds() for response in refused) < 5
            assert "lorafleet_redis_up 0" in line.call("watcher", "GET", "/metrics").text
        while served == 1 or time.monotonic() - began < seconds:
            for line in lines:
                assert line.served(key, "a") == "a@1"
                assert line.call(None, "GET", "/ready").status_code == 200
                served += 1
            time.sleep(0.1)
        if seconds > 50:
            time.sleep(began + 63 - time.monotonic())
            assert code(lines[0].complete(key, "a")) == AWAY
            assert code(lines[1].call(None, "GET", "/ready")) == AWAY

    eventually(lambda: lines[0].patch(key, "a", traffic={"2": 100}).is_success)
    assert lines[1].served(key, "a") == "a@2"
    assert lines[1].put(key, "a", files(3)).json()["version"] == 3
    eventually(lambda: lines[0].call(key, "GET", "/v1/usage").json()["requests"] == served + 1)
