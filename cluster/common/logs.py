"""Formats lorafleet's own log lines and says where they go, in the launcher and every replica."""

import json
import logging
import os
import socket
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import SetupError

# Holds the path of a socket, if the launcher takes the lines of the replicas there.
RELAY_VARIABLE = "_LORAFLEET_LOG_RELAY"
# What is known of the HTTP request being served. Every line logged on its behalf carries this.
request_facts: ContextVar[dict[str, Any] | None] = ContextVar("request_facts", default=None)


def note(**facts: Any) -> None:
    """Adds facts to the present request's log lines. Never pass a prompt, a reply or an API key."""
    if (known := request_facts.get()) is not None:
        known.update((name, value) for name, value in facts.items() if value is not None)


class _Text(logging.Formatter):
    def __init__(self, ending: str) -> None:
        super().__init__()
        self._ending = ending

    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = "".join(f" {name}={value!r}" for name, value in (request_facts.get() or {}).items())
        return f"{self.formatTime(record)} {record.levelname} {record.message}{facts}{self._ending}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | (request_facts.get() or {}))


class _File(logging.Handler):
    """Appends to --log-file. A line that it does not take, as on a full disk, goes to `other`."""

    def __init__(self, path: Path, other: logging.Handler) -> None:
        try:
            self._file, self._other = path.open("ab", buffering=0), other
        except OSError as error:
            raise SetupError(f"Cannot write --log-file {path}: {error.strerror}.") from error
        super().__init__()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
            written = self._file.write(line) == len(line)
        except (OSError, TypeError, ValueError):  # `other` reports a line that cannot be formatted
            written = False
        if not written:
            self._other.handle(record)

    def close(self) -> None:
        self._file.close()
        super().close()


def _relay(path: str) -> TextIO:
    with socket.socket(socket.AF_UNIX) as connection:  # it stays open for as long as its file
        connection.connect(path)
        return connection.makefile("w", encoding="utf-8", errors="backslashreplace")


def configure_logs(settings: Settings | None = None) -> None:
    """Sets up the `lorafleet` logger, once in a process. Other libraries' loggers are untouched."""
    log = logging.getLogger("lorafleet")
    if not log.handlers:
        relay, as_json = os.environ.get(RELAY_VARIABLE), settings and settings.log_format == "json"
        formatter = _Json() if as_json else _Text(f" process={os.getpid()}" if relay else "")
        handler: logging.Handler = logging.StreamHandler(_relay(relay) if relay else None)
        handler.setFormatter(formatter)
        if settings and settings.log_file:
            handler = _File(settings.log_file, handler)
            handler.setFormatter(formatter)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
