"""Words a generation as each API's reply, whole or as a stream of events."""
