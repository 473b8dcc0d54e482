"""What each call has used, and where that is counted: quotas, usage and call counters."""
