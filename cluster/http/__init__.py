"""The routes that a router serves."""
