"""The Python client of the REST API. Importing it loads neither torch nor Ray."""

from lorafleet.cluster.client.calls import Client, Pushed
from lorafleet.cluster.client.connection import Declined, OutOfReach
from lorafleet.registry.errors import SetupError

__all__ = ["Client", "Declined", "OutOfReach", "Pushed", "SetupError"]
