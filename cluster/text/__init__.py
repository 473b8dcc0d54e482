"""Text and images on their way to tokens, and tokens on their way back to text."""
