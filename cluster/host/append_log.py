"""Looks after the private Redis's append-only log: its end after a power cut, and room to grow.

Redis exits when it cannot append, and will not start on a log that ends in zeros.
"""

import ctypes
import errno
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from lorafleet.registry.errors import SetupError

log = logging.getLogger(__name__)

RESERVE_BYTES = 64 << 20
_FALLOC_FL_KEEP_SIZE = 1
_COMMAND = re.compile(rb"\*(\d{1,9})\r\n(?=\$\d{1,9}\r\n([A-Za-z]+)\r\n)")
_ARGUMENT = re.compile(rb"\$(\d{1,9})\r\n")


class AppendLog:
    """The log in the folder `data`: one file for Redis 6, and a manifest of files from 7 on."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._manifest = data / "appendonlydir" / "appendonly.aof.manifest"

    @property
    def file(self) -> Path:
        """The file that Redis appends to, which changes whenever it compacts the log."""
        if not self._manifest.exists():
            return self._data / "appendonly.aof"
        names = re.findall(rb"^file (\S+) .*type [bi]", self._manifest.read_bytes(), re.MULTILINE)
        return self._manifest.parent / os.fsdecode(names[-1] if names else b"none")

    def room(self, top_up: bool) -> tuple[int, int]:
        """Returns the bytes that are reserved for the log, and those free for it on its disk.

        The reserve is blocks allocated beyond the file's end. Unlike a file that we would delete
        in need, no other program can take them. Where they cannot be had, the reserve is 0.
        """
        free = shutil.disk_usage(self._data).free
        try:
            with self.file.open("r+b") as file:
                lacking = min(RESERVE_BYTES - (held := _reserved(file.fileno())), free)
                if top_up and lacking and held < 0.9 * RESERVE_BYTES:
                    if _allocate(file.fileno(), held + lacking) in (errno.ENOSPC, errno.EDQUOT):
                        return _reserved(file.fileno()), 0
                    return _reserved(file.fileno()), shutil.disk_usage(self._data).free
                return held, free
        except FileNotFoundError:  # Redis has yet to make it, or has just replaced it
            return 0, free

    def mend(self, server: str) -> None:
        """Moves an unfinished last write to a file of its own, and refuses any other damage.

        Redis syncs a write before it answers, so an unfinished one was never acknowledged.
        `server` is the path of redis-server, which must not be running on this log.
        """
        if (end := self._sound_up_to(server)) is None:
            return
        with (path := self.file).open("r+b") as file:
            file.seek(end)
            if not (tail := file.read()):
                return
            if not _is_one_write(tail):
                raise SetupError(
                    f"The catalogue's log {path} is damaged after byte {end}, and later changes "
                    "follow the damage, so nothing was cut. Restore a backup into a new "
                    f"--state-dir. Or, to give up the last {len(tail)} bytes of changes, copy "
                    f"{self._data.parent} and then run: truncate -s {end} {path}"
                )
            file.truncate(end + len(tail))  # frees the reserve, for the copy on a full disk
            aside = self._data / f"cut-{time.strftime('%Y%m%d-%H%M%S')}-at-{end}.aof"
            with aside.open("ab") as copy:
                copy.write(tail)
                copy.flush()
                os.fsync(copy.fileno())
            file.truncate(end)
            os.fsync(file.fileno())
        log.warning(
            "The catalogue's log %s ended in %d bytes that are no whole write, as after a power "
            "cut. They are cut off, and kept in %s.",
            *(path, len(tail), aside),
        )

    def _sound_up_to(self, server: str) -> int | None:
        """Asks Redis's own checker. None leaves the verdict to Redis, which will cut nothing."""
        if not self.file.exists():
            return None
        if in_parts := self._manifest.exists():
            version = subprocess.run([server, "--version"], capture_output=True).stdout
            if re.search(rb" v=[1-6]\.", version):  # it would start with an empty catalogue
                raise SetupError(
                    f"{self._data} was written by Redis 7 or later, which {server} is too old to "
                    "read. Put a newer redis-server on PATH."
                )
        # The server is its own checker when it is called by that name, so none need be installed.
        command = ["redis-check-aof", str(self._manifest if in_parts else self.file)]
        said = subprocess.run(command, executable=server, capture_output=True).stdout
        verdicts = re.findall(rb"AOF analyzed: (?:filename=(.*), )?size=\d+, ok_up_to=(\d+)", said)
        name, end = verdicts[-1] if verdicts else (b"", None)
        if end is None or (in_parts and os.fsdecode(name) != self.file.name):
            return None
        return int(end)


def _is_one_write(tail: bytes) -> bool:
    """Says whether this is at most one command or transaction, with none after where it breaks."""
    at = 0
    while command := _COMMAND.match(tail, at):
        name, end = command[2].upper(), command.end()
        if name == b"EXEC" or (name == b"MULTI") != (at == 0):
            # A lone command is the last write if nothing follows. So is a transaction's end.
            alone = at == 0 or name == b"EXEC"
            return alone and not _COMMAND.search(tail, end)
        for _ in range(int(command[1])):
            argument = _ARGUMENT.match(tail, end)
            end = argument.end() + int(argument[1]) + 2 if argument else 0
            if not argument or tail[end - 2 : end] != b"\r\n":
                return not _COMMAND.search(tail, command.end())
        at = end
    return not _COMMAND.search(tail, at)


def _reserved(descriptor: int) -> int:
    status = os.fstat(descriptor)
    return max(0, status.st_blocks * 512 - status.st_size)


def _allocate(descriptor: int, size: int) -> int:
    """Allocates `size` bytes beyond a file's end without making it longer. Returns an errno."""
    if sys.platform != "linux":
        return errno.EOPNOTSUPP
    place = ctypes.c_int64(os.fstat(descriptor).st_size), ctypes.c_int64(size)
    failed = ctypes.CDLL(None, use_errno=True).fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, *place)
    return ctypes.get_errno() if failed else 0
