"""This package takes requests from a router to a pipeline: routing, a protocol and its two ends."""
