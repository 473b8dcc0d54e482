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
    """This is one job's folder.

    No reservation may leave less than `floor` bytes of disk free, or take the folder past `limit`.
    """

    path: Path
    floor: int = limits.DISK_FLOOR
    limit: int | None = None

    def folder(self, name: str) -> Path:
        (self.path / name).mkdir(exist_ok=True)
        return self.path / name

    def reserve(self, size: int) -> None:
        """Reserves room for `size` bytes beyond what the folder holds now, or raises a Refusal."""
        held = _used(self.path)
        if self.limit is not None and held + size > self.limit:
            raise self.over_limit()
        with _locked(self.path.parent):
            self.check_room(size)
            (self.path / _RESERVED).write_text(str(held + size))

    def check_room(self, size: int) -> None:
        """Raises a Refusal if the disk cannot spare `size` bytes now. It reserves nothing."""
        others = sum(_unused(job) for job in self.path.parent.iterdir() if job != self.path)
        if size > shutil.disk_usage(self.path).free - others - self.floor:
            raise Refusal(
                "no_space",
                f"The adapter needs {size} bytes of disk, which the server cannot spare. "
                "Delete adapters that are not needed, or try again later.",
            )

    def over_limit(self) -> Refusal:
        return Refusal(
            "quota_exceeded",
            f"Under this tenant's quota of bytes, an upload may take {self.limit} bytes while it "
            "is unpacked. Leave out files that are not the adapter's, or ask for more.",
        )


@contextlib.contextmanager
def scratch(
    root: Path, floor: int = limits.DISK_FLOOR, limit: int | None = None
) -> Iterator[Scratch]:
    """Makes a job's folder under `root`, and removes it afterwards.

    The job holds a lock on the folder while it lives, by which `sweep` tells it from a dead one's.
    """
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    with contextlib.ExitStack() as stack:
        with _locked(root):
            path = Path(tempfile.mkdtemp(dir=root))
            stack.enter_context(_locked(path))
        stack.callback(shutil.rmtree, path)
        yield Scratch(path, floor, limit)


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
