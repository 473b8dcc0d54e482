"""These modules read a PEFT folder: its config, its tensors and its tokenizer files."""
