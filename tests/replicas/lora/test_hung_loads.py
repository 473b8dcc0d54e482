"""Reads and writes that hang, in a real engine: they fail their own requests and nothing else."""

import math
import threading

import pytest
from msgspec.structs import replace

from lorafleet.replicas.lora import loader
from lorafleet.replicas.lora.job_pool import Job, JobPool
from lorafleet.replicas.lora.slot_pool import SlotPool
from support import oracle
from support.cluster import eventually
from support.models import deploy, prompt
from support.pipeline import Pipeline

PROMPT = prompt(9)


@pytest.fixture
def hang(monkeypatch):
    """Reads of the tenant `hung` stop, on the stage with the last layer, until this is set."""
    go_on, read = threading.Event(), loader.read_share
    go_on.reads = []

    def read_share(store, deployment, layers, key, readers):
        if key.startswith("hung/") and layers == deployment.stage_layers[-1]:
            go_on.reads.append(key)
            go_on.wait(120)
        return read(store, deployment, layers, key, readers)

    monkeypatch.setattr(loader, "read_share", read_share)
    yield go_on
    go_on.set()


def assert_as_peft(answer, base, folder):
    peft = oracle.load_oracle(base, folder)
    oracle.assert_equals_oracle(peft, PROMPT, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("stages", [pytest.param(1, marks=pytest.mark.long), 2])
def test_late_load_does_not_write_into_the_slot_that_it_lost(model, adapter, hang, stages):
    base = model("llama")
    folders = [adapter(base, seed=seed) for seed in (1, 2)]
    with Pipeline(deploy(base, stages=stages), max_loras=1, lora_load_timeout=1.5) as pipeline:
        late, other = pipeline.add(folders[0], "hung"), pipeline.add(folders[1])
        failure = pipeline.ask(PROMPT, late, tenant="hung").failure
        assert failure.code == "adapter_unavailable"
        assert f"stage {stages - 1} timed out after 1.5 s" in failure.message
        before = pipeline.ask(PROMPT, other)
        hang.set()
        eventually(lambda: not pipeline.workers[-1].stage.loader._loads._running)
        assert pipeline.ask(PROMPT, other) == before
        assert pipeline.workers[-1].stage.loader.cache.keys() == [other.key]
        retried = pipeline.ask(PROMPT, late, tenant="hung")
    assert_as_peft(before, base, folders[1])
    assert_as_peft(retried, base, folders[0])


def test_one_tenants_hung_reads_leave_threads_for_the_others(model, adapter, hang):
    base = model("llama")
    with Pipeline(deploy(base), max_loras=24) as pipeline:
        ref = pipeline.add(folder := adapter(base))
        for i in range(20):
            pipeline.submit(PROMPT, replace(ref, key=f"hung/{i}"), "hung")
        eventually(lambda: len(hang.reads) == 4)
        answer = pipeline.ask(PROMPT, ref)
        assert (len(hang.reads), pipeline.engine.scheduler.counters().waiting) == (4, 20)
        hang.set()
    assert_as_peft(answer, base, folder)


def test_stage_is_unhealthy_once_too_many_reads_hang(model, adapter, hang, monkeypatch):
    base = model("llama")
    monkeypatch.setattr(loader, "MOST_STUCK", 3)
    with Pipeline(deploy(base), lora_load_timeout=0.2) as pipeline:
        ref = pipeline.add(adapter(base), "hung")
        while len(hang.reads) < 3:
            pipeline.engine.check_health()
            assert pipeline.ask(PROMPT, ref).failure.code == "adapter_unavailable"
        eventually(lambda: "3 reads that never ended" in complaint(pipeline.engine))
        hang.set()
        eventually(lambda: not complaint(pipeline.engine))


def test_write_that_hangs_fails_the_health_check_and_bars_the_slot(model, adapter, monkeypatch):
    base, go_on, fill, writes = model("llama"), threading.Event(), SlotPool.fill, []

    def slow_fill(pool, slot, *more):
        writes.append(slot)
        go_on.wait(120)
        return fill(pool, slot, *more)

    monkeypatch.setattr(SlotPool, "fill", slow_fill)
    with Pipeline(deploy(base), max_loras=1, lora_load_timeout=1) as pipeline:
        folders = [adapter(base, seed=seed) for seed in (1, 2)]
        refs = [pipeline.add(folder) for folder in folders]
        for ref in refs:
            assert pipeline.ask(PROMPT, ref).failure.code == "adapter_unavailable"
        assert writes == [1]
        assert "has been writing slot 1" in complaint(pipeline.engine)
        go_on.set()
        assert_as_peft(pipeline.ask(PROMPT, refs[1]), base, folders[1])


def test_read_ahead_does_not_bring_back_an_adapter_that_was_deleted(model, adapter, hang):
    with Pipeline(deploy(base := model("llama"))) as pipeline:
        own, ref = pipeline.engine.stage.loader, pipeline.add(adapter(base), "hung")
        own.fetch(ref.key)
        eventually(lambda: hang.reads)
        own.forget(ref.key)
        assert not own.busy
        hang.set()
        eventually(lambda: not own._fetches._running)
        assert own.cache.keys() == []


def test_a_thread_takes_one_job_after_another_and_ends_with_its_pool():
    pool, threads = JobPool("loader", 4, 60), []
    for _ in range(3):
        pool.submit(Job("t/a", lambda job: threads.append(threading.current_thread()), math.inf))
        eventually(lambda: not pool.busy)
    assert threads == [threads[0]] * 3
    pool.join(10)
    eventually(lambda: not threads[0].is_alive())


def complaint(worker):
    try:
        worker.check_health()
    except RuntimeError as error:
        return str(error)
    return ""
