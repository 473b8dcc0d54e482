"""Gathers what Ray says into one bounded file, which outlives Ray's own temporary folder."""

import logging
import logging.handlers
import os
import re
import threading
from pathlib import Path
from typing import Any

from lorafleet.registry.errors import SetupError

log = logging.getLogger(__name__)

MOST_BYTES = 2 << 20  # of this file and of each of Ray's, with one older copy beside it
# What Ray's processes print, as against their routine logs.
_PRINTED = re.compile(r"worker-.*-(\d+)\.(?:out|err)|(.*)\.err")
_MARKER = re.compile(r":(job_id|actor_name|task_name|task_attempt_\w+):")


class RayLog(logging.handlers.RotatingFileHandler):
    """The file for Ray's messages. `news` is the first unusual line since it was last cleared."""

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path, "a", MOST_BYTES, 1, "utf-8", errors="backslashreplace")
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}.") from error
        self.path = path
        self.news: str | None = None
        self._failed = False
        self._read: dict[str, int] = {}
        self._collecting = threading.Lock()

    def add(self, source: str, text: str) -> None:
        self.handle(logging.makeLogRecord({"name": source, "msg": text}))

    def format(self, record: logging.LogRecord) -> str:
        text = logging.Formatter("%(asctime)s (%(name)s) %(message)s").format(record)
        if record.levelno != logging.INFO:
            self.news = self.news or record.getMessage().strip().partition("\n")[0]
        return text

    def handleError(self, record: logging.LogRecord) -> None:
        """Says once that the file cannot be written, where logging would print a traceback."""
        if not self._failed:
            log.warning("Some of Ray's messages could not be written to %s.", self.path)
        self._failed = True

    def close(self) -> None:
        try:
            super().close()
        except OSError:  # what it still had to write
            self.handleError(logging.makeLogRecord({}))

    def take_over(self) -> None:
        """Diverts here what Ray, once imported, would print in this process.

        Only what replicas print, which comes this way from a Ray that is not ours, goes on to
        the terminal.
        """
        from ray._private import worker

        def divert(record: logging.LogRecord) -> bool:
            self.handle(record)
            return False

        def print_batch(batch: dict[str, Any], ignore_prefix: bool) -> None:
            if (batch.get("actor_name") or "").startswith("ServeReplica"):
                to_terminal(batch, ignore_prefix)
            elif batch["lines"]:
                self.add(str(batch.get("actor_name") or batch["pid"]), "\n".join(batch["lines"]))

        logging.getLogger("ray").handlers[:] = [self]
        logging.getLogger("ray.serve").addFilter(divert)  # Serve keeps replacing its handlers
        to_terminal, worker.print_to_stdstream = worker.print_to_stdstream, print_batch  # type: ignore[assignment]

    def collect(self, folder: Path) -> None:
        """Copies in what the processes of a private Ray have printed to their files in `folder`.

        Ray does not rotate those files, so one that has been copied is emptied when it is large.
        """
        with self._collecting:
            for entry in os.scandir(folder) if folder.is_dir() else ():
                if found := _PRINTED.fullmatch(entry.name):
                    self._copy(entry.path, found[2] or f"process {found[1]}")

    def _copy(self, path: str, source: str) -> None:
        if (size := os.stat(path).st_size) == (start := self._read.get(path, 0)):
            return
        with open(path, "r+b") as file:
            file.seek(start if start < size else 0)
            text = file.read().decode(errors="replace")
            self._read[path] = file.truncate(0) if size > MOST_BYTES else file.tell()
        for line in text.splitlines():
            if line.strip() and not _MARKER.match(line):
                self.add(source, line)
