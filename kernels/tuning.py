"""The launch settings of the LoRA kernels. benchmarks/tune_lora.py tries other values.

The kernels run beside the base's product, whose programs each fill a multiprocessor. Every LoRA
program delays one of those, even an empty one, so few programs with deep pipelines beat many small
ones.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from lorafleet.kernels import layout

RANKS = 16  # the fewest in one product
# The shared memory that one program may have on these cards.
TURING_SHARED_BYTES, A100_SHARED_BYTES, HOPPER_SHARED_BYTES = 64 << 10, 163 << 10, 227 << 10


@dataclass(frozen=True)
class Tuning:
    """The block sizes, warps and pipeline stages of shrink and expand."""

    splits: int  # of the inputs, among shrink's programs
    step: int = 512  # inputs at a time, where shared memory allows
    shrink_stages: int = 5
    wide: int = 256  # outputs of one of expand's programs
    expand_warps: int = 4
    expand_stages: int = 3


def lora_tile(tokens: int, few_adapters: bool) -> int:
    """Returns the most rows in a work item. A taller item reads its adapter once for more rows."""
    if tokens > layout.FEW_TOKENS:
        return 64
    return 32 if few_adapters and tokens > 16 else 16


@functools.cache
def tuning(tokens: int, items: int, dequantizing: bool = False) -> Tuning:
    """Returns the settings for a step of so many tokens and LoRA work items."""
    if tokens > layout.FEW_TOKENS:
        splits = 2 if tokens <= 1536 else 1
        # One stage: ptxas before 13.3 may miscompile a pipelined wgmma with a register operand.
        return Tuning(splits, step=128, shrink_stages=4, expand_warps=8, expand_stages=1)
    # A product that dequantises has several programs on each multiprocessor, and is soon over.
    # Small programs fit in between those, where large ones would make it take a second round.
    if dequantizing and tokens == 1:
        return Tuning(16, step=256)
    if items <= 3:
        return Tuning(4, wide=512, expand_warps=8)
    if items > 64:  # shrink then takes several rounds, and smaller programs share a multiprocessor
        return Tuning(1, step=256, shrink_stages=4, wide=512)
    return Tuning(2) if items <= 12 else Tuning(1, wide=512)


@functools.cache
def fitted_step(longest: int, rows: int, itemsize: int, device: torch.device) -> int:
    """Returns the most inputs at a time for which four steps of `rows` fit in shared memory."""
    fitting = (shared_bytes(device) - 4096) // (4 * rows * itemsize)
    if itemsize > 2:  # float32 is multiplied in registers, and more would not fit there
        fitting = min(fitting // 2, 64)
    return max(16, min(longest, 1 << fitting.bit_length() >> 1))


def shared_bytes(device: torch.device) -> int:
    """Returns the shared memory that one program may have. The interpreter is given Hopper's."""
    if device.type == "cpu":
        return HOPPER_SHARED_BYTES
    card: Any = torch.cuda.get_device_properties(device)
    return int(card.shared_memory_per_block_optin)
