"""Faults of a pipeline's processes and links, on a cluster that logs JSON."""

import json
import os
import signal
import subprocess
import time

import psutil

from support.cluster import BASE, COMMAND, alive, eventually


def process_of(cluster, name):
    """The latest process that has logged itself ready as `Stage 1` or `Shard 1 of stage 0`."""
    lines = [line for line in cluster.log.read_text().splitlines() if f'"{name} holds' in line]
    return psutil.Process(json.loads(lines[-1])["pid"])


def assert_survives_killing(cluster, name, model, tokens, frozen=False):
    """A running request ends with an error, the whole gang goes, and a new one answers the same."""
    before, gang = cluster.score(model, tokens), cluster.replicas("StageReplica")
    running = cluster.complete(BASE, [5], max_tokens=500, ignore_eos=True, stream=True)
    lines, began = running.iter_lines(), time.monotonic()
    assert next(lines).startswith(b"data: ")
    process_of(cluster, name).send_signal(signal.SIGSTOP if frozen else signal.SIGKILL)
    assert b'"code":"pipeline_down"' in b"".join(lines)
    failed = time.monotonic()
    eventually(lambda: not alive(gang), 60)
    eventually(lambda: cluster.complete(model, tokens).ok, 300, 1)
    print(f"{name}: error in {failed - began:.1f} s, back in {time.monotonic() - began:.0f} s")
    assert failed - began < (45 if frozen else 20)
    assert len(cluster.replicas("StageReplica")) == len(gang)
    after = cluster.score(model, tokens)
    assert max(abs(a - b) for a, b in zip(before[1], after[1], strict=True)) < 1e-4
    cluster.assert_nothing_held()


def failed_start(base, state, *flags, **variables):
    """Returns the last line of a start that must fail before it serves."""
    command = [*map(str, [*COMMAND, "serve", base, "--state-dir", state, "--port", 0, *flags])]
    ended = subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert ended.returncode != 0 and "lorafleet serves" not in ended.stdout
    return ended.stderr.strip().splitlines()[-1]
