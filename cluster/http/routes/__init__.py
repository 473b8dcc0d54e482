"""The routes that a router serves, one module for each group."""
