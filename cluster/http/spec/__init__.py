"""What routes describe themselves with, and the OpenAPI document that is built from that."""
