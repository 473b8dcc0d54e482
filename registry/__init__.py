"""What an adapter may touch, what it does touch, and where it is kept."""
