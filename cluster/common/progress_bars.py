"""Draws progress bars on standard error, and only if that is a terminal."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def bars(*figures: progress.ProgressColumn) -> Iterator[progress.Progress]:
    """Yields a display with these extra columns. Meanwhile, log lines appear above its bars."""
    shown = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *figures,
        progress.TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )
    stream = sys.stderr
    handlers = [
        handler
        for name in ("", "lorafleet", "ray", "ray.serve")
        for handler in logging.getLogger(name).handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is stream
    ]
    with shown:
        for handler in handlers:
            handler.setStream(sys.stderr)
        try:
            yield shown
        finally:
            for handler in handlers:
                handler.setStream(stream)


def byte_bars() -> contextlib.AbstractContextManager[progress.Progress]:
    return bars(progress.DownloadColumn(), progress.TransferSpeedColumn())


@contextlib.contextmanager
def polling(look: Callable[[], object], seconds: float = 0.2) -> Iterator[None]:
    """Calls `look` from a thread, for work that cannot itself say how far it is."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            look()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
