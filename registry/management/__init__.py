"""Holds the operations on what is kept: registering adapters, managing tenants, backups."""
