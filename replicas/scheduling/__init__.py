"""Deciding what each step computes. It works on plain data and imports no torch."""
