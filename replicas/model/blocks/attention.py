"""Computes the blocks of attention."""

import torch
from torch import Tensor

from lorafleet.kernels import layout
from lorafleet.registry.models.blocks import Attention, LatentAttention
from lorafleet.replicas.lora.slot_pool import Mode
from lorafleet.replicas.model.blocks.dispatch import compute
from lorafleet.replicas.model.projections import ForwardPass, Sum, total


@compute.register
def _attention(block: Attention, run: ForwardPass, at: str, x: Tensor) -> Sum:
    ops, rows, cache = run.ops, run.rows, run.caches[at]
    (qkv, delta), norms = run.project(f"{at}.qkv_proj", x), None
    if block.norm_all_heads:
        keys = block.kv_heads * block.head_dim
        q, k, v = total((qkv, delta)).tensor_split([-2 * keys, -keys], 1)
        qkv, delta = torch.cat([*_norm_all_heads(run, at, q, k), v], 1), None
    elif block.qk_norm:
        q_norm = run.norm(f"{at}.q_norm")
        norms = q_norm, run.norm(f"{at}.k_norm") if block.kv_from is None else q_norm
    q = ops.rope_store(qkv, delta, norms, run.rotations, cache, rows, run.pool, block.qkv)
    if block.sharpening:
        q *= run.query_gains(*block.sharpening)
    sinks = run.weights.constants[f"{at}.sinks"] if block.sinks else None
    ahead = run.ahead if block.whole_images else None
    mixed = ops.attend(q, cache, rows, block.window, block.scale, sinks, ahead)
    if block.qkv.gated:
        mixed = ops.gate_heads(mixed, qkv, delta, block.head_dim)
    return run.project(f"{at}.o_proj", mixed)


def _norm_all_heads(run: ForwardPass, at: str, q: Tensor, k: Tensor) -> list[Tensor]:
    """Normalises q and k, each as one vector over the heads of all shards."""
    normed = [run.add_norm(f"{at}.{n}_norm", x.contiguous()) for n, x in (("q", q), ("k", k))]
    if (shards := run.collectives.shard.count) == 1:
        return normed
    squares = torch.stack([x.float().square().mean(1) for x in (q, k)], 1)
    gains = run.norm_gains(squares, run.norm(f"{at}.q_norm").eps, shards)
    return [x.mul_(gain) for x, gain in zip(normed, gains.split(1, 1), strict=True)]


@compute.register
def _latent_attention(block: LatentAttention, run: ForwardPass, at: str, x: Tensor) -> Sum:
    """Computes DeepSeek's latent attention, for prompts and for decoding alike.

    The cache stays compressed, because kv_b_proj is never applied to it. That weight's key columns
    are applied to the queries and its value columns to the result, each with the row's adapter.
    """
    latent, ops, rows, cache = block.latent, run.ops, run.rows, run.caches[at]
    if latent.q_rank:
        q = run.add_norm(f"{at}.q_a_layernorm", total(run.project(f"{at}.q_a_proj", x)))
        q = total(run.project(f"{at}.q_b_proj", q))
    else:
        q = total(run.project(f"{at}.q_proj", x))
    q, kv = q.unflatten(1, (block.heads, -1)), total(run.project(f"{at}.kv_a_proj_with_mqa", x))
    compressed = run.add_norm(f"{at}.kv_a_layernorm", kv[:, : latent.kv_rank].contiguous())
    q_rotated = ops.latent_store(q, kv, compressed, run.rotations, cache, rows, latent.interleaved)

    plain, span, site = (
        latent.plain_dim,
        latent.plain_dim + latent.value_dim,
        run.site(f"{at}.kv_b_proj"),
    )
    weight = (
        run.weights.projections[f"{at}.kv_b_proj"].weight.dequantize().view(block.heads, span, -1)
    )

    def by_head(inputs: Tensor, matrices: Tensor, keys: bool) -> Tensor:
        out = inputs.new_empty((len(inputs), block.heads, matrices.shape[2]))
        torch.bmm(inputs.transpose(0, 1), matrices, out=out.transpose(0, 1))
        if site is not None:
            ops.absorbed_lora(inputs.contiguous(), out, rows, run.pool, site, span, keys)
        return out

    def of_rows(column: int, absent: float) -> Tensor:
        """Gathers each row's gain or shift on kv_b_proj, or `absent` where it has none."""
        offsets = run.pool.table[:, site, column][rows.slots][:, None]
        found = run.pool.floats[
            (offsets + torch.arange(block.heads * span, device=x.device)) * (offsets >= 0)
        ]
        return torch.where(offsets >= 0, found, absent).view(-1, block.heads, span)

    q, extended = q[..., :plain], site is not None and run.mode == Mode.EXTENDED
    if extended:  # a shift of the keys is the same for all of them, so softmax removes it
        gain = of_rows(layout.GAIN, 1.0)
        q = (q * gain[..., :plain]).to(x.dtype)
    mixed = ops.attend_latent(
        by_head(q, weight[:, :plain], keys=True), q_rotated, cache, rows, block.scale
    )
    out = by_head(mixed, weight[:, plain:].transpose(1, 2), keys=False)
    if extended:
        out = (out * gain[..., plain:] + of_rows(layout.SHIFT, 0.0)[..., plain:]).to(x.dtype)
    return run.project(f"{at}.o_proj", out.flatten(1))
