"""The base model: its family, its shape, its sites, its weights and its tokenizer."""
