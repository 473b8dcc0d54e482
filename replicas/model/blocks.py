"""The decoder's blocks: two kinds of attention, and two kinds of feed-forward."""

import torch
from torch import Tensor

from lorafleet.kernels import layout
from lorafleet.kernels.layout import Routing
from lorafleet.registry.models.families import Experts
from lorafleet.registry.models.spec import ModelSpec
from lorafleet.replicas.lora.slot_pool import Mode
from lorafleet.replicas.model.projections import ForwardPass, Sum


def attention(
    run: ForwardPass, spec: ModelSpec, at: str, x: Tensor, cache: Tensor, window: int
) -> Sum:
    """Computes grouped-query attention over the paged cache, with an optional sliding window."""
    norms = (run.norm(f"{at}.q_norm"), run.norm(f"{at}.k_norm")) if spec.traits.qk_norm else None
    qkv, delta = run.project(f"{at}.qkv_proj", x)
    q = run.ops.rope_store(qkv, delta, norms, run.rotations, cache, run.rows, run.pool)
    return run.project(
        f"{at}.o_proj", run.ops.attend(q, cache, run.rows, window, spec.traits.scales.attention)
    )


def latent_attention(
    run: ForwardPass, spec: ModelSpec, at: str, x: Tensor, cache: Tensor, window: int
) -> Sum:
    """Computes DeepSeek's latent attention, for prompts and for decoding alike.

    The cache stays compressed, because kv_b_proj is never applied to it. That weight's key columns
    are applied to the queries and its value columns to the result, each with the row's adapter.
    """
    latent, scale, ops, rows = spec.traits.latent, spec.traits.scales.attention, run.ops, run.rows
    assert latent is not None and scale is not None
    if latent.q_rank:
        q = run.add_norm(f"{at}.q_a_layernorm", _total(run.project(f"{at}.q_a_proj", x)))
        q = _total(run.project(f"{at}.q_b_proj", q))
    else:
        q = _total(run.project(f"{at}.q_proj", x))
    q, kv = q.unflatten(1, (spec.heads, -1)), _total(run.project(f"{at}.kv_a_proj_with_mqa", x))
    compressed = run.add_norm(f"{at}.kv_a_layernorm", kv[:, : latent.kv_rank].contiguous())
    q_rotated = ops.latent_store(q, kv, compressed, run.rotations, cache, rows, latent.interleaved)

    plain, span, site = (
        latent.plain_dim,
        latent.plain_dim + latent.value_dim,
        run.site(f"{at}.kv_b_proj"),
    )
    weight = run.weights.projections[f"{at}.kv_b_proj"].weight.view(spec.heads, span, -1)

    def by_head(inputs: Tensor, matrices: Tensor, keys: bool) -> Tensor:
        out = inputs.new_empty((len(inputs), spec.heads, matrices.shape[2]))
        torch.bmm(inputs.transpose(0, 1), matrices, out=out.transpose(0, 1))
        if site is not None:
            ops.absorbed_lora(inputs.contiguous(), out, rows, run.pool, site, span, keys)
        return out

    def of_rows(column: int, absent: float) -> Tensor:
        """Gathers each row's gain or shift on kv_b_proj, or `absent` where it has none."""
        offsets = run.pool.table[:, site, column][rows.slots][:, None]
        found = run.pool.floats[
            (offsets + torch.arange(spec.heads * span, device=x.device)) * (offsets >= 0)
        ]
        return torch.where(offsets >= 0, found, absent).view(-1, spec.heads, span)

    q, extended = q[..., :plain], site is not None and run.mode == Mode.EXTENDED
    if extended:  # a shift of the keys is the same for all of them, so softmax removes it
        gain = of_rows(layout.GAIN, 1.0)
        q = (q * gain[..., :plain]).to(x.dtype)
    mixed = ops.attend_latent(
        by_head(q, weight[:, :plain], keys=True), q_rotated, cache, rows, scale
    )
    out = by_head(mixed, weight[:, plain:].transpose(1, 2), keys=False)
    if extended:
        out = (out * gain[..., plain:] + of_rows(layout.SHIFT, 0.0)[..., plain:]).to(x.dtype)
    return run.project(f"{at}.o_proj", out.flatten(1))


def gated(run: ForwardPass, at: str, x: Tensor) -> Sum:
    """Computes the gated feed-forward block: down(silu(gate(x)) · up(x))."""
    return run.project(f"{at}.down_proj", run.gate(f"{at}.gate_up_proj", x))


def mixture(run: ForwardPass, experts: Experts, at: str, x: Tensor) -> Sum:
    """Routes each token to its experts and sums their outputs, with the shared experts'."""
    router = f"{at}.{experts.router}"
    routing = Routing(
        experts.chosen,
        experts.normalise,
        experts.scale,
        experts.groups,
        experts.groups_chosen,
        run.weights.router_biases.get(router),
    )
    routes = run.ops.route(*run.project(router, x, exact=True), routing, run.rows)
    inner = run.ops.silu_mul(*run.project_experts(f"{at}.experts.gate_up_proj", x, routes))
    y, delta = run.project_experts(f"{at}.experts.down_proj", inner, routes)
    shared = gated(run, f"{at}.shared_experts", x) if experts.shared_inner else (None, None)
    return run.ops.combine(y, delta, routes, *shared), None


def _total(terms: Sum) -> Tensor:
    return terms[0] if terms[1] is None else terms[0] + terms[1]
