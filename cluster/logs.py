"""Where lorafleet's own log lines go, in the launcher and in every replica."""

import logging


def configure_logs() -> None:
    log = logging.getLogger("lorafleet")
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
