"""The bytes of a step at the published shapes, against sums that are written out here."""

from pathlib import Path

import pytest

from lorafleet.cluster.bench.step_cost import step_bytes
from support.models import deploy

CONFIGS = Path(__file__).parents[3] / "configs"
BATCH = 32


def measured(shape, context, chosen=0):
    return step_bytes(deploy(CONFIGS / shape, "bfloat16"), BATCH, context, chosen)


def close(count):
    """The sums leave out norms and biases, and the embeddings' rows."""
    return pytest.approx(count, rel=1e-3)


def test_a_recurrent_state_is_read_and_written_and_only_attention_has_a_cache():
    delta_net = 4096 * (8192 + 4096 + 2 * 32 + 4096)
    attention = 4096 * (8192 + 2 * 1024 + 4096)
    weights = 24 * delta_net + 8 * attention + 32 * 3 * 4096 * 12288 + 248320 * 4096
    state, cache = 24 * (32 * 128 * 128 + 3 * 8192), 8 * 2 * 1024 * 1000
    assert measured("qwen3.5-9b", 1000) == close(2 * weights + BATCH * (2 * 4 * state + 2 * cache))


def test_only_the_chosen_experts_count():
    weights = 48 * (2048 * (2 * 4096 + 2 * 512 + 128) + 50 * 3 * 2048 * 768) + 151936 * 2048
    assert measured("qwen3-30b-a3b", 300, 50) == close(2 * (weights + BATCH * 48 * 2 * 512 * 300))


def test_a_sliding_layer_reads_only_its_window():
    weights = 24 * (2880 * (2 * 4096 + 2 * 512 + 32) + 20 * 3 * 2880 * 2880) + 201088 * 2880
    cache = 12 * 2 * 512 * (128 + 5000)
    assert measured("gpt-oss-20b", 5000, 20) == close(2 * (weights + BATCH * cache))


def test_a_shared_cache_counts_once_and_the_per_layer_table_only_by_its_rows():
    heads = 35 * 256 + 7 * 512  # a head of every layer
    own_heads = 20 * 256 + 4 * 512  # and of the layers that have keys and values
    layers = 2 * 8 * heads + 2 * 2 * own_heads + 42 * (3 * 10240 + 3 * 256)
    cache = 2 * 2 * (20 * 256 * 512 + 4 * 512 * 5000)
    assert measured("gemma-4-e4b", 5000) == close(2 * (2560 * (layers + 262144) + BATCH * cache))
