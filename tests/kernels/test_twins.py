"""Each Triton kernel equals its twin: on a GPU, or without one in Triton's interpreter."""

import pytest
import torch

from lorafleet.kernels import layout, triton_ops, tuning
from lorafleet.kernels.layout import PAGE, Gates, Norm, Qkv
from support.kernels import (
    CHUNKS,
    DEVICE,
    PADDED,
    TOKENS,
    assert_same,
    both,
    make_pool,
    random,
)


@pytest.fixture(params=[16, 32, 64])
def every_height(request, monkeypatch):
    monkeypatch.setattr(layout, "FEW_TOKENS", 0 if request.param == 64 else layout.FEW_TOKENS)
    monkeypatch.setattr(triton_ops, "lora_tile", lambda *load: request.param)


@pytest.mark.parametrize(
    ("inputs", "widths"), [(72, (300, 40, 40)), (1100, (520, 520)), (256, (64,))]
)
def test_lora_reads_only_each_sites_true_rank(dtype, inputs, widths, every_height):
    ranks = {(1, 1): 4, (1, 3): 12, (2, 1): 64, (2, 2): 17, (3, 2): 1}
    parts = {
        (slot, site): {
            layout.A: random(rank, inputs, dtype=dtype) / inputs**0.5,
            layout.B: random(rank, widths[site - 1], dtype=dtype) / rank**0.5,
        }
        for (slot, site), rank in ranks.items()
        if site <= len(widths)
    }
    pool, x = make_pool(parts, dtype), random(PADDED, inputs, dtype=dtype)
    gate_up = random(PADDED, sum(widths), dtype=dtype)

    def compute(ops, rows):
        partials = ops.lora_partials(x, rows, pool, len(widths)).fill_(torch.nan)
        delta = x.new_full((PADDED, sum(widths)), torch.nan)
        ops.shrink(x, partials, rows, pool, 1)
        ops.expand(partials, delta, rows, pool, 1, widths)
        if len(widths) == 2:
            return torch.cat([delta, ops.expand_silu(partials, gate_up, rows, pool, 1)], 1)
        return delta

    found, expected = both(compute)
    assert_same(found, expected)
    first = parts[1, 1]
    by_hand = x[4:42].float() @ first[layout.A].float().T @ first[layout.B].float()
    assert_same(found[4:42, : widths[0]], by_hand.to(dtype))
    assert not found[:4, : sum(widths)].any()


def test_and_with_the_launch_for_a_hundred_adapters(dtype, monkeypatch):
    launch = tuning.tuning(128, 128)
    monkeypatch.setattr(tuning, "tuning", lambda *load: launch)
    test_lora_reads_only_each_sites_true_rank(dtype, 1100, (520, 520), None)


def test_rescale(dtype):
    widths, y, delta = (1030, 24, 24), *random(2, PADDED, 1078, dtype=dtype)
    gain, shift = random(1030, dtype=torch.float32), random(24, dtype=torch.float32)
    pool = make_pool(
        {(1, 0): {layout.GAIN: gain}, (3, 2): {layout.GAIN: -shift, layout.SHIFT: shift}}, dtype
    )

    def compute(ops, rows):
        ops.rescale(out := y.clone(), delta, rows, pool, 0, widths)
        return out

    assert_same(*both(compute))


def test_embed(dtype):
    hidden, index = 520, torch.full((20,), -1, dtype=torch.int32, device=DEVICE)
    index[[2, 9]] = torch.tensor([1, 0], dtype=torch.int32, device=DEVICE)
    factors = {layout.A: random(20, 5, dtype=dtype), layout.B: random(5, hidden, dtype=dtype)}
    parts = {
        (1, 0): {layout.ROWS: random(2, hidden, dtype=dtype), layout.INDEX: index},
        (2, 0): factors,
        (3, 0): factors
        | {
            layout.WEIGHT: random(20, hidden, dtype=dtype),
            layout.GAIN: random(hidden, dtype=torch.float32),
        },
    }
    pool, weight = make_pool(parts, dtype), random(20, hidden, dtype=dtype)
    latest = torch.arange(len(CHUNKS) + 1, dtype=torch.int32, device=DEVICE) + 7
    assert_same(*both(lambda ops, rows: ops.embed(weight, latest, rows, pool, 0)))


