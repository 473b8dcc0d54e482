"""The entry point under KubeRay, where no launcher runs: `lorafleet.cluster.rayservice:build`."""

import logging
import time
from typing import Any

from ray import serve

from lorafleet.cluster.common.logs import configure_logs
from lorafleet.cluster.config.settings import KNOWN_NAMES, load_settings
from lorafleet.cluster.deploy import application
from lorafleet.cluster.launch.gpus import inspect_cards
from lorafleet.cluster.launch.preflight import prepare
from lorafleet.registry.errors import Outage, SetupError

log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60


def build(args: dict[str, Any]) -> serve.Application:
    """Returns the Serve application for a config's `args`, which stand for the flags of `serve`.

    Serve logs the `args`, so API keys belong in variables. It does not call this again after a
    failure, so this waits out an outage of the hub, Redis or the store, however long that lasts.
    """
    flags = {name.replace("-", "_"): value for name, value in args.items()}
    if unknown := sorted(flags.keys() - KNOWN_NAMES):
        raise SetupError(f"The application's args have the unknown key {unknown[0]!r}.")
    settings = load_settings(flags)
    if not (settings.redis_url and settings.store):
        raise SetupError("Set redis-url and store to ones that every node can reach.")
    if settings.device == "auto":
        raise SetupError("Set device to cuda or cpu: the nodes with GPUs may not have joined yet.")
    if not settings.port:
        raise SetupError("Set a port other than 0.")
    configure_logs(settings)
    for note in settings.notes:
        log.warning("%s", note)
    on_gpu, pause = settings.device == "cuda", _FIRST_PAUSE
    cards = inspect_cards(settings, through_ray=True) if on_gpu else []
    while True:
        try:
            return application.build(prepare(settings, settings.redis_url, on_gpu, cards))
        except Outage as outage:
            log.warning("The start is tried again in %d s. %s", pause, outage)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
