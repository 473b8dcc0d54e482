"""When a loader may take the CUDA driver's lock for milliseconds, as page-locking does."""

import threading


class Lulls:
    """A stage that runs ahead needs no driver from one launch until the running step ends."""

    def __init__(self) -> None:
        self._begun = threading.Condition()
        self._ahead = False

    def begin(self, ahead: bool) -> None:
        """With a step queued `ahead`, there is time for one loader. Without, none has to wait."""
        with self._begun:
            self._ahead = ahead
            if ahead:
                self._begun.notify()
            else:
                self._begun.notify_all()

    def wait(self) -> None:
        with self._begun:
            if self._ahead:
                self._begun.wait()
