"""A server and its machine: a full disk, a slow start, and what it costs while idle."""

import contextlib
import os
import re
import subprocess
import threading
import time

import psutil
import pytest

from lorafleet.cluster.host.append_log import AppendLog
from support import oracle
from support.cluster import BASE, COMMAND, Cluster, alive, eventually
from support.disks import filled, tmpfs
from support.models import prompt
from support.tenants import code

PROMPT = prompt(12)
SMALL = ("--device", "cpu", "--kv-cache-tokens", 4096)
OWN_LINE = re.compile(r"\d{4}-\d\d-\d\d [\d:,]+ (INFO|WARNING) ")


def test_a_start_prints_only_our_lines_and_names_the_file_of_rays(cluster):
    before, _, _ = cluster.log.read_text().partition("\nlorafleet serves")
    assert all(OWN_LINE.match(line) for line in before.splitlines()), before
    assert "Waiting is normal" in before.splitlines()[0]
    assert f"go to {cluster.state / 'ray.log'}" in before
    assert "Started Serve" in (cluster.state / "ray.log").read_text()
    assert "Stage 0 holds" in before and "Stage 1 holds" in before


def test_replicas_run_at_the_launchers_priority(cluster):
    replicas = [*cluster.replicas("Router"), *cluster.replicas("StageReplica")]
    assert [replica.nice() for replica in replicas] == [psutil.Process().nice()] * 3


def test_no_process_of_rays_dashboard_runs(cluster):
    titles = [" ".join(process.cmdline()[:3]) for process in alive(cluster.family())]
    assert not [title for title in titles if "dashboard" in title.lower()]


@pytest.mark.long
def test_an_idle_server_takes_under_a_tenth_of_a_core_and_its_logs_are_bounded(base, tmp_path):
    most = 10_000  # in place of 2 MiB, so that a start alone makes Ray's files rotate
    env = os.environ | {"RAY_ROTATION_MAX_BYTES": str(most)}
    with Cluster(base, tmp_path, *SMALL, env=env) as cluster:
        assert cluster.complete(BASE, PROMPT).ok
        time.sleep(10)
        processes = [psutil.Process(cluster.process.pid), *alive(cluster.family())]

        def measure():
            files = [
                cluster.log,
                *tmp_path.rglob("*.log"),
                *(tmp_path / "run").resolve().rglob("*"),
            ]
            sizes = {file: file.stat().st_size for file in files if file.is_file()}
            return time.monotonic(), {p: sum(p.cpu_times()[:2]) for p in processes}, sizes

        began, earlier, small = measure()
        time.sleep(65)  # Ray writes once a minute
        ended, later, large = measure()
        shares = {p.cmdline()[0]: 0.0 for p in processes}
        for process in processes:
            shares[process.cmdline()[0]] += (later[process] - earlier[process]) / (ended - began)
        print({name: f"{share:.2%}" for name, share in shares.items()}, sum(shares.values()))
        assert sum(shares.values()) < 0.1
        grown = {file: size for file, size in large.items() if size != small.get(file)}
        print(grown, sum(large.values()) - sum(small.values()))
        assert all(file.name.startswith("gcs_server") for file in grown)
        rotated = [size for file, size in large.items() if file.name.startswith("gcs_server.")]
        assert len([*filter(None, rotated)]) == 2 and max(rotated) < 2 * most

        # Ray does not rotate what a process prints, so the launcher empties it.
        (router,) = cluster.replicas("Router")
        (printed,) = [file for file in large if file.name.endswith(f"-{router.pid}.err")]
        writers = [file for file in router.open_files() if file.path == str(printed)]
        assert writers and all(file.flags & os.O_APPEND for file in writers)
        with printed.open("a") as file:
            file.write(f"{'A library talks. ' * 50}\n" * 7000)
        eventually(lambda: printed.stat().st_size == 0)
        eventually(lambda: "Ray reports 'A library talks." in cluster.log.read_text())
        assert sum(file.stat().st_size for file in tmp_path.glob("ray.log*")) <= 4 << 20


