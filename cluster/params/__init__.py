"""The bodies of generating calls, as pydantic models that validate them."""
