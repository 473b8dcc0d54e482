"""Attention for prompts on Hopper, in Gluon, Triton's lower level. twins.py states its equation.

Triton keeps a program's warps in step, so the tensor cores stand idle during its softmax. Gluon has
no interpreter, so only a GPU runs these kernels; attention.py computes the same on any card.
"""

import math

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from lorafleet.kernels.columns import PAGE
from lorafleet.kernels.layout import Rows

# The keys in a step and the steps that shared memory holds, by the size of a head and of its
# rotated part, which only latent attention has.
LAUNCHES = {(64, 0): (128, 4), (128, 0): (128, 2), (256, 0): (64, 2), (512, 64): (64, 2)}

_VECTOR = gl.constexpr(8)  # numbers in one copy of 16 bytes
_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
# Triton 3.6 has the second names.
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


def takes(q: Tensor, keys: Tensor, rotated: int) -> bool:
    """Whether these kernels suit the card, the heads and the cache."""
    on_hopper = q.device.type != "cpu" and torch.cuda.get_device_capability(q.device)[0] == 9
    return on_hopper and keys.itemsize == 2 and (q.shape[2], rotated) in LAUNCHES


def attend_prompts(
    out: Tensor,
    q: Tensor,
    q_rotated: Tensor | None,
    keys: Tensor,
    values: Tensor,
    rows: Rows,
    group: int,
    scale: float,
) -> None:
    """Fills the prompts' rows of `out`. A work item has at most 128 queries, or 64 if latent."""
    work, (_, heads, head_dim) = rows.prefill_work, q.shape
    rotated = 0 if q_rotated is None else q_rotated.shape[2]
    step, buffers = LAUNCHES[head_dim, rotated]
    grid = (len(work) * heads // group,)
    shared = (
        work, rows.positions, rows.lanes, rows.pages, rows.pages.stride(0),
        scale * math.log2(math.e), heads // group, group, head_dim, step, buffers,
    )  # fmt: skip
    if rotated:
        _latent[grid](out, q, q_rotated, keys, *shared, rotated, num_warps=8)
    else:
        _grouped[grid](out, q, keys, values, *shared, num_warps=4)


@gluon.constexpr_function
def _copy_layout(rows: int, width: int, warps: int) -> gl.BlockedLayout:
    """Gives each thread a run of rows, which lies in one page."""
    across = min(32, width // _VECTOR.value)
    run = min(PAGE.value, rows * across // (32 * warps))
    return gl.BlockedLayout([run, _VECTOR.value], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _runs_layout(copy: gl.BlockedLayout) -> gl.SliceLayout:
    """Returns the layout of the same rows as [runs, run]."""
    size, warps = [1, *copy.size_per_thread], [*copy.warps_per_cta, 1]
    down, across = copy.threads_per_warp
    return gl.SliceLayout(2, gl.BlockedLayout(size, [down, 1, across], warps, [2, 1, 0]))


@gluon.constexpr_function
def _product_layout(height: int, width: int, warps: int) -> gl.NVMMADistributedLayout:
    """A warp has 16 rows of a product. Where that leaves warps over, they divide its columns."""
    across = warps * 16 // height
    return gl.NVMMADistributedLayout([3, 0], [height // 16, across], [16, width // across, 16])


@gluon.jit
def _queries(
    first: gl.tensor, count: gl.tensor, KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
    HEIGHT: gl.constexpr, WIDTH: gl.constexpr, TOP: gl.constexpr = 0,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Returns where the numbers of this program's queries lie, and which of the queries exist."""
    LAYOUT: gl.constexpr = _copy_layout(HEIGHT, WIDTH, gl.num_warps())
    m = TOP + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    token, head = m // GROUP, gl.program_id(0) % KV_HEADS * GROUP + m % GROUP
    query = (first + token).to(gl.int64) * (KV_HEADS * GROUP) + head
    return query * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :], token < count


@gluon.jit
def _find(
    pages: gl.tensor, at: gl.tensor, end: gl.tensor, STEP: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tensor:
    """Loads the page of each run of a step's keys."""
    LAYOUT: gl.constexpr = _copy_layout(STEP, WIDTH, gl.num_warps())
    RUN: gl.constexpr = LAYOUT.size_per_thread[0]
    n = at + RUN * gl.arange(0, STEP // RUN, gl.SliceLayout(1, _runs_layout(LAYOUT)))
    return gl.load(pages + n // PAGE, n < end, 0)


@gluon.jit
def _fetch(
    buffer: gl.shared_memory_descriptor, cache: gl.tensor, found: gl.tensor, left: gl.tensor,
    STRIDE: gl.constexpr,
) -> None:  # fmt: skip
    """Starts to copy a step's rows of the cache. All but the first `left` become zeros.

    Those are never read, since a recycled page may hold another request's NaN.
    """
    STEP: gl.constexpr = buffer.shape[0]
    WIDTH: gl.constexpr = buffer.shape[1]
    LAYOUT: gl.constexpr = _copy_layout(STEP, WIDTH, gl.num_warps())
    RUNS: gl.constexpr = _runs_layout(LAYOUT)
    RUN: gl.constexpr = LAYOUT.size_per_thread[0]
    firsts = found * PAGE + RUN * gl.arange(0, STEP // RUN, gl.SliceLayout(1, RUNS)) % PAGE
    rows = firsts.to(gl.int64)[:, None] + gl.arange(0, RUN, gl.SliceLayout(0, RUNS))[None, :]
    row = gl.convert_layout(gl.reshape(rows, [STEP]), gl.SliceLayout(1, LAYOUT), True)
    n = gl.arange(0, STEP, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    _async_load(buffer, cache + (row[:, None] * STRIDE + d), n < left)


@gluon.jit
def _await_copies() -> None:
    """Afterwards products see all that these warps have copied."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    _barrier()


@gluon.jit
def _soften(
    scores: gl.tensor,
    highest: gl.tensor,
    reach: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    TOP: gl.constexpr = 0,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns a step's weights, the new highest scores, and the factor for all earlier weights.

    `reach` is the last of the step's keys that the item's first token sees.
    """
    LAYOUT: gl.constexpr = scores.type.layout
    if reach < scores.shape[1] - 1:
        last = reach + (TOP + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))) // GROUP
        n = gl.arange(0, scores.shape[1], gl.SliceLayout(0, LAYOUT))
        scores = gl.where(n[None, :] <= last[:, None], scores, float("-inf"))
    higher = gl.maximum(highest, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - higher[:, None]), higher, gl.exp2(highest - higher)


@gluon.jit
def _by_row(factors: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, like.type.layout), True)[:, None]


@gluon.jit
def _store(
    out: gl.tensor, result: gl.tensor, buffer: gl.shared_memory_descriptor, first: gl.tensor,
    count: gl.tensor, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, TOP: gl.constexpr = 0,
) -> None:  # fmt: skip
    """Stores whole rows at a time, by way of the queries' buffer."""
    place, live = _queries(first, count, KV_HEADS, GROUP, buffer.shape[0], buffer.shape[1], TOP)
    buffer.store(result.to(buffer.dtype))
    gl.store(out + place, buffer.load(place.type.layout), live)


@gluon.jit
def _grouped(
    out: gl.tensor, q: gl.tensor, keys: gl.tensor, values: gl.tensor, work: gl.tensor,
    positions: gl.tensor, lanes: gl.tensor, pages: gl.tensor, pages_stride: gl.tensor,
    scale: gl.tensor, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
    STEP: gl.constexpr, BUFFERS: gl.constexpr,
) -> None:  # fmt: skip
    """Computes one work item for one KV head, with three groups of four warps.

    One copies the cache into a ring of buffers. The others take half of the queries each, at their
    own pace, so one's products run during the other's softmax.
    """
    HALF: gl.constexpr = 64
    DTYPE: gl.constexpr = q.dtype.element_ty
    item, head = work + 2 * (gl.program_id(0) // KV_HEADS), gl.program_id(0) % KV_HEADS * D
    first, count = gl.load(item), gl.load(item + 1)
    if count == 0:
        return
    start, own = gl.load(positions + first), pages + gl.load(lanes + first) * pages_stride
    upper = gl.allocate_shared_memory(DTYPE, [HALF, D], _SHARED)
    lower = gl.allocate_shared_memory(DTYPE, [HALF, D], _SHARED)
    ks = gl.allocate_shared_memory(DTYPE, [BUFFERS, STEP, D], _SHARED)
    vs = gl.allocate_shared_memory(DTYPE, [BUFFERS, STEP, D], _SHARED)
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(BUFFERS):
        mbarrier.init(filled.index(i), 128)  # by each thread that copies
        mbarrier.init(freed.index(i), 2)  # by each half
    ring = ks, vs, filled, freed
    gl.warp_specialize(
        [
            (_half, (out, q, upper, ring, first, count, start, scale, KV_HEADS, GROUP, 0)),
            (_half, (out, q, lower, ring, first, count, start, scale, KV_HEADS, GROUP, HALF)),
            (_copy_steps, (keys + head, values + head, own, start + count, ring, KV_HEADS * D)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _copy_steps(
    keys: gl.tensor, values: gl.tensor, pages: gl.tensor, end: gl.tensor, ring: gl.tuple,
    STRIDE: gl.constexpr,
) -> None:  # fmt: skip
    """Fills each buffer of the ring with a step's keys and values, as soon as it is free."""
    ks, vs, filled, freed = ring
    BUFFERS: gl.constexpr = ks.shape[0]
    STEP: gl.constexpr = ks.shape[1]
    for step in range(gl.cdiv(end, STEP)):
        found, i = _find(pages, step * STEP, end, STEP, ks.shape[2]), step % BUFFERS
        mbarrier.wait(freed.index(i), (step // BUFFERS & 1) ^ 1)  # the first round passes at once
        _fetch(ks.index(i), keys, found, end - step * STEP, STRIDE)
        _fetch(vs.index(i), values, found, end - step * STEP, STRIDE)
        async_copy.mbarrier_arrive(filled.index(i), increment_count=False)
    _await_copies()


@gluon.jit
def _half(
    out: gl.tensor, q: gl.tensor, qs: gl.shared_memory_descriptor, ring: gl.tuple, first: gl.tensor,
    count: gl.tensor, start: gl.tensor, scale: gl.tensor, KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr, TOP: gl.constexpr,
) -> None:  # fmt: skip
    """Computes flash attention for the queries of a work item that begin at TOP."""
    ks, vs, filled, freed = ring
    HEIGHT: gl.constexpr = qs.shape[0]
    D: gl.constexpr = qs.shape[1]
    BUFFERS: gl.constexpr = ks.shape[0]
    STEP: gl.constexpr = ks.shape[1]
    SCORES: gl.constexpr = _product_layout(HEIGHT, STEP, gl.num_warps())
    TOTAL: gl.constexpr = _product_layout(HEIGHT, D, gl.num_warps())
    place, live = _queries(first, count, KV_HEADS, GROUP, HEIGHT, D, TOP)
    _async_load(qs, q + place, live)
    _await_copies()
    zeros = gl.zeros([HEIGHT, STEP], gl.float32, SCORES)
    total = gl.zeros([HEIGHT, D], gl.float32, TOTAL)
    highest = gl.full([HEIGHT], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    weight_sum = gl.zeros([HEIGHT], gl.float32, gl.SliceLayout(1, SCORES))
    for step in range(gl.cdiv(start + count, STEP)):
        i = step % BUFFERS
        mbarrier.wait(filled.index(i), step // BUFFERS & 1)
        hopper.fence_async_shared()
        scores = hopper.warpgroup_mma(qs, ks.index(i).permute([1, 0]), zeros, use_acc=False)
        weights, highest, fade = _soften(scores, highest, start - step * STEP, scale, GROUP, TOP)
        weight_sum = weight_sum * fade + gl.sum(weights, 1)
        operand = gl.convert_layout(weights.to(qs.dtype), gl.DotOperandLayout(0, TOTAL, 2))
        total = hopper.warpgroup_mma(operand, vs.index(i), total * _by_row(fade, total))
        _barrier()  # one thread arrives for all four warps
        mbarrier.arrive(freed.index(i))
    _store(out, total * _by_row(1 / weight_sum, total), qs, first, count, KV_HEADS, GROUP, TOP)


@gluon.jit
def _latent(
    out: gl.tensor, q: gl.tensor, q_rotated: gl.tensor, cache: gl.tensor, work: gl.tensor,
    positions: gl.tensor, lanes: gl.tensor, pages: gl.tensor, pages_stride: gl.tensor,
    scale: gl.tensor, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
    STEP: gl.constexpr, BUFFERS: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    """Computes one work item for one group of heads. A cache row is both their key and value.

    The sum is too wide for four warps, so each half of the warps takes half of every product.
    """
    HEIGHT: gl.constexpr = 64
    DTYPE: gl.constexpr = q.dtype.element_ty
    SCORES: gl.constexpr = _product_layout(HEIGHT, STEP, gl.num_warps())
    item = work + 2 * (gl.program_id(0) // KV_HEADS)
    first, count = gl.load(item), gl.load(item + 1)
    if count == 0:
        return
    start, own = gl.load(positions + first), pages + gl.load(lanes + first) * pages_stride
    end = start + count
    qs = gl.allocate_shared_memory(DTYPE, [HEIGHT, D], _SHARED)
    turned = gl.allocate_shared_memory(DTYPE, [HEIGHT, R], _SHARED)
    ks = gl.allocate_shared_memory(DTYPE, [BUFFERS, STEP, D], _SHARED)
    tails = gl.allocate_shared_memory(DTYPE, [BUFFERS, STEP, R], _SHARED)
    operand = gl.allocate_shared_memory(DTYPE, [HEIGHT, STEP], _SHARED)
    place, live = _queries(first, count, KV_HEADS, GROUP, HEIGHT, D)
    _async_load(qs, q + place, live)
    place, live = _queries(first, count, KV_HEADS, GROUP, HEIGHT, R)
    _async_load(turned, q_rotated + place, live)
    _fetch(ks.index(0), cache, _find(own, 0, end, STEP, D), end, D + R)
    _fetch(tails.index(0), cache + D, _find(own, 0, end, STEP, R), end, D + R)
    found, tails_found = _find(own, STEP, end, STEP, D), _find(own, STEP, end, STEP, R)

    zeros = gl.zeros([HEIGHT, STEP], gl.float32, SCORES)
    total = gl.zeros([HEIGHT, D], gl.float32, _product_layout(HEIGHT, D, gl.num_warps()))
    highest = gl.full([HEIGHT], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    weight_sums = zeros  # added up at the end, since a row's lie in two warps
    for step in range(gl.cdiv(end, STEP)):
        _await_copies()
        k, tail = ks.index(step % BUFFERS), tails.index(step % BUFFERS)
        following, left = (step + 1) % BUFFERS, end - (step + 1) * STEP
        scoring = hopper.warpgroup_mma(qs, k.permute([1, 0]), zeros, use_acc=False, is_async=True)
        scoring = hopper.warpgroup_mma(turned, tail.permute([1, 0]), scoring, is_async=True)
        _fetch(ks.index(following), cache, found, left, D + R)
        _fetch(tails.index(following), cache + D, tails_found, left, D + R)
        found = _find(own, (step + 2) * STEP, end, STEP, D)
        tails_found = _find(own, (step + 2) * STEP, end, STEP, R)
        scores = hopper.warpgroup_mma_wait(0, [scoring])
        weights, highest, fade = _soften(scores, highest, start - step * STEP, scale, GROUP)
        weight_sums = weight_sums * fade[:, None] + weights
        operand.store(weights.to(DTYPE))
        total *= _by_row(fade, total)
        hopper.fence_async_shared()
        _barrier()
        total = hopper.warpgroup_mma(operand, k, total)
    _await_copies()
    total *= _by_row(1 / gl.sum(weight_sums, 1), total)
    _store(out, total, qs, first, count, KV_HEADS, GROUP)
