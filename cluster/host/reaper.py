"""The reaper is a process that kills the launcher's descendants once the launcher is gone.

It works even if the launcher was killed. Left alone, some of Ray's agents take a minute to notice.
"""

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def reaped() -> Iterator[None]:
    """Runs the reaper beside this process. When the block ends, no descendant is left."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield  # leaving closes its input, as dying would, and waits for it


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    """Returns those of the processes that still run, and all their descendants."""
    found = {process for process in processes if process.is_running()}  # also if its id was reused
    pids = {process.pid for process in found}
    for process in list(found):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.ppid() not in pids:
                found.update(process.children(recursive=True))
    return found


def _watch(launcher: psutil.Process) -> None:
    """Keeps a list of the launcher's descendants until standard input closes, then kills them."""
    family = _with_descendants({launcher})
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        family = _with_descendants(family)  # orphans can no longer be found from the launcher
    for process in _with_descendants(family) - {launcher, psutil.Process()}:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _watch(psutil.Process(int(sys.argv[1])))
