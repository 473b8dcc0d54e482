"""Holds what is kept: the catalogue in Redis, and the adapters' files in the store."""
