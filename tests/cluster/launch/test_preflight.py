"""What a start reads before any replica runs, and in how much memory."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafleet.cluster.config.settings import load_settings
from lorafleet.cluster.deploy import known_weights
from lorafleet.cluster.launch.preflight import prepare
from lorafleet.registry.limits import GIB
from lorafleet.registry.models.checkpoint import Checkpoint
from support.models import deploy
from support.tenants import OwnRedis

_PREPARE = """
import resource, sys
from lorafleet.cluster.config.settings import load_settings
from lorafleet.cluster.launch.preflight import prepare

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

idle = peak()
prepare(load_settings({"model": sys.argv[1], "state_dir": sys.argv[2]}), sys.argv[3], False)
print(peak() - idle)
"""


@pytest.fixture
def redis():
    with OwnRedis() as server:
        yield server


def test_weights_are_hashed_again_only_if_they_changed_or_a_stage_found_others(
    model, redis, tmp_path, monkeypatch, one_sandbox
):
    folder = shutil.copytree(model("llama"), tmp_path / "base")
    hashed, digest = [], Checkpoint.digest
    monkeypatch.setattr(Checkpoint, "digest", lambda *own: hashed.append(own) or digest(*own))
    flags = {"model": str(folder), "state_dir": tmp_path / "state", "allow_base_change": True}

    def start():
        hashed.clear()
        blueprint = prepare(load_settings(flags), redis.url, False)
        assert blueprint.deployment.base.checksums
        return blueprint, blueprint.deployment.base_identity, bool(hashed)

    first, identity, read = start()
    assert read and identity == deploy(folder).base_identity
    assert start()[1:] == (identity, False)
    known_weights.forget(first)
    assert start()[1:] == (identity, True)

    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] += 1
    save_file(tensors, folder / "model.safetensors")
    _, other, read = start()
    assert read and other != identity


@pytest.mark.long
def test_a_model_with_mixtrals_layers_is_prepared_in_under_2_gib(model, redis, tmp_path):
    """Four layers of Mixtral-8x7B: 11 GiB, in which one weight of all experts has 1.75."""
    folder = shutil.copytree(model("mixtral"), tmp_path / "mixtral")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = json.loads((folder / "config.json").read_text()) | sizes
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {}
    for name, shape in deploy(folder).base.shapes.items():
        block, _, leaf = name.partition(".mlp.experts.")
        halves = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(leaf, ())
        for expert, half in ((e, half) for e in range(8) for half in halves):
            key = f"{block}.block_sparse_moe.experts.{expert}.{half}.weight"
            shapes[key] = shape[1] // len(halves), shape[2]
        if not halves:
            shapes[name] = shape
    assert write_zeros(folder / "model.safetensors", shapes) > 10 * GIB

    command = [sys.executable, "-c", _PREPARE, folder, tmp_path / "state", redis.url]
    above_idle = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(f"{above_idle / GIB:.2f} GiB above idle")
    assert above_idle < 2 * GIB


def write_zeros(path, shapes):
    """Writes a safetensors file whose tensors take no room on disk, and returns their size."""
    header, end = {}, 0
    for key, shape in shapes.items():
        start, end = end, end + torch.bfloat16.itemsize * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return end