@pytest.mark.parametrize(("terms", "site"), [(0, None), (1, None), (2, None), (2, 2)])
def test_add_norm(dtype, terms, site):
    residual, *given = random(1 + terms, PADDED, 200, dtype=dtype)
    x, delta = [*given, None, None][:2]
    pool = make_pool({(1, 2): {layout.WEIGHT: random(200, dtype=dtype)}}, dtype)
    norm = Norm(random(200, dtype=dtype), 1e-5, site)

    def compute(ops, rows):
        stream = residual.clone()
        return torch.cat([ops.add_norm(stream, x, delta, norm, rows, pool), stream], 1)

    assert_same(*both(compute))


@pytest.mark.parametrize(
    ("heads", "head_dim", "normed", "turned"),
    [(9, 24, False, 12), (6, 128, True, 64), (2, 16, False, 0)],
)
def test_rope_store(dtype, heads, head_dim, normed, turned):
    qkv, delta = random(2, PADDED, (heads + 6) * head_dim, dtype=dtype)
    pool = make_pool({(3, 1): {layout.WEIGHT: random(head_dim, dtype=dtype)}}, dtype)
    norms = tuple(Norm(random(head_dim, dtype=dtype), 1e-6, site) for site in (None, 1))
    rotations = random(PADDED, 2, turned, dtype=torch.float32)

    def compute(ops, rows):
        cache = torch.zeros(2, 71 * PAGE, 3, head_dim, dtype=dtype, device=DEVICE)
        q = ops.rope_store(
            qkv, delta if normed else None, norms if normed else None, rotations, cache, rows, pool
        )
        return q, cache[:, PAGE:]  # page 0 is the padding's

    for found, expected in zip(*both(compute), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("heads", "head_dim", "turned"), [(3, 24, 9), pytest.param(16, 256, 32, marks=pytest.mark.gpu)]
)
def test_gated_heads_that_are_turned_in_part_with_norms_around_one(dtype, heads, head_dim, turned):
    qkv, delta = random(2, PADDED, (2 * heads + 2) * head_dim, dtype=dtype)
    pool = make_pool({(3, 1): {layout.WEIGHT: random(head_dim, dtype=dtype)}}, dtype)
    norms = tuple(Norm(random(head_dim, dtype=dtype), 1e-6, site, 1.0) for site in (1, None))
    rotations = random(PADDED, 2, turned, dtype=torch.float32)

    def compute(ops, rows):
        cache = torch.zeros(2, 71 * PAGE, 1, head_dim, dtype=dtype, device=DEVICE)
        q = ops.rope_store(
            qkv, delta, norms, rotations, cache, rows, pool, Qkv(gated=True)
        ).flatten(1)
        return q, ops.gate_heads(q, qkv, delta, head_dim), cache[:, PAGE:]

    for found, expected in zip(*both(compute), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "width", "alike"),
    [
        (1, 2, 12, 20, 4, False),
        pytest.param(1, 1, 16, 40, 3, True, marks=pytest.mark.long),
        pytest.param(16, 32, 128, 128, 4, False, marks=pytest.mark.gpu),
        pytest.param(16, 48, 128, 128, 4, True, marks=pytest.mark.gpu),
    ],
)
def test_delta_net_reads_no_state_at_a_start_and_changes_no_other_lanes(
    dtype, key_heads, heads, key_dim, value_dim, width, alike, monkeypatch
):
    """Keys that are `alike`, with nothing forgotten, are the worst case for a chunk's inverse."""
    monkeypatch.setattr("lorafleet.kernels.recurrent.CHUNKS_AT_ONCE", 2)
    channels, lanes = 2 * key_heads * key_dim + heads * value_dim, len(CHUNKS) + 1
    (x, delta), taps = (
        random(2, PADDED, channels, dtype=dtype),
        random(channels, width, dtype=torch.float32) / 2,
    )
    qkv = random(PADDED, channels, dtype=dtype)
    zba, zba_delta = random(2, PADDED, heads * (value_dim + 2), dtype=dtype)
    a_log, dt_bias = torch.linspace(-4, 2, heads, device=DEVICE), random(heads, dtype=torch.float32)
    if alike:
        qkv[:, : -heads * value_dim], zba[:, -2 * heads : -heads], a_log[:] = 1, 9, -9
    gates, norm = (
        Gates(zba, zba_delta, a_log, dt_bias),
        Norm(random(value_dim, dtype=dtype), 1e-6, 2),
    )
    pool = make_pool({(1, 2): {layout.WEIGHT: random(value_dim, dtype=dtype)}}, dtype)
    mixed = random(PADDED, heads, value_dim, dtype=dtype)
    before = [
        random(lanes, *shape, dtype=torch.float32)
        for shape in ((width - 1, channels), (heads, key_dim, value_dim))
    ]
    for state in before:
        state[[start == 0 for _, start, _ in CHUNKS] + [False]] = torch.nan

    def compute(ops, rows):
        tails, states = (state.clone() for state in before)
        outputs = (
            ops.convolve(x, delta, taps, tails, rows),
            ops.delta_rule(qkv, gates, states, rows),
            ops.gated_norm(mixed, gates, norm, rows, pool),
        )
        assert torch.equal(tails[-1], before[0][-1]) and torch.equal(states[-1], before[1][-1])
        return *outputs, tails.to(dtype), states.to(dtype)

    for found, expected in zip(*both(compute), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("adapted", [False, True])
def test_silu_mul(dtype, adapted):
    gate_up, delta = random(2, PADDED, 2 * 1100, dtype=dtype)
    assert_same(*both(lambda ops, rows: ops.silu_mul(gate_up, delta if adapted else None)))


@pytest.mark.parametrize(
    ("count", "chosen", "groups", "biased"),
    [
        (6, 2, 1, False),
        (12, 3, 3, False),
        (12, 3, 3, True),
        pytest.param(160, 8, 8, True, marks=pytest.mark.gpu),
    ],
)
def test_route(dtype, count, chosen, groups, biased):
    logits, delta = random(PADDED, count, dtype=torch.float32), random(PADDED, count, dtype=dtype)
    bias = random(count, dtype=torch.float32) / 10 if biased else None
    routing = layout.Routing(chosen, biased, 1.5, groups, min(groups, 2), bias, bias)
    found, expected = both(lambda ops, rows: ops.route(logits, delta, routing, rows))
    assert torch.equal(found.experts, expected.experts)
    assert torch.equal(found.counts, expected.counts)
    assert torch.equal(found.order[: TOKENS * chosen], expected.order[: TOKENS * chosen])
    assert_same(found.weights, expected.weights)
    logits[::2] = torch.nan
    for routes in both(lambda ops, rows: ops.route(logits, None, routing, rows)):
        assert routes.counts.sum() == TOKENS * chosen
        assert routes.weights[:TOKENS:2].isnan().all()


@pytest.mark.parametrize(
    ("count", "inputs", "outputs", "ranks"),
    [(3, 72, 80, (4, 20)), (10, 144, 48, (4, 20)), (2, 72, 48, (16, 33)), (2, 72, 48, (32, 64))],
)
def test_experts_read_only_each_adapters_true_rank(dtype, count, inputs, outputs, ranks):
    parts = {
        (slot, 1): {
            layout.A: random(count, rank * halves, inputs, dtype=dtype) / inputs**0.5,
            layout.B: random(count, rank, outputs, dtype=dtype) / rank**0.5,
        }
        for slot, rank, halves in ((1, ranks[0], 2), (3, ranks[1], 1))
    }
    pool = make_pool(parts, dtype)
    pool.table[1, 1, layout.RANK], pool.table[3, 1, layout.RANK] = ranks
    pool.table[1, 1, layout.SPLIT] = ranks[0]
    x, shared = random(PADDED, inputs, dtype=dtype), random(PADDED, outputs, dtype=dtype)
    weight = random(count, outputs, inputs, dtype=dtype) / inputs**0.5
    logits, routing = (
        random(PADDED, count, dtype=torch.float32),
        layout.Routing(2, True, 1.0, 1, 1, None),
    )

    def compute(ops, rows):
        routes = ops.route(logits, None, routing, rows)
        y = ops.expert_matmul(x, weight, routes, shared[:count] if count % 2 else None)
        ops.expert_lora(x, delta := torch.full_like(y, torch.nan), routes, rows, pool, 1)
        gate = shared[:, :2].T.contiguous()[..., None] if count % 2 else ()
        return ops.combine(y, delta, routes, shared, None, *gate)

    assert_same(*both(compute))


@pytest.mark.parametrize(
    ("heads", "rank", "interleaved"),
    [(3, 48, True), (2, 32, False), pytest.param(32, 512, True, marks=pytest.mark.gpu)],
)
def test_latent_attention(dtype, heads, rank, interleaved, every_height):
    plain, value, rotated = 16, 20, 8
    factors = {
        layout.A: random(18, rank, dtype=dtype) / rank**0.5,
        layout.B: random(18, heads * (plain + value), dtype=dtype) / 4,
    }
    pool, rotations = (
        make_pool({(1, 2): factors}, dtype),
        random(PADDED, 2, rotated // 2, dtype=torch.float32) / 2,
    )
    q, kv = (
        random(PADDED, heads, plain + rotated, dtype=dtype),
        random(PADDED, rank + rotated, dtype=dtype),
    )
    start, earlier = (
        random(PADDED, heads, rank, dtype=dtype),
        random(71 * PAGE, rank + rotated, dtype=dtype),
    )

    def compute(ops, rows):
        cache, absorbed, out = earlier.clone(), start.clone(), q.new_zeros(PADDED, heads, value)
        q_rotated = ops.latent_store(q, kv, kv[:, :rank] * 1, rotations, cache, rows, interleaved)
        ops.absorbed_lora(q[..., :plain].contiguous(), absorbed, rows, pool, 2, plain + value, True)
        mixed = ops.attend_latent(absorbed, q_rotated, cache, rows, rank**-0.5)
        ops.absorbed_lora(mixed, out, rows, pool, 2, plain + value, False)
        return torch.cat([q_rotated, absorbed, mixed, out], 2)

    assert_same(*both(compute, layout.latent_group(heads), rank, dtype))


@pytest.mark.parametrize("width", [300, pytest.param(151_937, marks=pytest.mark.gpu)])
def test_cutoff_keeps_the_same_tokens_as_sorting(width):
    torch.manual_seed(0)
    cases = [(width, 1), (1, 1), (40, 1), (width, 0.9), (width, 1e-45), (20, 0.5), (width + 9, 0.3)]
    logits = (3 * random(len(cases), width, dtype=torch.float32)).bfloat16().float()  # with ties
    logits[:, -5:] = -torch.inf
    weights = (logits - logits.amax(1, keepdim=True)).exp()
    top_k, top_p = torch.tensor(cases, dtype=torch.float32, device=DEVICE).split(1, 1)
    found, expected = both(lambda ops, rows: ops.cutoff(weights, top_k, top_p))
    assert torch.equal(found, expected)


def test_cutoff_finds_heavy_weights_that_share_a_column():
    weights = torch.full((3, 5 * 4096), 2.0**-20, device=DEVICE)
    weights[:, 7::4096] = torch.tensor([1, 0.5, 0.25, 0.125, 0.0625], device=DEVICE)
    cases = [(5, 1), (weights.shape[1], 0.95), (5, 0.79)]
    top_k, top_p = torch.tensor(cases, dtype=torch.float32, device=DEVICE).split(1, 1)
    for found in both(lambda ops, rows: ops.cutoff(weights, top_k, top_p)):
        assert found.flatten().tolist() == [0.0625, 0.125, 0.25]


def test_weights_are_exactly_1_at_the_top_and_0_where_ruled_out():
    logits = 5 * random(3, 20_001, dtype=torch.float32) - 40
    logits[:, -5:] = -torch.inf
    temperature = torch.tensor([[1e-5], [0.7], [1e3]], device=DEVICE)
    found, expected = both(lambda ops, rows: ops.weigh(logits, temperature))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-30)
    assert found.amax(1).tolist() == [1, 1, 1] and not found[:, -5:].any()


@pytest.mark.parametrize("width", [20_000, pytest.param(151_937, marks=pytest.mark.gpu)])
def test_draw_lands_on_the_same_kept_token(width):
    torch.manual_seed(0)
    uniform = torch.tensor([0, 0.13, 0.5, 0.77, 1 - 2**-24, 0, 0.4, 0.4], device=DEVICE)[:, None]
    weights = torch.randint(9, (8, width), device=DEVICE) / 8  # sums are exact in any order
    weights[5, :9000], weights[:, -3:], weights[7] = 0.125, 0, torch.nan
    bar = torch.tensor([0, 0, 0.5, 1, 0.5, 0.5, 0.9, 0], device=DEVICE)[:, None]
    found, expected = both(lambda ops, rows: ops.draw(weights, bar, uniform))
    assert found.tolist() == expected.tolist()
    assert (weights.gather(1, found[:, None]) >= bar.clamp(min=0.1))[:7].all()


@pytest.mark.parametrize("drafts", [0, 3])
def test_penalties_change_only_their_own_rows(drafts):
    torch.manual_seed(0)
    logits, seen = random(4, 5000, dtype=torch.float32), torch.randint(6, (3, 5100), device=DEVICE)
    logits[:, -5:] = -torch.inf
    places = torch.tensor([[3, 0, 7, 7, 4500], [0, 2, -1, -1, -1], [1, 2, 9, -1, -1]])
    places = places[:, : 2 + drafts].contiguous().to(DEVICE)
    penalties = torch.tensor([[1.3, 0.5, 0], [1, 0, -2], [0.7, -1, 0.25]], device=DEVICE)

    def compute(ops, rows):
        ops.penalise(own := logits.clone(), seen.int(), places, penalties)
        return own

    found, expected = both(compute)
    torch.testing.assert_close(found, expected)
    assert torch.equal(found[2], logits[2]) and not torch.equal(found[3], logits[3])


def test_gelu_with_a_delta_given_or_expanded(dtype):
    factors = {layout.A: random(4, 16, dtype=dtype) / 4, layout.B: random(4, 40, dtype=dtype) / 2}
    pool, x = make_pool({(1, 1): factors}, dtype), random(PADDED, 16, dtype=dtype)
    gate_up, delta = random(2, PADDED, 80, dtype=dtype)

    def compute(ops, rows):
        ops.shrink(x, partials := ops.lora_partials(x, rows, pool, 2), rows, pool, 1)
        expanded = ops.expand_silu(partials, gate_up, rows, pool, 1, "gelu")
        return torch.cat([expanded, ops.silu_mul(gate_up, delta, "gelu")], 1)

    assert_same(*both(compute))


def test_clamped_gate_and_activations_without_an_up(dtype):
    gate_up, delta, wider = random(3, PADDED, 80, dtype=dtype)
    gate_up[0, 3], gate_up[1, 44] = torch.nan, torch.nan

    def compute(ops, rows):
        x = gate_up[:, :40].contiguous()
        outputs = (
            ops.silu_mul(gate_up, delta, layout.Clamp(1.7, 0.8)),
            ops.activate(gate_up, delta, "relu2"),
            ops.activate(x, None, "gelu", wider[:, 24:64]),
        )
        return torch.cat(outputs, 1).nan_to_num(99)

    assert_same(*both(compute))


def test_add_norm_of_a_normed_output_with_a_scalar_or_in_pieces_or_with_no_norm(dtype):
    residual, x, delta = random(3, PADDED, 48, dtype=dtype)
    saved = {(1, 1): random(48, dtype=dtype), (3, 2): random(12, dtype=dtype)}
    pool = make_pool({at: {layout.WEIGHT: weight} for at, weight in saved.items()}, dtype)
    whole = Norm(random(48, dtype=dtype), 1e-5, 1, 1.0)
    piece, scalar = Norm(random(12, dtype=dtype), 1e-5, 2, gain=0.3), torch.tensor([0.7]).to(DEVICE)

    def compute(ops, rows):
        stream = residual.clone()
        assert ops.add_norm(stream, x, delta, None, rows, pool, 0.5, whole, scalar) is stream
        return torch.cat([stream, ops.add_norm(stream, None, None, piece, rows, pool)], 1)

    assert_same(*both(compute))


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("head_dim", [24, pytest.param(512, marks=pytest.mark.gpu)])
def test_rope_store_with_k_as_v_or_with_only_q(dtype, parts, head_dim):
    qkv, delta = random(2, PADDED, (4 + 2 * (parts - 1)) * head_dim, dtype=dtype)
    norms = tuple(Norm(random(head_dim, dtype=dtype), 1e-6) for _ in "qk")
    rotations, pool = random(PADDED, 2, head_dim // 2, dtype=torch.float32), make_pool({}, dtype)

    def compute(ops, rows):
        cache = torch.zeros(2, 71 * PAGE, 2, head_dim, dtype=dtype, device=DEVICE)
        form = Qkv(parts, normed_values=True)
        q = ops.rope_store(qkv, delta, norms, rotations, cache, rows, pool, form)
        assert cache.any() == (parts == 2)
        return q, cache[:, PAGE:]

    for found, expected in zip(*both(compute), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("groups", "heads", "size", "head_dim"),
    [(1, 2, 20, 12), pytest.param(8, 128, 128, 80, marks=pytest.mark.gpu)],
)
def test_mamba_reads_no_state_at_a_start_and_changes_no_other_lanes(
    dtype, groups, heads, size, head_dim, monkeypatch
):
    monkeypatch.setattr("lorafleet.kernels.recurrent.CHUNKS_AT_ONCE", 2)
    widths = [inner := heads * head_dim, channels := inner + 2 * groups * size, heads]
    product, delta = random(2, PADDED, sum(widths), dtype=dtype)
    z, xbc, dt = zip(product.split(widths, 1), delta.split(widths, 1), strict=True)
    taps, bias = random(channels, 4, dtype=torch.float32) / 2, random(channels, dtype=torch.float32)
    a_log, inputs = torch.linspace(-4, 2, heads).to(DEVICE), random(PADDED, channels, dtype=dtype)
    inputs[:, inner:] /= size**0.5
    scan = layout.Scan(*dt, a_log, *random(2, heads, dtype=torch.float32))
    norm, mixed = Norm(random(inner, dtype=dtype), 1e-6, 2), random(PADDED, inner, dtype=dtype)
    pool = make_pool({(1, 2): {layout.WEIGHT: random(inner, dtype=dtype)}}, dtype)
    shapes = (3, channels), (heads, size, head_dim)
    before = [random(len(CHUNKS) + 1, *shape, dtype=torch.float32) for shape in shapes]
    for state in before:
        state[[start == 0 for _, start, _ in CHUNKS] + [False]] = torch.nan

    def compute(ops, rows):
        tails, states = (state.clone() for state in before)
        outputs = (
            ops.convolve(*xbc, taps, tails, rows, bias),
            ops.selective_scan(inputs, scan, states, rows),
            ops.gate_then_norm(mixed, *z, norm, groups, rows, pool),
        )
        assert torch.equal(tails[-1], before[0][-1]) and torch.equal(states[-1], before[1][-1])
        return *outputs, tails.to(dtype), states.to(dtype)

    for found, expected in zip(*both(compute), strict=True):
        assert_same(found, expected)
