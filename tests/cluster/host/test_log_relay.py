"""How a replica's log lines reach the launcher's standard error."""

import io
import logging
import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from lorafleet.cluster.common.logs import configure_logs
from lorafleet.cluster.config.settings import load_settings
from lorafleet.cluster.host import log_relay
from support.cluster import eventually

log = logging.getLogger("lorafleet.test")


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.reading = threading.Event()

    def write(self, text):
        self.reading.wait()
        return super().write(text)


@pytest.fixture
def relayed(monkeypatch):
    """Returns a function that sets this process up as a replica, and returns the terminal."""
    root = logging.getLogger("lorafleet")
    for name, value in {"handlers": [], "propagate": True, "level": root.level}.items():
        monkeypatch.setattr(root, name, value)
    monkeypatch.setattr(log_relay, "_WAITING_LINES", 100)

    def start(**flags):
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        configure_logs(load_settings({"model": "m"} | flags))
        return terminal

    with tempfile.TemporaryDirectory(dir="/tmp") as run, log_relay.relaying_logs(Path(run, "s")):
        yield start
    for handler in root.handlers:
        handler.close()


def test_a_paused_terminal_holds_no_replica_up_and_lost_lines_are_counted(relayed):
    terminal = relayed()
    for number in range(2000):  # ten times what the socket holds
        log.info("Line %d. %s", number, "é" * 500)
    terminal.reading.set()
    eventually(lambda: "log lines are lost" in terminal.getvalue())
    assert f"Line 0. {'é' * 500} process={os.getpid()}\n" in terminal.getvalue()


def test_a_line_that_the_log_file_cannot_take_goes_to_the_terminal(relayed):
    (terminal := relayed(log_file="/dev/full")).reading.set()
    log.info("Kept.")
    eventually(lambda: "INFO Kept." in terminal.getvalue())
    assert terminal.getvalue().count("\n") == 1
