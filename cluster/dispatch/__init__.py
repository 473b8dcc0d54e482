"""The way from a router to a pipeline: the choice of one, the protocol and its two ends."""
