"""What only programs written against an earlier release use. No other module imports it."""
