"""One pipeline stage: decoder, scheduler, KV cache, slot pool, sampler and transport."""

import lorafleet.registry.compat  # noqa: F401 (it keeps released module paths importing)
