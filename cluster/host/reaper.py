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


class _Family:
    """The launcher and its descendants, noted while their parents still show whose they are."""

    def __init__(self, launcher: psutil.Process) -> None:
        self.members = {launcher.pid: launcher}
        self._seen: set[int] = set()

    def update(self) -> None:
        """Looks only at processes that are new, since reading them all costs 2% of a core."""
        pids, parents = set(psutil.pids()), {}
        for pid in pids - self._seen:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                parents[process] = process.ppid()
        while children := [child for child, parent in parents.items() if parent in self.members]:
            for child in children:
                self.members[child.pid] = child
                del parents[child]
        self.members = {pid: member for pid, member in self.members.items() if pid in pids}
        self._seen = pids


def _watch(launcher: psutil.Process) -> None:
    """Keeps a list of the launcher's descendants until standard input closes, then kills them."""
    family = _Family(launcher)
    family.update()
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        family.update()
    family.update()
    for process in {*family.members.values()} - {launcher, psutil.Process()}:
        with contextlib.suppress(psutil.NoSuchProcess):  # also if its id is another's by now
            process.kill()


if __name__ == "__main__":
    _watch(psutil.Process(int(sys.argv[1])))
