"""Tiny models, PEFT as the oracle, and engines and clusters for tests to share."""
