"""The decoder and the vision tower, with their adapters applied."""
