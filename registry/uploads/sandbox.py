"""A sandbox is a child process for work on tenants' input, under limits of time and memory.

Only JSON comes back from it. If the input makes it hang or crash, it is killed and replaced.
"""

import asyncio
import contextlib
import errno
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import msgspec
import psutil

from lorafleet.registry.errors import Refusal, SetupError

_T = TypeVar("_T")
_START_SECONDS = 120.0  # importing a job's modules is not the job's fault
_ANSWER_SECONDS = 1.0  # for an idle child; replacing one that was only slow does no harm


class Sandbox:
    """A sandbox runs one call at a time, in a process that starts on first use.

    `fork` saves the child its imports, and suits only a short-lived program.
    """

    def __init__(self, fork: bool = False) -> None:
        self._fork = fork
        self._child: tuple[Connection, Callable[[], object], Callable[[], object]] | None = None

    def call(
        self,
        returns: type[_T],
        function: Callable[..., _T],
        *arguments: object,
        what: str,
        seconds: float,
        memory: int,
    ) -> _T:
        """Returns `function(*arguments)` from the child, or raises a Refusal that names `what`.

        `memory` is what the call may take beyond what the process holds already.
        """
        if self._child and not _answers(self._child[0]):
            self.close()
        try:
            connection = self._begin(function, arguments, memory)
        except (EOFError, ConnectionError):  # it was killed before the call began
            connection = self._begin(function, arguments, memory)
        kind, value = self._outcome(connection, seconds)
        if kind == "result":
            return msgspec.convert(value, returns, str_keys=True)
        if kind == "refusal":
            raise Refusal(*value)
        self.close()
        raise {
            "time": Refusal("too_large", f"{what} took more than {seconds:.0f} s."),
            "memory": Refusal("too_large", f"{what} needs more than {memory >> 20} MiB of memory."),
            "disk": Refusal("no_space", "The server's disk is full. Try again later."),
            "died": Refusal("invalid_adapter", f"{what} crashed the reader: a file is damaged."),
            "setup": SetupError(value),
        }.get(kind, RuntimeError(f"{what} failed:\n{value}"))

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            connection, kill, wait = child
            kill()
            wait()
            connection.close()

    def _begin(self, *job: object) -> Connection:
        """Hands a call to the child, and waits until that has imported what the call needs."""
        self._child = self._child or self._start()
        connection = self._child[0]
        try:
            connection.send(job)
            if not connection.poll(_START_SECONDS):
                raise RuntimeError("The sandbox process did not start.")
            connection.recv_bytes()
        except BaseException:
            self.close()
            raise
        return connection

    def _outcome(self, connection: Connection, seconds: float) -> tuple[str, Any]:
        try:
            if not connection.poll(seconds):
                return "time", None
            kind, value = json.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return "died", None
        return kind, value

    def _start(self) -> tuple[Connection, Callable[[], object], Callable[[], object]]:
        """Starts the child, and returns its pipe and the functions that kill it and wait for it."""
        ours, theirs = Pipe()
        with theirs:
            if not self._fork:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                )
                return ours, process.kill, process.wait
            if (pid := os.fork()) == 0:
                try:
                    ours.close()
                    if torch := sys.modules.get("torch"):
                        torch.set_num_threads(1)  # the parent's thread pool did not come along
                    _serve(theirs)
                finally:
                    os._exit(0)
            return ours, lambda: os.kill(pid, signal.SIGKILL), lambda: os.waitpid(pid, 0)


class SandboxPool:
    """A pool lends a few sandboxes to an event loop. The last used goes first, so few start."""

    def __init__(self, size: int) -> None:
        self._all = [Sandbox() for _ in range(size)]
        self._idle: queue.LifoQueue[Sandbox] = queue.LifoQueue()
        for sandbox in self._all:
            self._idle.put(sandbox)
        self._threads = ThreadPoolExecutor(size, "sandbox")

    async def run(self, job: Callable[..., _T], *arguments: object) -> _T:
        """Calls `job(sandbox, *arguments)` in a thread, once a sandbox is free."""

        def with_sandbox() -> _T:
            sandbox = self._idle.get()
            try:
                return job(sandbox, *arguments)
            finally:
                self._idle.put(sandbox)

        return await asyncio.get_running_loop().run_in_executor(self._threads, with_sandbox)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for sandbox in self._all:
            sandbox.close()


def _answers(connection: Connection) -> bool:
    """Says whether an idle child is still there. It may have been killed, or be frozen."""
    try:
        connection.send(None)
        return connection.poll(_ANSWER_SECONDS) and connection.recv_bytes() == b""
    except (EOFError, ConnectionError):
        return False


def _serve(connection: Connection) -> None:
    """Runs the parent's calls, in the child. An empty message says that a call has begun."""
    os.nice(10)  # generation comes first
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            job = connection.recv()
            connection.send_bytes(b"")
            if job:  # or else the parent only asks whether it is there
                connection.send_bytes(json.dumps(_run(*job)).encode())
            del job


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run(function: Callable[..., object], arguments: tuple[object, ...], memory: int) -> object:
    before = resource.getrlimit(resource.RLIMIT_DATA)
    allowed = getattr(psutil.Process().memory_info(), "data", 0) + memory
    if before[0] == resource.RLIM_INFINITY or allowed < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, before[1]))
    try:
        return "result", msgspec.to_builtins(function(*arguments))
    except Refusal as refusal:
        return "refusal", (refusal.code, refusal.message)
    except SetupError as error:
        return "setup", str(error)
    except Exception as error:  # noqa: BLE001 (the parent raises it)
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            return "memory", None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return "disk", None
        return "error", traceback.format_exc()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
