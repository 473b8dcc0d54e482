"""Running one step on one device: its batch, its memory and its CUDA graphs."""
