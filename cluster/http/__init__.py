"""The HTTP application that each router serves: its routes, their description, and the console."""
