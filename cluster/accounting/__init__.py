"""Counts what each call has used: against quotas, as usage, and in the call counters."""
