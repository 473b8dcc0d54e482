"""Programs that are not Python's to install, run on loopback for the length of a test."""

import contextlib
import os
import shutil
import socket
import subprocess

import psutil
import pytest


def need(*programs):
    """Skips without them, except in CI, which has installed them."""
    if missing := [name for name in programs if not shutil.which(name)]:
        reason = f"needs {', '.join(missing)} on PATH; .ci/run shows how to install them"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kill_family(process):
    if process.poll() is None:
        for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextlib.contextmanager
def background(command, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=output, **options)
    try:
        yield process
    except BaseException:
        print(f"{log}:\n{log.read_text()[-3000:]}")
        raise
    finally:
        kill_family(process)


def listening(process):
    """The addresses on which it accepts connections."""
    sockets = psutil.Process(process.pid).net_connections()
    return {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
