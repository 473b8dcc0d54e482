"""A small real disk, and another program that fills it."""

import contextlib
import errno
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest


@contextlib.contextmanager
def tmpfs(mebibytes):
    """Its path is short enough for Ray's folder. The test is skipped if it cannot be mounted."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as folder:
        if not shutil.which("mount"):
            pytest.skip("needs the mount command, for a tmpfs")
        command = ["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs", folder]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            pytest.skip(f"needs the right to mount a tmpfs: {done.stderr.strip()}")
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def filled(disk):
    """Takes every free byte, and goes on taking whatever becomes free."""
    done = threading.Event()

    def fill():
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC

    def keep_filling():
        while not done.wait(0.01):
            fill()

    with (disk / "filler").open("wb", buffering=0) as file:
        fill()
        thread = threading.Thread(target=keep_filling)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            (disk / "filler").unlink()
