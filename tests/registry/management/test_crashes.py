"""A registration, and a collection, whose process dies before each thing that it does."""

import asyncio
import errno
import itertools
import os
import shutil
import traceback

import pytest
from redis.asyncio.connection import AbstractConnection

from lorafleet.registry.management import maintenance
from lorafleet.registry.management.service import Registry
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.change_feed import audit_trail
from lorafleet.registry.storage.record_patch import RecordPatch
from lorafleet.registry.uploads.scratch import Scratch
from support.history import Name
from support.shelf import assert_in_step, plan_files, register

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
DIED, FINISHED = 9, 0
WRITES = (b"SET", b"ZADD", b"HSET", b"EXEC", b"EVAL", b"EVALSHA")


def die_at(step, across_disks):
    """Steps are syncs, copies, renames, removals and writes to Redis. A dying copy is cut."""
    steps, replace, send = itertools.count(), os.replace, AbstractConnection.send_packed_command

    def guarded(function, last_words=lambda *arguments: None):
        def call(*arguments, **options):
            if next(steps) == step:
                last_words(*arguments)
                os._exit(DIED)
            return function(*arguments, **options)

        return call

    def rename(source, target):
        if across_disks and source.suffix != ".partial":
            raise OSError(errno.EXDEV, "another disk")
        guarded(replace)(source, target)

    def command(connection, packed, *arguments, **options):
        writes = any(b"\r\n%s\r\n" % word in b"".join(packed) for word in WRITES)
        return (guarded(send) if writes else send)(connection, packed, *arguments, **options)

    os.replace, AbstractConnection.send_packed_command = rename, command
    os.fsync, os.remove, os.rmdir = map(guarded, (os.fsync, os.remove, os.rmdir))
    shutil.copyfile = guarded(shutil.copyfile, lambda _, target: target.write_bytes(b"cut"))


async def dies(registry, redis, step, work, across_disks=False):
    """Runs work(registry) in a child process. False if that finished before its step came."""

    def child():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            own = Catalogue(redis.url), registry.store, registry.scratch_root
            die_at(step, across_disks)
            asyncio.run(work(Registry(registry.deployment, *own)))
            os._exit(FINISHED)
        finally:
            traceback.print_exc()
            os._exit(1)

    status = await asyncio.to_thread(child)
    assert status in (DIED, FINISHED)
    for lock in redis.client.keys("lorafleet:lock:*"):
        assert redis.client.pttl(lock) > 0
        redis.client.delete(lock)  # as it would lapse, without the wait
    return status == DIED


async def state_of(registry, name):
    record = await registry.catalogue.record("default", name)
    versions = tuple((number, version.digest) for number, version in record.versions.items())
    return Name(record.last_version, versions, record.current, record.keep_versions)


@pytest.mark.parametrize(
    ("earlier", "across_disks", "stride"),
    [
        ("other content", False, 5),
        *(
            pytest.param(earlier, across_disks, 1, marks=pytest.mark.long)
            for earlier in ("nothing", "other content", "the same content")
            for across_disks in (False, True)
        ),
    ],
)
async def test_crash_in_a_registration(registry, redis, files, earlier, across_disks, stride):
    committed = []
    for step in itertools.count(0, stride):
        name = f"step-{step}"
        if earlier != "nothing":
            await register(registry, name, files(1))
            await register(registry, name, files(2), activate=False)
        if earlier == "other content":  # the commit then prunes as well
            await registry.amend("default", name, RecordPatch(keep_versions=2), "operator")
        upload = files(2 if earlier == "the same content" else 3)
        before = await state_of(registry, name)
        trail = await audit_trail(registry.catalogue.redis, "default", None, 1000)
        async with registry.workspace() as space:
            plan = plan_files(registry, upload, space)

            def work(own, name=name, plan=plan, path=space.path):
                return own.register("default", name, plan, Scratch(path))

            died = await dies(registry, redis, step, work, across_disks)
        after, _ = before.step("upload", plan.digest)
        found = await state_of(registry, name)
        assert found in (before, after)
        committed.append(found == after)
        entries = await audit_trail(registry.catalogue.redis, "default", None, 1000)
        assert len(entries) == len(trail) + committed[-1]
        await assert_in_step(registry)

        again = await register(registry, name, upload)
        told = (201 if again.created else 200, again.version)
        assert (await state_of(registry, name), told) == found.step("upload", plan.digest)
        await registry.delete("default", name, None, "operator")
        await assert_in_step(registry)
        if not died:
            break
    print(f"{len(committed) - 1} crashes, {sum(committed) - 1} of them after the commit")
    assert committed == sorted(committed) and committed[-1]
    assert committed.count(False) * stride > 20 and (stride > 1 or sum(committed) > 1)


@pytest.mark.long
async def test_crash_at_each_step_of_a_collection(registry, redis, files):
    await register(registry, "kept", files(1))
    for step in itertools.count():
        await register(registry, "gone", files(2))
        await registry.delete("default", "gone", None, "operator")
        died = await dies(registry, redis, step, lambda own: maintenance.collect(own, grace=0))
        if step % 2:  # the same content comes back onto what is left of it
            await register(registry, "gone", files(2))
        await assert_in_step(registry)
        if not died:
            break
    assert step > 8
