"""The store, and a backup, on a real S3 server."""

import contextlib
import json
import os
import shutil
import socket
import subprocess

import fsspec
import psutil
import pytest

from support import oracle
from support.cluster import COMMAND, Cluster, eventually
from support.models import prompt
from support.tenants import code

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not shutil.which("weed"), reason="needs `weed` on PATH: conda-forge's seaweedfs"
    ),
]
PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


@pytest.fixture
def seaweed(tmp_path, monkeypatch):
    """Yields its process and a client. It has the bucket `real`, and checks signatures."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
        ports = {flag: bound.getsockname()[1] for flag, bound in zip(PORTS, held, strict=True)}
    key = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"]}
    key["secretKey"] = os.environ["AWS_SECRET_ACCESS_KEY"]
    identity = {"name": "test", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
    (folder := tmp_path / "weed").mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {
        "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1", "dir": folder,
        "s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0,
        "master.telemetry": "false", "master.volumeSizeLimitMB": 256, "volume.max": 32,
    }  # fmt: skip
    command = ["weed", "server", *(f"-{flag}={value}" for flag, value in options.items())]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)

        def listens():
            assert process.poll() is None, (folder / "log").read_text()
            own = psutil.Process(process.pid).net_connections("tcp")
            return any(connection.laddr.port == ports["s3.port"] for connection in own)

        eventually(listens, 120)
        files.mkdir("real")
        yield psutil.Process(process.pid), files
    finally:
        process.kill()
        process.wait()


def test_register_serve_repair_collect_back_up_and_restore(seaweed, base, adapter, tmp_path):
    (server, files), tokens = seaweed, prompt(20)
    folders = {name: adapter(base, seed=seed) for seed, name in enumerate(["a", "b", "gone"])}
    flags = "--device", "cpu", "--pipeline-parallel-size", 2  # so that each reads a range
    state = ["--state-dir", tmp_path / "first", "--store", "s3://real/store"]

    def assert_serves(cluster, name):
        peft = oracle.load_oracle(base, folders[name])
        oracle.assert_equals_oracle(peft, tokens, *cluster.score(name, tokens))

    def run(*arguments):
        done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with Cluster(base, state[1], *state[2:], *flags) as cluster:
        digests = {name: cluster.add(name, folders[name])["digest"][7:] for name in folders}
        places = {name: f"real/store/adapters/default/{digests[name]}" for name in folders}
        (weights,) = files.glob(f"{places['b']}/packed-*/weights.bin")
        files.pipe_file(weights, files.cat_file(weights)[:-300])
        assert code(cluster.complete("b", tokens)) == (500, "adapter_damaged")
        assert_serves(cluster, "a")
        assert cluster.put("b", folders["b"]).status_code == 200
        assert_serves(cluster, "b")

        assert cluster.call("DELETE", "/v1/adapters/gone").status_code == 204
        eventually(lambda: not files.find(places["gone"]))
        assert "2 uploads" in run("backup", "s3://real/backup", *state)

        restored = ["--state-dir", tmp_path / "second", "--store", "s3://real/restored"]
        assert "2 uploads" in run("restore", "s3://real/backup", *restored)

    with Cluster(base, restored[1], *restored[2:], *flags) as cluster:
        for name in "ab":
            assert_serves(cluster, name)
        assert cluster.add("gone", folders["gone"])["version"] == 2

        server.kill()
        refused = cluster.put("c", folders["gone"])
        assert code(refused) == (503, "store_unavailable")
        assert refused.elapsed.total_seconds() < 20
        assert_serves(cluster, "a")
        assert cluster.call("DELETE", "/v1/adapters/b").status_code == 204
