"""Computes the blocks that work on each token alone."""

from torch import Tensor

from lorafleet.kernels.layout import Clamp, Norm, Routes, Routing
from lorafleet.registry.models.blocks import (
    ROUTER_BIAS,
    GatedMlp,
    Mixture,
    MlpBesideExperts,
    PerLayerInput,
    PlainMlp,
)
from lorafleet.registry.models.traits import Experts
from lorafleet.replicas.model.blocks.dispatch import compute
from lorafleet.replicas.model.projections import ForwardPass, Sum, total


@compute.register
def _gated_mlp(block: GatedMlp, run: ForwardPass, at: str, x: Tensor) -> Sum:
    return run.project(f"{at}.down_proj", run.gate(f"{at}.gate_up_proj", x, block.activation))


@compute.register
def _plain_mlp(block: PlainMlp, run: ForwardPass, at: str, x: Tensor) -> Sum:
    inner = run.ops.activate(*run.project(f"{at}.up_proj", x), block.activation)
    return run.project(f"{at}.down_proj", inner)


@compute.register
def _per_layer_input(block: PerLayerInput, run: ForwardPass, at: str, x: Tensor) -> Sum:
    assert run.per_layer is not None
    own = run.per_layer[:, block.layer * block.width :][:, : block.width]
    gated = run.ops.activate(*run.project(f"{at}.per_layer_input_gate", x), block.activation, own)
    return run.project(f"{at}.per_layer_projection", gated)


@compute.register
def _mixture(block: Mixture, run: ForwardPass, at: str, x: Tensor) -> Sum:
    """Routes each token to its experts and sums their outputs, with the shared experts'."""
    experts, shared, router = block.experts, block.shared, f"{at}.{block.experts.router}"
    bias = run.weights.constants[f"{router}.{ROUTER_BIAS}"] if experts.sigmoid else None
    routes = _route(experts, run, router, x, bias)
    inputs = total(run.project(f"{at}.fc1_latent_proj", x)) if block.latent else x
    routed = _run_experts(experts, run, at, inputs, routes)
    common = compute(shared, run, f"{at}.{shared.name}", x) if shared else (None, None)
    if block.latent:
        latent = run.ops.combine(*routed, routes, None, None)
        widened = total(run.project(f"{at}.fc2_latent_proj", latent))
        return widened, None if common[0] is None else total(common)
    gate = run.project(f"{at}.{block.shared_gate}", x) if block.shared_gate else ()
    return run.ops.combine(*routed, routes, *common, *gate), None


@compute.register
def _mlp_beside_experts(block: MlpBesideExperts, run: ForwardPass, at: str, x: Tensor) -> Sum:
    normed = run.add_norm(f"{at}.pre_feedforward_layernorm", x)
    y, delta = run.summed(compute(block.dense, run, f"{at}.{block.dense.name}", normed))
    dense = run.add_norm(f"{at}.post_feedforward_layernorm_1", y, (delta, None))

    scale, gains = (run.weights.constants[f"{at}.{name}"] for name in block.constants())
    norm = Norm(scale, block.norm.eps, gain=block.hidden**-0.5)
    normed = run.ops.add_norm(x, None, None, norm, run.rows, run.pool)
    routes = _route(block.experts, run, f"{at}.router.proj", normed, None, gains)
    normed = run.add_norm(f"{at}.pre_feedforward_layernorm_2", x)
    routed = _run_experts(block.experts, run, at, normed, routes)
    sparse = run.collectives.all_reduce(run.ops.combine(*routed, routes, None, None))
    return dense, run.add_norm(f"{at}.post_feedforward_layernorm_2", sparse)


def _route(
    experts: Experts,
    run: ForwardPass,
    router: str,
    x: Tensor,
    bias: Tensor | None,
    gains: Tensor | None = None,
) -> Routes:
    groups = experts.groups, experts.groups_chosen
    routing = Routing(experts.chosen, experts.normalise, experts.scale, *groups, bias, gains)
    return run.ops.route(*run.project(router, x, exact=True), routing, run.rows)


def _run_experts(experts: Experts, run: ForwardPass, at: str, x: Tensor, routes: Routes) -> Sum:
    """Returns a row for each pair of a token and one of its experts."""
    first = run.project_experts(f"{at}.experts.{experts.first}", x, routes)
    if experts.gated or isinstance(experts.activation, Clamp):
        inner = run.ops.silu_mul(*first, experts.activation)
    else:
        inner = run.ops.activate(*first, experts.activation)
    return run.project_experts(f"{at}.experts.down_proj", inner, routes)