@pytest.mark.long
def test_a_server_outlives_a_disk_that_another_program_fills(base, adapter, tmp_path):
    folders = {name: adapter(base, seed=seed) for seed, name in enumerate("abcd")}

    def assert_served(cluster, *names):
        for name in names:
            expected = oracle.load_oracle(base, folders[name])
            oracle.assert_equals_oracle(expected, PROMPT, *cluster.score(name, PROMPT))

    with tmpfs(1200) as disk:  # an upload leaves 1 GiB free
        # The test's own copy of standard error must stay off that disk.
        state = ["--state-dir", disk / "state", "--log-file", disk / "log", *SMALL]
        env = os.environ | {"TMPDIR": str(disk)}
        with Cluster(base, tmp_path, *state, env=env) as cluster:
            assert (disk / "state" / "run").resolve().parent == disk
            for name in "abc":
                cluster.add(name, folders[name])
            assert_served(cluster, "a")
            names = ("ray::Serve", "redis-server", "raylet", "gcs_server")
            processes = [p for p in alive(cluster.family()) if p.name().startswith(names)]
            with filled(disk):
                eventually(
                    lambda: (
                        "is full, or nearly" in (disk / "log").read_text() + cluster.log.read_text()
                    )
                )
                for _ in range(60):
                    assert cluster.complete("a", PROMPT, max_tokens=1).ok
                    time.sleep(0.25)
                assert_served(cluster, "a", "b")
                assert cluster.complete(BASE, PROMPT, structured_outputs={"regex": ".*"}).ok
                assert code(cluster.put("d", folders["d"])) == (507, "no_space")
                assert cluster.call("DELETE", "/v1/adapters/c").ok
                eventually(lambda: len([*disk.glob("state/store/adapters/*/*")]) == 2, 30)
                assert cluster.call("GET", "/ready").ok
                assert cluster.metric("lorafleet_redis_up") == [1]
                assert "Answered." in cluster.log.read_text()  # which --log-file could not take
                assert alive(processes) == processes
            cluster.add("d", folders["d"])
            eventually(lambda: "has room again" in (disk / "log").read_text())
            assert "Traceback" not in cluster.log.read_text()
            used = cluster.call("GET", "/v1/usage").json()["requests"]
            assert used == 64
            print(AppendLog(disk / "state" / "redis").file.stat().st_size, "bytes of log")
            with filled(disk):  # a new replica can open no log of Ray's
                cluster.replicas("StageReplica")[0].kill()
                eventually(lambda: not cluster.call("GET", "/ready").ok)
                eventually(lambda: cluster.call("GET", "/ready").ok, 240)
            cluster.kill()

        # It also starts on a full disk, if Ray's folder is on another.
        with filled(disk), Cluster(base, tmp_path, *state) as cluster:
            listed = cluster.call("GET", "/v1/adapters").json()["data"]
            assert [entry["name"] for entry in listed] == ["a", "b", "d"]
            assert cluster.call("GET", "/v1/usage").json()["requests"] == used
            assert_served(cluster, "d")


@contextlib.contextmanager
def meddling(word, act):
    """Calls `act` on the first descendant of this test with `word` in its command, as it starts."""
    done, met = threading.Event(), []

    def watch():
        while not (met or done.wait(0.1)):
            for process in set(psutil.Process().children(recursive=True)) - earlier:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if any(w.endswith(word) for w in process.cmdline()[:3]):
                        met.append(process)
                        return act(process)

    earlier = set(psutil.Process().children(recursive=True))
    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert met


@pytest.mark.long
def test_a_start_waits_for_processes_that_get_no_cpu_and_takes_vllms_flags(base, adapter, tmp_path):
    def starve(process):
        process.suspend()
        time.sleep(40)  # Ray by itself gives a raylet 30 s, and its agents 15
        process.resume()

    flags = ["--served-model-name", "one", "two", "--max-model-len", "0.1k", "--seed", 1, *SMALL]
    with (
        meddling("raylet/raylet", starve),
        meddling("agent/main.py", starve),
        Cluster(base, tmp_path, *flags) as cluster,
    ):
        log = cluster.log.read_text()
        assert "Still starting after 30 s" in log and "--seed has no effect here" in log
        cluster.add("a", folder := adapter(base))
        cards = cluster.call("GET", "/v1/models").json()["data"]
        assert [(c["id"], c["parent"], c["max_model_len"]) for c in cards] == [
            *(("one", None, 100), ("two", None, 100), ("a", "one", 100))
        ]
        assert cluster.score("one", PROMPT) == cluster.score("two", PROMPT)
        for reply in (
            cluster.complete("two:a", PROMPT),
            cluster.complete("two", PROMPT, lora_path="a"),
        ):
            assert reply.headers["X-Lorafleet-Adapter"] == "a@1"
        assert cluster.call("GET", "/v1/models/two").ok
        assert code(cluster.put("two", folder)) == code(cluster.put("one", folder))
        assert cluster.put("two", folder).status_code == 400


@pytest.mark.long
def test_a_ray_that_fails_to_start_is_reported_in_one_line(base, tmp_path):
    command = [*COMMAND, "serve", base, "--state-dir", tmp_path, "--port", "0"]
    with meddling("raylet/raylet", psutil.Process.kill):
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1] == (
        f"lorafleet: Ray did not start: its raylet ended with -9. See {tmp_path / 'ray.log'}."
    )
    assert "Traceback" in (tmp_path / "ray.log").read_text()
