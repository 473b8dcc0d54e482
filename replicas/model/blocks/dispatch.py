"""Finds the function that computes a block. The other files here each register some."""

from functools import singledispatch

from torch import Tensor

from lorafleet.registry.models.blocks import Block
from lorafleet.replicas.model.projections import ForwardPass, Sum


@singledispatch
def compute(block: Block, run: ForwardPass, at: str, x: Tensor) -> Sum:
    """Returns the output of the block whose path is `at`, by the function for its kind."""
    raise TypeError(f"Nothing computes a {type(block).__name__}.")
