"""These modules decide what each of an adapter's tensors does, and pack those that apply."""
