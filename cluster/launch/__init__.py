"""Starting a cluster: the checks before any replica runs, and the launcher itself."""
