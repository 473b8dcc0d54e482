"""Adapters on their way from the store, through the host cache, into the device's slots."""
