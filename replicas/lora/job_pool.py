"""Threads for reading adapters, on which a read that hangs holds up no other tenant.

A thread that is stuck in a read cannot be stopped, so a fixed pool would be used up in time. Here
each job gets a new thread, and a job stops counting against the limits when it is slow or over.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

SLOW_SECONDS = 0.5  # after which a job counts only against its own tenant


@dataclass(eq=False)
class Job:
    """Some work on one adapter. It always runs, and should end at once if it finds itself over."""

    key: str
    work: Callable[["Job"], None]
    deadline: float
    began: float = 0.0
    dropped: bool = False

    @property
    def tenant(self) -> str:
        return self.key.partition("/")[0]

    @property
    def over(self) -> bool:
        """Whether nobody waits for it any more."""
        return self.dropped or time.monotonic() >= self.deadline


class JobPool:
    """Runs `width` jobs at a time, for the tenants that have the fewest running."""

    def __init__(self, name: str, width: int, seconds: float) -> None:
        self._name, self._width, self._seconds = name, width, seconds
        self._waiting: list[Job] = []
        self._running: dict[Job, threading.Thread] = {}
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    @property
    def busy(self) -> bool:
        if not (self._waiting or self._running):
            return False
        with self._lock:
            return any(not job.over for job in (*self._waiting, *self._running))

    @property
    def stuck(self) -> int:
        """How many threads have not come back from a job whose deadline has passed."""
        with self._lock:
            now = time.monotonic()
            return sum(now - job.began >= self._seconds for job in self._running)

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(job)
            self._dispatch()

    def drop(self, key: str | None = None) -> None:
        """Gives up the jobs for one adapter, or all jobs."""
        with self._lock:
            for job in (*self._waiting, *self._running):
                job.dropped |= key in (None, job.key)
            self._dispatch()

    def join(self, seconds: float) -> None:
        """Waits up to this long for the running jobs."""
        until = time.monotonic() + seconds
        with self._lock:
            threads = list(self._running.values())
        for thread in threads:
            thread.join(max(0.0, until - time.monotonic()))

    def _dispatch(self) -> None:
        while self._waiting and (job := self._next()):
            self._waiting.remove(job)
            job.began = time.monotonic()
            thread = threading.Thread(target=self._run, args=(job,), name=self._name, daemon=True)
            self._running[job] = thread
            thread.start()
        if self._waiting and self._timer is None:  # a running job may become slow, or overdue
            self._timer = threading.Timer(SLOW_SECONDS / 2, self._look_again)
            self._timer.daemon = True
            self._timer.start()

    def _next(self) -> Job | None:
        now, live = time.monotonic(), [job for job in self._running if not job.over]
        if over := next((job for job in self._waiting if job.over), None):
            return over
        if sum(now - job.began < SLOW_SECONDS for job in live) >= self._width:
            return None
        counts = Counter(job.tenant for job in live)
        job = min(self._waiting, key=lambda job: counts[job.tenant])
        return job if counts[job.tenant] < self._width else None

    def _look_again(self) -> None:
        with self._lock:
            self._timer = None
            self._dispatch()

    def _run(self, job: Job) -> None:
        try:
            job.work(job)
        finally:
            with self._lock:
                del self._running[job]
                self._dispatch()
