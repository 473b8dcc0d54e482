"""One pipeline stage: decoder, scheduler, KV cache, slot pool, sampler and transport."""
