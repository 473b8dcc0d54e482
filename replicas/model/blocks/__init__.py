"""Computes each kind of block that registry/models/blocks/ declares."""

from lorafleet.replicas.model.blocks import attention, feed_forward, recurrent
from lorafleet.replicas.model.blocks.dispatch import compute

__all__ = ["attention", "compute", "feed_forward", "recurrent"]
