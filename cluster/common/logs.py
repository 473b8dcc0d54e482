"""Formats lorafleet's own log lines and says where they go, in the launcher and every replica."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import SetupError

# What is known of the HTTP request being served. Every line logged on its behalf carries this.
request_facts: ContextVar[dict[str, Any] | None] = ContextVar("request_facts", default=None)


def note(**facts: Any) -> None:
    """Adds facts to the present request's log lines. Never pass a prompt, a reply or an API key."""
    if (known := request_facts.get()) is not None:
        known.update((name, value) for name, value in facts.items() if value is not None)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = "".join(f" {name}={value!r}" for name, value in (request_facts.get() or {}).items())
        return f"{self.formatTime(record)} {record.levelname} {record.message}{facts}"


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


def _handler(file: Path | None) -> logging.Handler:
    try:
        return logging.FileHandler(file, encoding="utf-8") if file else logging.StreamHandler()
    except OSError as error:
        raise SetupError(f"Cannot write --log-file {file}: {error.strerror}.") from error


def configure_logs(settings: Settings | None = None) -> None:
    """Sets up the `lorafleet` logger, once in a process. Other libraries' loggers are untouched."""
    log = logging.getLogger("lorafleet")
    if not log.handlers:
        handler = _handler(settings.log_file if settings else None)
        handler.setFormatter(_Json() if settings and settings.log_format == "json" else _Text())
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
