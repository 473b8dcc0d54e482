"""The Ray Serve application: command line, settings, routers and stage replicas."""

import lorafleet.registry.compat  # noqa: F401 (it keeps released module paths importing)
