"""The sandbox's limits, and room on disk."""

import contextlib
import os
import shutil
import signal
import time

import pytest

from lorafleet.registry.errors import Refusal
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.uploads.sandbox import Sandbox
from lorafleet.registry.uploads.scratch import scratch, sweep


@pytest.mark.parametrize(
    ("job", "code", "word"),
    [
        ((time.sleep, 30), "too_large", "more than 1 s"),
        ((bytearray, 1 << 30), "too_large", "64 MiB"),
        ((os._exit, 3), "invalid_adapter", "crashed"),
    ],
)
def test_job_past_a_limit_is_refused_and_the_next_one_runs(job, code, word):
    bounds = {"what": "It", "seconds": 1, "memory": 64 << 20}
    with contextlib.closing(Sandbox()) as sandbox:
        first = sandbox.call(int, os.getpid, **bounds)
        with pytest.raises(Refusal, match=word) as caught:
            sandbox.call(int, *job, **bounds)
        assert caught.value.code == code
        assert sandbox.call(int, os.getpid, **bounds) not in (first, os.getpid())


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_idle_sandbox_that_is_frozen_or_killed_is_replaced_at_once(fate):
    bounds = {"what": "It", "seconds": 20, "memory": 64 << 20}
    with contextlib.closing(Sandbox()) as sandbox:
        first = sandbox.call(int, os.getpid, **bounds)
        os.kill(first, fate)
        began = time.monotonic()
        assert sandbox.call(int, len, bytes(4 << 20), **bounds) == 4 << 20  # more than a pipe holds
        assert time.monotonic() - began < 20
        assert sandbox.call(int, os.getpid, **bounds) != first


def test_reservations_add_up_and_spare_the_floor(tmp_path):
    gib = 1 << 30
    floor = shutil.disk_usage(tmp_path).free - 3 * gib
    with scratch(tmp_path, floor) as second:
        with scratch(tmp_path, floor) as first:
            first.reserve(2 * gib)
            with pytest.raises(Refusal) as caught:
                second.reserve(2 * gib)
            assert caught.value.status == 507
        second.reserve(2 * gib)


def test_sweep_removes_only_what_no_job_holds(tmp_path):
    (tmp_path / "left" / "parts").mkdir(parents=True)
    with scratch(tmp_path) as living:
        sweep(tmp_path)
        assert list(tmp_path.iterdir()) == [living.path]
    assert not list(tmp_path.iterdir())


def test_packing_stops_at_the_floor(plain, deployment, tmp_path):
    floor = shutil.disk_usage(tmp_path).free + (1 << 30)
    with (
        scratch(tmp_path / "scratch", floor) as space,
        pytest.raises(Refusal, match="cannot spare"),
    ):
        make_plan(plain, deployment, space.folder("packed"), space.reserve)
