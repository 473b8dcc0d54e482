"""The registry decides what an adapter does on the base model, and stores adapters and tenants."""

import lorafleet.registry.compat  # noqa: F401 (it keeps released module paths importing)
