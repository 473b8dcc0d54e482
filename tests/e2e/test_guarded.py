"""A cluster as an operator would open it: keys, roots, an S3 store, two routers and pipelines."""

import os
import shutil

import grpc
import psutil
import pytest
import requests

from support import oracle
from support.models import prompt


def status(cluster, path, key):
    return cluster.call("GET", path, headers={"Authorization": key and f"Bearer {key}"}).status_code


def test_keys(guarded):
    keys = (None, "wrong", "secret", "watcher", "keeper")
    assert [status(guarded, "/v1/models", key) for key in keys] == [401, 401, 200, 401, 200]
    assert [status(guarded, "/metrics", key) for key in keys] == [401, 401, 401, 200, 200]
    assert [status(guarded, path, None) for path in ("/health", "/ready", "/v1/deployment")] == [
        200,
        200,
        401,
    ]


def test_source_must_lie_under_an_adapter_root(guarded, s3, root):
    s3.put(str(root / "default" / "a"), "bucket/open/a", recursive=True)
    sources = [
        root / "default" / "a",
        "s3://bucket/open/a",
        shutil.copytree(root / "default", root / "other"),
        "s3://bucket/closed",
        "s3://bucket/store",  # a root, but it holds every tenant's uploads
    ]
    responses = [
        guarded.call("PUT", "/v1/adapters/rooted", json={"source": str(source)})
        for source in sources
    ]
    assert [response.status_code for response in responses] == [201, 200, 403, 403, 403]


def test_every_router_sees_a_write_at_once_and_serves_it_from_s3(guarded, s3, base, adapter, root):
    oracle.assert_equals_oracle(
        oracle.load_oracle(base, root / "default" / "a"),
        prompt(20),
        *guarded.score("first", prompt(20)),
    )
    digest = guarded.add("first", adapter(base, seed=5))["digest"].removeprefix("sha256:")
    assert s3.exists(f"bucket/store/adapters/default/{digest}/upload/adapter_config.json")
    for _ in range(16):  # each on a new connection, which either router may take
        guarded.http.close()
        assert (
            guarded.complete("first", [5], max_tokens=1).headers["X-Lorafleet-Adapter"] == "first@2"
        )
    assert requests.get(f"{guarded.url}/ready", timeout=10).json() == {"pipelines": 2}


def test_token_guards_each_replicas_grpc_port(guarded):
    """It is the one kind of port that is open off loopback."""
    replicas = guarded.replicas("StageReplica") + guarded.replicas("Router")
    listening = [
        (process, connection.laddr)
        for process in guarded.family()
        if process.is_running()
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]
    exposed = [
        (process, address)
        for process, address in listening
        if "127.0.0.1" not in address.ip and address.ip != "::1"
    ]
    assert sorted(process.pid for process, _ in exposed) == sorted(
        process.pid for process in replicas
    )
    for _, address in exposed:
        with grpc.insecure_channel(
            f"127.0.0.1:{address.port}", [("grpc.enable_http_proxy", 0)]
        ) as channel:
            for metadata in ((), [("authorization", f"Bearer {os.urandom(32).hex()}")]):
                with pytest.raises(grpc.RpcError) as caught:
                    channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", 10, metadata)
                assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
