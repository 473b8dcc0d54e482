"""Hashing the base in blocks, and checking each weight as it is read."""

import pickle
import shutil

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

from lorafleet.registry.models import tensor_files
from lorafleet.registry.models.checksums import OtherWeights
from support.models import deploy
from support.quantized import save_quantized, save_unsloth_gpt_oss


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", 1000)


def identity_of_whole_tensors(folder):
    """The identity as release 0.1.0 defined it."""
    base = deploy(folder).base
    whole = (base.read(name).flatten().view(torch.uint8).numpy() for name in sorted(base.shapes))
    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, whole)))


def change(folder, ending, make):
    tensors = load_file(path := folder / "model.safetensors")
    key = max(key for key in tensors if key.endswith(ending))
    save_file(tensors | {key: make(tensors[key])}, path)


def read_all(base):
    for name in base.shapes:
        base.read_held(name)


# Their weights are whole, joined from experts, cut from a fused module, and transposed.
@pytest.mark.parametrize("name", ["llama", "mixtral", "phi3", "gpt-oss"])
def test_blocks_give_the_identity_of_whole_tensors(model, name):
    deployment = deploy(model(name))
    assert deployment.base_identity == identity_of_whole_tensors(model(name))
    read_all(deployment.base)  # which checks each


def test_gpt_oss_with_a_module_for_each_expert_is_the_same_base(tmp_path):
    apart, fused = map(deploy, save_unsloth_gpt_oss(tmp_path, None))
    assert apart.base_identity == fused.base_identity
    read_all(apart.base)


def test_experts_of_several_dtypes_are_hashed_as_they_are_joined(model, tmp_path):
    folder = shutil.copytree(model("mixtral"), tmp_path / "mixed")
    change(folder, "experts.1.w2.weight", torch.Tensor.bfloat16)
    deployment = deploy(folder)
    assert deployment.base_identity == identity_of_whole_tensors(folder)
    read_all(deployment.base)


@pytest.mark.parametrize(
    ("name", "form", "ending"),
    [
        ("llama", None, "v_proj.weight"),
        ("mixtral", None, "experts.1.w3.weight"),
        ("llama", "awq", "down_proj.scales"),
    ],
)
def test_a_process_with_other_files_names_the_weight(model, tmp_path, name, form, ending):
    if form:
        folder, _ = save_quantized(name, form, tmp_path)
    else:
        folder = shutil.copytree(model(name), tmp_path / name)
    deployment = deploy(folder)
    _ = deployment.fingerprint
    sent = pickle.dumps(deployment)
    read_all(pickle.loads(sent).base)
    change(folder, ending, lambda tensor: tensor * 2)
    with pytest.raises(OtherWeights, match=r"layers\.\d\.\S+_proj\S* in \S+model.safetensors"):
        read_all(pickle.loads(sent).base)


def test_the_stamp_follows_the_weights_and_the_config(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    files = deploy(folder).files
    stamps = [files.stamp(), files.stamp()]
    change(folder, "v_proj.weight", lambda tensor: tensor * 2)
    stamps.append(files.stamp())
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    assert stamps[0] == stamps[1] and len({*stamps, files.stamp()}) == 3
