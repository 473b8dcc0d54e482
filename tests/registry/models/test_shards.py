"""How a model divides among shards: every number is held, and no more often than it must be."""

import math

import pytest
import torch

from lorafleet.cluster.config.blueprint import describe
from lorafleet.cluster.config.settings import load_settings
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.cuts import Shard
from lorafleet.registry.models.quantization.quantized import Quantized
from lorafleet.registry.models.shard_view import shard_view
from lorafleet.registry.models.shards import divide, shard_counts
from support.models import deploy, save_model
from support.published_configs import PUBLISHED, published


def numbers(sites):
    return sum(math.prod(site.weight_shape) for site in sites.values() if not site.tower)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_divides_evenly_and_nothing_is_lost(tmp_path, name):
    deployment = published(name, tmp_path)
    count = 5 if name == "microsoft/phi-4" else 4  # it has 10 KV heads
    assert {1, 2, count} <= set(shard_counts(deployment.spec))
    parts = [divide(deployment.spec, Shard(i, count)) for i in range(count)]
    assert max(numbers(part.sites) for part in parts) < 1.15 * numbers(deployment.sites) / count
    for path, site in deployment.sites.items():
        if path not in parts[0].cuts:
            assert parts[0].sites[path] == site
            continue
        cuts = [part.cuts[path] for part in parts]
        if cuts[0].inputs:
            assert [len(cut.inputs) for cut in cuts] == [part.sites[path].inputs for part in parts]
            assert [0, *(c.inputs.stop for c in cuts)] == [
                *(c.inputs.start for c in cuts),
                site.inputs,
            ]
        elif cuts[0].outputs:
            widths = [sum(map(len, cut.outputs)) for cut in cuts]
            assert widths == [part.sites[path].outputs for part in parts]
            spans = {span for cut in cuts for span in cut.outputs}
            assert sum(map(len, spans)) == site.outputs


def test_a_shards_cache_has_its_own_kv_heads_or_one_that_it_shares(model):
    spec = deploy(model("llama")).spec
    for count, starts in ((2, [0, 16]), (4, [0, 0, 16, 16])):
        parts = [divide(spec, Shard(i, count)) for i in range(count)]
        assert {part.spec.attention.cache_shape(5) for part in parts} == {(2, 5, 1, 16)}
        keys = [part.cuts["model.layers.0.self_attn.k_proj"].outputs for part in parts]
        assert keys == [(range(start, start + 16),) for start in starts]


@pytest.mark.parametrize(
    ("changes", "size", "cause", "sizes"),
    [
        ({}, 3, "4 attention heads", "1, 2, 4"),
        ({}, 8, "4 attention heads", "1, 2, 4"),
        (
            {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 4},
            6,
            "4 KV heads",
            "1, 2, 4, 12",
        ),
    ],
)
def test_a_size_that_cannot_divide_the_model_names_those_that_can(
    tmp_path, changes, size, cause, sizes
):
    flags = {"model": str(save_model("llama", tmp_path, **changes)), "tensor_parallel_size": size}
    with pytest.raises(SetupError) as error:
        describe(load_settings(flags), on_gpu=False)
    assert str(error.value) == (
        f"--tensor-parallel-size {size} cannot divide the model's {cause}. It can be {sizes}."
    )


def test_a_shard_keeps_no_reference_to_the_whole_weight(model):
    view = shard_view(deploy(model("llama")), Shard(1, 2))
    for site in view.sites.values():
        weight = view.base.read(site.weight_name)
        assert weight.shape == site.weight_shape and weight.is_contiguous()
        assert weight.untyped_storage().nbytes() == weight.nbytes


@pytest.mark.parametrize("experts", [(), (3,)])
@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("group", [32, 128, 208])
@pytest.mark.parametrize("inputs", [range(48), range(48, 144), range(128, 208)])
def test_some_columns_of_a_quantised_weight_keep_their_values(experts, reordered, group, inputs):
    torch.manual_seed(0)
    by_group = (*experts, 8, -(-208 // group))
    codes, zeros = (torch.randint(16, shape).byte() for shape in ((*experts, 8, 208), by_group))
    order = torch.rand(*experts, 208).argsort() if reordered else None
    whole = Quantized("int4", codes, torch.rand(by_group), group, zeros, order)
    part = whole.by_columns(inputs)
    expected = whole.dequantize()[..., inputs.start : inputs.stop]
    assert torch.equal(part.dequantize()[..., : len(inputs)], expected)
    assert part.group % 16 == 0
    assert part.codes.shape[-1] <= len(inputs) + reordered * 15 * by_group[-1]
