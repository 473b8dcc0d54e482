"""One call inside a router, from a model's name and a conversation to generated text."""
