"""Computes the blocks that carry a state from token to token."""

from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import Gates, Scan
from lorafleet.kernels.twins import plus
from lorafleet.registry.models.blocks import DeltaNet, Mamba2
from lorafleet.replicas.model.blocks.dispatch import compute
from lorafleet.replicas.model.projections import ForwardPass, Sum


@compute.register
def _delta_net(block: DeltaNet, run: ForwardPass, at: str, x: Tensor) -> Sum:
    ops, rows, constants, (tails, states) = run.ops, run.rows, run.weights.constants, run.states[at]
    taps, a_log, dt_bias = (constants[f"{at}.{name}"] for name in block.constants())
    qkv = ops.convolve(*run.project(f"{at}.in_proj_qkv", x), taps.flatten(1), tails, rows)
    gates = Gates(*run.project(f"{at}.in_proj_zba", x), a_log, dt_bias)
    mixed = ops.delta_rule(qkv, gates, states, rows)
    normed = ops.gated_norm(mixed, gates, run.norm(f"{at}.norm"), rows, run.pool)
    return run.project(f"{at}.out_proj", normed)


@compute.register
def _mamba2(block: Mamba2, run: ForwardPass, at: str, x: Tensor) -> Sum:
    ops, rows, constants, (tails, states) = run.ops, run.rows, run.weights.constants, run.states[at]
    y, delta = run.project(f"{at}.in_proj", x)
    widths = [block.inner, block.channels, block.heads]
    deltas = (None,) * 3 if delta is None else delta.split(widths, 1)
    z, xbc, dt = zip(y.split(widths, 1), deltas, strict=True)
    taps, bias = constants[f"{at}.conv1d.weight"].flatten(1), constants.get(f"{at}.conv1d.bias")
    scan = Scan(*dt, *(constants[f"{at}.{name}"] for name in ("A_log", "dt_bias", "D")))
    mixed = ops.selective_scan(ops.convolve(*xbc, taps, tails, rows, bias), scan, states, rows)
    normed = ops.gate_then_norm(mixed, *z, run.norm(f"{at}.norm"), block.groups, rows, run.pool)
    if block.group_shards > 1:
        squares = (mixed * functional.silu(plus(*z))).square().mean(1, keepdim=True)
        normed *= run.norm_gains(squares, block.norm.eps, block.group_shards)
    return run.project(f"{at}.out_proj", normed)
