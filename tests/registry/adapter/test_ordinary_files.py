"""Files as people really have them give the same packed bytes as the tidy original."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from lorafleet.registry.planning.planner import make_plan
from support.models import LAYERS, deploy, tokenizer
from support.oracle import edit_config, edit_tensors
from support.plans import assert_refused, packed, plan_of


@pytest.mark.parametrize(
    "config",
    [
        {"fan_in_fan_out": None, "modules_to_save": [], "task_type": None, "enable_lora": None},
        {
            "merge_weights": False,
            "loftq_config": {},
            "megatron_core": "megatron.core",
            "unsloth_fixed": True,
        },
        {"target_modules": None},
        {"target_modules": "all-linear"},
        {"target_modules": r"(?!.*mlp)(?=.*layers).*\.(q|v)_proj"},
        {"layers_to_transform": []},
        {"layers_to_transform": list(range(LAYERS)), "layers_pattern": "layers"},
        {"lora_alpha": 8.0, "r": 4.0, "use_qalora": True, "qalora_group_size": 16},
        {"from_a_later_peft": None, "also": False, "and": [], "more": {}, "last": ""},
        *(
            {"init_lora_weights": init}
            for init in ("gaussian", "eva", "orthogonal", "mica", "nora", False)
        ),
    ],
)
def test_config_of_another_version(deployment, plain, config):
    original = packed(plain, deployment)
    assert packed(edit_config(plain, **config), deployment) == original


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_digest_does_not_depend_on_the_editor(deployment, plain, encoding, newline):
    path, original = plain / "adapter_config.json", plan_of(plain, deployment)
    config = dict(reversed(json.loads(path.read_text()).items()))
    config["target_modules"].reverse()
    path.write_bytes(json.dumps(config, indent="\t").replace("\n", newline).encode(encoding))
    edited = plan_of(plain, deployment)
    assert (edited.digest, edited.modules) == (original.digest, original.modules)


def test_digest_covers_every_file_that_affects_output(deployment, plain):
    digests = {plan_of(plain, deployment).digest}
    (plain / "README.md").write_text("another model card")
    assert plan_of(plain, deployment).digest in digests
    for change in (
        lambda: edit_config(plain, lora_alpha=9),
        lambda: edit_tensors(plain, lambda tensors: next(iter(tensors.values())).mul_(2)),
        lambda: tokenizer().save_pretrained(plain),
        lambda: (plain / "chat_template.jinja").write_text("{{ messages }}"),
        lambda: (plain / "generation_config.json").write_text('{"eos_token_id": 5}'),
    ):
        change()
        digests.add(plan_of(plain, deployment).digest)
    assert len(digests) == 6


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.model.", ""),
        (".weight", ".default.weight"),
        ("model.model.layers", "model.language_model.model.layers"),
        ("model.model.layers", "model.model.language_model.layers"),
    ],
)
def test_keys_are_renamed_and_listed(deployment, plain, old, new):
    original = packed(plain, deployment)
    edit_tensors(plain, lambda tensors: {key.replace(old, new): t for key, t in tensors.items()})
    assert packed(plain, deployment) == original
    renamed = plan_of(plain, deployment).renamed
    assert len(renamed) == 4 * LAYERS
    assert all(saved == canonical.replace(old, new) for saved, canonical in renamed.items())


def test_renames_take_whole_components_only(deployment, plain):
    edit_tensors(
        plain, lambda ts: {k.replace("layers", "_orig_modlayers"): t for k, t in ts.items()}
    )
    assert_refused(plan_of(plain, deployment), "unknown_module")


def test_patterns_match_the_names_as_they_were_saved(deployment, plain):
    original = packed(plain, deployment)
    edit_tensors(
        plain,
        lambda ts: {
            k.replace("model.layers", "model.language_model.layers"): t for k, t in ts.items()
        },
    )
    edit_config(
        plain,
        target_modules=r".*language_model.*",
        lora_alpha=1,
        alpha_pattern={r"language_model\..*": 8},
    )
    assert packed(plain, deployment) == original


@pytest.mark.parametrize("option", ["velora_config", "monteclora_config"])
def test_tensors_that_serve_only_training_are_reported_and_left(base, deployment, adapter, option):
    import peft

    kind = {"velora_config": peft.VeloraConfig, "monteclora_config": peft.MontecloraConfig}[option]
    folder = adapter(base, **{option: kind()})
    with_extras = packed(folder, deployment)
    assert [notice.code for notice in plan_of(folder, deployment).warnings] == ["training_tensors"]
    edit_tensors(
        folder,
        lambda ts: {k: t for k, t in ts.items() if k.endswith(("lora_A.weight", "lora_B.weight"))},
    )
    assert packed(folder, deployment) == with_extras


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_unchanged_base_copy_is_dropped_in_any_dtype(base, deployment, adapter, dtype):
    folder = adapter(base, target_modules=["lm_head", "embed_tokens"])
    assert (
        sum("base_layer.weight" in key for key in load_file(folder / "adapter_model.safetensors"))
        == 2
    )
    plan = plan_of(
        edit_tensors(folder, lambda ts: {k: t.to(dtype) for k, t in ts.items()}), deployment
    )
    assert [module.forms for module in plan.modules] == [["lora"], ["lora"]]
    assert not plan.wide


@pytest.mark.parametrize("zipped", [True, False])
def test_pickle_is_read(deployment, plain, zipped):
    original, weights = packed(plain, deployment), plain / "adapter_model.safetensors"
    torch.save(
        load_file(weights), plain / "adapter_model.bin", _use_new_zipfile_serialization=zipped
    )
    weights.unlink()
    assert packed(plain, deployment) == original


def test_pickle_never_runs_code(deployment, plain, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (plain / "adapter_model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, plain / "adapter_model.bin")
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "no code in it is run")
    assert not (tmp_path / "ran").exists()


def test_other_base_name_and_missing_tensors_are_only_warnings(deployment, plain):
    edit_config(
        plain,
        base_model_name_or_path="mirror/model-bnb-4bit",
        target_modules=["q_proj", "v_proj", "o_proj"],
    )
    plan = plan_of(plain, deployment)
    assert plan.is_full
    assert [notice.code for notice in plan.warnings] == [
        "missing_tensors",
        "base_model_name",
        "base_quantization",
    ]


def test_plain_adapter_is_planned_without_the_bases_weights(base, plain, tmp_path):
    (tmp_path / "config.json").write_bytes((base / "config.json").read_bytes())
    assert make_plan(plain, deploy(tmp_path)).is_full
