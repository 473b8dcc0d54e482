"""The settings of a deployment, and the flags, variables and file that they come from."""
