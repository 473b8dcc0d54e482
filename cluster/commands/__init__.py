"""The commands that call a deployment's REST API. They import neither torch nor Ray."""
