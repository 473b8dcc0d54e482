"""What one start of the server holds for itself: the state folder, a run folder and the port."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from lorafleet.cluster.dispatch.protocol import limit_silence
from lorafleet.registry.errors import SetupError

_RUN_PREFIX = "lorafleet-"
UNREAD_SECONDS = 30.0  # a client that takes nothing for this long has hung up


@contextlib.contextmanager
def lock_state(folder: Path) -> Iterator[int]:
    """Locks the state folder against a second server, and yields the lock's file descriptor."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise SetupError(f"Cannot use --state-dir {folder}: {error.strerror}.") from error
    try:
        deadline = time.monotonic() + 3  # the Redis of a start that was just killed may linger
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"Another lorafleet uses {folder}. Stop it, or choose another --state-dir."
                    ) from None
                time.sleep(0.1)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def private_run_dir(state: Path) -> Iterator[Path]:
    """Yields a temporary folder for sockets and Ray's files, which `state/run` links to.

    It lies outside the state folder, since a socket's path has room for only 107 bytes.
    """
    link = state / "run"
    if link.is_symlink():  # left by a start that was killed
        if link.resolve().name.startswith(_RUN_PREFIX):
            shutil.rmtree(link.resolve(), ignore_errors=True)
        link.unlink()
    short = len(tempfile.gettempdir()) <= 16
    try:
        folder = Path(tempfile.mkdtemp(prefix=_RUN_PREFIX, dir=None if short else "/tmp"))
        link.symlink_to(folder)
    except OSError as error:
        raise SetupError(f"Cannot make a temporary folder: {error}") from error
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # a dying process may still add a log
        link.unlink()


def bind(host: str, port: int, shared: bool) -> socket.socket:
    """Returns a socket bound to the address. With `shared`, several routers can bind it at once."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    bound = socket.socket(family, kind, socket.IPPROTO_TCP)  # asyncio sets TCP_NODELAY only then
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        limit_silence(bound, UNREAD_SECONDS)  # each connection inherits it
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound


def hold_port(host: str, port: int) -> socket.socket:
    """Checks that the port is free, and returns a socket that holds it until the routers bind it.

    The check binds it unshared, since a shared bind would also succeed beside another server.
    """
    try:
        with bind(host, port, shared=False) as probe:
            port = probe.getsockname()[1]
        holder = bind(host, port, shared=True)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)  # fails another start's probe
    return holder
