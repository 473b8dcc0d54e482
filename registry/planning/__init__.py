"""Deciding what each of an adapter's tensors does, and packing those that apply."""
