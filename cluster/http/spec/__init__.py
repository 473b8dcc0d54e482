"""The OpenAPI document, and the shapes of the responses that it describes."""
