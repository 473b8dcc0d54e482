"""An upload is worked on in a scratch folder, for which room on disk is reserved.

Reservations are files under a common lock, so they hold across all processes of a machine.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal

_RESERVED = "reserved"


@dataclass(frozen=True)
class Scratch:
    """This is one job's folder. No reservation may leave less than `floor` bytes of disk free."""

    path: Path
    floor: int = limits.DISK_FLOOR

    def folder(self, name: str) -> Path:
        (self.path / name).mkdir(exist_ok=True)
        return self.path / name

    def reserve(self, size: int) -> None:
        """Reserves room for `size` bytes beyond what the folder holds now, or raises a Refusal."""
        with _locked(self.path.parent):
            others = sum(_unused(job) for job in self.path.parent.iterdir() if job != self.path)
            room = shutil.disk_usage(self.path).free - others - self.floor
            if size > room:
                raise Refusal(
                    "no_space",
                    f"The adapter needs {size} bytes of disk, which the server cannot spare. "
                    "Delete adapters that are not needed, or try again later.",
                )
            (self.path / _RESERVED).write_text(str(_used(self.path) + size))


@contextlib.contextmanager
def scratch(root: Path, floor: int = limits.DISK_FLOOR) -> Iterator[Scratch]:
    """Makes a job's folder under `root`, and removes it afterwards.

    The job holds a lock on the folder while it lives, by which `sweep` tells it from a dead one's.
    """
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    with contextlib.ExitStack() as stack:
        with _locked(root):
            path = Path(tempfile.mkdtemp(dir=root))
            stack.enter_context(_locked(path))
        stack.callback(shutil.rmtree, path)
        yield Scratch(path, floor)


def sweep(root: Path) -> None:
    """Removes what jobs left behind when their process died."""
    if root.is_dir():
        with _locked(root):
            for job in root.iterdir():
                alive = (BlockingIOError, FileNotFoundError)
                with contextlib.suppress(*alive), _locked(job, wait=False):
                    shutil.rmtree(job)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _used(job: Path) -> int:
    return sum(path.stat().st_size for path in job.glob("*/*"))


def _unused(job: Path) -> int:
    """Returns the bytes that a job has reserved and not yet written."""
    try:
        return max(0, int((job / _RESERVED).read_text() or 0) - _used(job))
    except FileNotFoundError:  # it has reserved nothing, or is finishing
        return 0
