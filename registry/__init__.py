"""What an adapter may touch, what it does touch, and where it is kept."""

import lorafleet.registry.compat  # noqa: F401 (it keeps released module paths importing)
