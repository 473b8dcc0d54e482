"""Carries the replicas' log lines to the launcher's standard error, over a Unix socket.

Ray's own way goes through files, which grow without bound, lose lines on a full disk, and take a
process that polls them.
"""

import contextlib
import logging
import os
import queue
import socketserver
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from lorafleet.cluster.common.logs import RELAY_VARIABLE

log = logging.getLogger(__name__)
_WAITING_LINES = 50_000


class _Relay(socketserver.ThreadingUnixStreamServer):
    """A queue lies between the replicas and the terminal, so a paused terminal stalls no router."""

    daemon_threads = True

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), _Replica)
        self.lines: queue.Queue[bytes | None] = queue.Queue(_WAITING_LINES)
        self.dropped = 0

    def print_lines(self) -> None:
        reported = 0
        while line := self.lines.get():
            with contextlib.suppress(OSError):  # there is nowhere left to report that
                print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            if self.dropped > reported and self.lines.empty():
                count, reported = self.dropped - reported, self.dropped
                log.warning("%d log lines are lost, as nothing read standard error.", count)


class _Replica(socketserver.StreamRequestHandler):
    server: _Relay

    def handle(self) -> None:
        for line in self.rfile:
            try:
                self.server.lines.put_nowait(line)
            except queue.Full:
                self.server.dropped += 1


@contextlib.contextmanager
def relaying_logs(path: Path) -> Iterator[None]:
    """Listens at `path`, where replicas that are started within the block send their lines."""
    with _Relay(path) as relay:
        printer = threading.Thread(target=relay.print_lines, daemon=True)
        printer.start()
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        os.environ[RELAY_VARIABLE] = str(path)
        try:
            yield
        finally:
            del os.environ[RELAY_VARIABLE]
            relay.shutdown()
            with contextlib.suppress(queue.Full):
                relay.lines.put_nowait(None)
            printer.join(5)
