"""The constants and records that the Triton kernels and their torch twins have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # the scheduler reads the constants, and does without torch
    from torch import Tensor

PAGE = 16  # tokens in a page of the KV cache
FEW_TOKENS = 384  # a size of CUDA graph, so that padding never takes a step past it
FEW_ADAPTERS = 2  # the base counts as one
BASE_SLOT = 0  # always empty: rows of the base model, and padding, point here

# The columns of Pool.table. From A on, each is an offset, in elements, or ABSENT.
RANK, SPLIT, A, B, GAIN, SHIFT, WEIGHT, ROWS, INDEX = range(9)
COLUMNS = 10  # even, so that every entry starts on 16 bytes
ABSENT = -1

Activation = Literal["silu", "gelu", "relu2"]  # gelu by its tanh approximation; ReLU squared

Code = Literal["fp8", "int4", "e2m1", "nf4"]  # what a quantised weight's codes stand for
FP8_MOST = 448.0  # of e4m3
LEAST_SCALE = 1e-20  # of a row of zeros
E2M1 = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip


# Triton has these two as well, but a call to its versions takes a fifth as long as a launch.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


def latent_group(heads: int, height: int = 16) -> int:
    """Returns how many heads of latent attention are computed together, in a tile of `height`."""
    return max(size for size in range(1, min(height, 16) + 1) if heads % size == 0)


@dataclass(frozen=True)
class Pool:
    """All slots of a stage: one arena under three types, and where each part lies in it.

    A is [rank, inputs] and B is [rank, outputs], at their true rank, with the scale folded in.
    The sites of one fused projection are neighbours in the table. Experts' factors are stacked, and
    an expert's up has its A SPLIT rows after its gate's.
    """

    values: Tensor  # in the serving dtype: A, B, WEIGHT, ROWS
    floats: Tensor  # GAIN, SHIFT
    ints: Tensor  # INDEX
    table: Tensor  # int64 [slots + 1, sites, COLUMNS]
    max_rank: int


@dataclass(frozen=True)
class Rows:
    """One step's tokens, as int32 tensors. A work item whose count is 0 is padding."""

    tokens: Tensor  # [T]; -1 stands for the lane's latest sampled token
    positions: Tensor  # [T]
    lanes: Tensor  # [T], a row of `pages`
    slots: Tensor  # [T]
    lora_work: Tensor  # [items, 3]: first row, count, slot
    lora_height: int  # the highest count that it may hold
    decode_work: Tensor  # [items, 2]: row, 1
    prefill_work: Tensor  # [items, 2]: first row, count; consecutive tokens of one sequence
    pages: Tensor  # [lanes, pages of the longest sequence]
    # As prefill_work, but with each sequence's rows in one item, for kernels that walk them.
    chunk_work: Tensor | None = None
    window_pages: Tensor | None = None  # in place of `pages` for sliding layers
    prefill_height: int = 0  # the highest count in prefill_work, if it suits other heads' tiles
    dequantizing: bool = False  # the base's products do that, which decides LoRA's launch
    # The rows of decode_work as attention takes them, [items, 4]: first row, count, and which of
    # how many parts of their keys. A token's drafts share its items. Without it, nothing is parted.
    key_work: Tensor | None = None
    arrivals: Tensor | None = None  # a counter for each of those and each head; zero between uses


@dataclass(frozen=True)
class Tiles:
    """The most rows that one work item may hold."""

    lora: Callable[[int, bool], int]  # by the tokens, and whether they decode on FEW_ADAPTERS
    prefill: int
    decode: int = 1  # a token with its drafts
    filling: int = 64  # how many decoding items fill the card


@dataclass(frozen=True)
class Norm:
    """An RMS norm. With `site`, a row's slot may hold a weight that replaces this one."""

    weight: Tensor
    eps: float
    site: int | None = None
    offset: float = 0.0  # added to whichever weight it uses
    gain: float = 1.0  # multiplies the result; only `add_norm` reads it


@dataclass(frozen=True)
class Qkv:
    """What the product of an attention block's first projection holds, head by head."""

    parts: int = 3  # q, k and v; with 2, k serves as v too; with 1, there is only q
    gated: bool = False  # each head of q is followed by its gate
    normed_values: bool = False  # v passes an RMS norm that has no weight


PLAIN_QKV = Qkv()


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's gating: (up + 1) · gate · sigmoid(alpha · gate).

    Before that, both are cut off above `limit`, and up also below -`limit`.
    """

    alpha: float
    limit: float


@dataclass(frozen=True)
class Gates:
    """What steers a delta-net's value heads."""

    zba: Tensor  # [T, heads * value size + 2 * heads]: the output's gate z, then b, then a
    delta: Tensor | None  # the adapters', to be added to it
    a_log: Tensor  # [heads], float32
    dt_bias: Tensor  # [heads], float32


@dataclass(frozen=True)
class Scan:
    """What steers the heads of a Mamba-2 block."""

    dt: Tensor  # [T, heads], perhaps some columns of a wider product
    delta: Tensor | None  # the adapters', to be added to it, and laid out as it is
    a_log: Tensor  # [heads], float32, as are the others
    dt_bias: Tensor
    skip: Tensor  # D, the share of a head's input that goes straight to its output


@dataclass(frozen=True)
class Routing:
    """How a router turns its logits into a choice of experts and their weights."""

    chosen: int
    normalise: bool
    scale: float
    groups: int
    groups_chosen: int
    # With it scores are sigmoids, it is added for choosing, and a group counts by its best two.
    bias: Tensor | None
    gains: Tensor | None = None  # [experts]: multiplies the weight of each chosen expert


@dataclass(frozen=True)
class Routes:
    """What a router chose in one step. A pair is a token with one of its chosen experts."""

    experts: Tensor  # [T, chosen]; for padding, the number of experts
    weights: Tensor  # [T, chosen], float32
    order: Tensor  # [T * chosen]: the pairs, sorted by expert
    counts: Tensor  # [experts]


@dataclass(frozen=True)
class QuantizedMatrix:
    """A quantised weight as the kernels read it. One without experts counts as a single expert.

    A run is some inputs within one group, and a block is two runs. With 4 bits, a byte has a code
    of a block's first run in its low nibble and one of the second in its high nibble.
    """

    code: Code
    codes: Tensor  # uint8 [experts, blocks, outputs, run]; for FP8, [experts, outputs, inputs]
    scales: Tensor  # [experts, blocks, outputs, 2]; for FP8, float32 [experts, groups, outputs]
    zeros: Tensor | None  # likewise
    order: Tensor | None  # [experts, inputs]: the input that each column stands for
    values: Tensor  # of the codes, in float32
    arrivals: Tensor  # counters for programs that share a tile; zero between launches
    inputs: int
    group: int
    run: int

    @property
    def outputs(self) -> int:
        return self.scales.shape[2]


@dataclass(frozen=True)
class Rounded:
    """Activations in FP8. Each row has its own scale, so no request's values change another's."""

    codes: Tensor  # e4m3 [T, width]
    scales: Tensor  # float32 [T]
