"""`lorafleet bench`: checks a model's outputs, then times it, as docs/performance.md says."""
