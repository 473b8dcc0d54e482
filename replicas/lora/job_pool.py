"""Threads for reading adapters, on which a read that hangs holds up no other tenant.

A thread that is stuck in a read cannot be stopped, so a fixed pool would be used up in time. Here
a job that finds no thread idle gets a new one, and stops counting against the limits when it is
slow or over.
"""

import queue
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
        self._running: set[Job] = set()
        self._handed: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None ends a thread
        self._idle, self._most_idle = 0, width  # threads
        self._lock = threading.Condition(threading.Lock())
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
        """Waits up to this long for the running jobs, and keeps no thread from now on."""
        with self._lock:
            for _ in range(self._idle):
                self._handed.put(None)
            self._idle = self._most_idle = 0
            self._lock.wait_for(lambda: not self._running, seconds)

    def _dispatch(self) -> None:
        while self._waiting and (job := self._next()):
            self._waiting.remove(job)
            job.began = time.monotonic()
            self._running.add(job)
            self._handed.put(job)
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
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

    def _serve(self) -> None:
        while self._run(self._handed.get()):
            pass

    def _run(self, job: Job | None) -> bool:
        """Returns whether this thread is to take another job."""
        if job is None:
            return False
        stays = False
        try:
            job.work(job)
            stays = True
        finally:
            with self._lock:
                self._running.remove(job)
                stays &= self._idle < self._most_idle
                self._idle += stays
                self._dispatch()
                self._lock.notify_all()
        return stays
