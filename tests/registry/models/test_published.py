"""The settings of published checkpoints are accepted, and every tensor of theirs has its place.

The loader is given a file with the checkpoint's own names and shapes, where those are known. For
the others it gets those of the model that transformers builds from the config.
"""

import pytest
import torch
import transformers

from lorafleet.registry.errors import SetupError
from support.published_configs import PUBLISHED, published
from support.published_tensors import TENSORS, expand, write_hollow

# It has 42,683 tensors.
SLOW = pytest.param("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", marks=pytest.mark.long)


def of_transformers(name, folder):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = getattr(transformers, PUBLISHED[name][1])(config)
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del shapes["lm_head.weight"]
    return shapes


def load(deployment, folder, shapes):
    """Reads the last norm. The first read has the loader check all of the file's tensors."""
    spec, path = deployment.spec, folder / "model.safetensors"
    write_hollow(path, shapes)
    try:
        return deployment.base.read(f"{spec.prefix}.{spec.traits.final_norm}.weight")
    finally:
        path.unlink()


@pytest.mark.parametrize("name", [SLOW if name in SLOW.values else name for name in PUBLISHED])
def test_every_tensor_of_a_published_checkpoint_is_explained(tmp_path, name):
    deployment, settings = published(name, tmp_path), PUBLISHED[name][2]
    shapes = expand(TENSORS[name]) if name in TENSORS else of_transformers(name, tmp_path)
    text = settings.get("text_config", settings)
    assert load(deployment, tmp_path, shapes).shape == (text["hidden_size"],)
    assert deployment.spec.rope.max_positions == text.get("max_position_embeddings", 131072)


@pytest.mark.parametrize(
    ("tensor", "shape"),
    [
        ("model.language_model.layers.20.self_attn.v_norm.weight", (256,)),
        ("model.language_model.layers.14.self_attn.k_proj.weight", None),
        ("model.vision_tower.encoder.layers.3.mlp.up_proj.input_max", None),
        ("model.language_model.layers.15.mlp.up_proj.weight", (6144, 1536)),
    ],
    ids=["stray", "missing", "missing clamp", "misshapen"],
)
def test_one_odd_tensor_among_them_is_named(tmp_path, tensor, shape):
    name = "google/gemma-4-E2B-it"
    shapes = expand(TENSORS[name]) | {tensor: shape}
    with pytest.raises(SetupError, match=tensor):
        load(
            published(name, tmp_path), tmp_path, {k: s for k, s in shapes.items() if s is not None}
        )
