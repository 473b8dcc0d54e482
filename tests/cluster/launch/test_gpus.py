"""A driver or card that cannot serve is named before anything is downloaded."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from lorafleet.cluster.config.settings import load_settings
from lorafleet.cluster.launch.gpus import inspect_cards, suited_to
from lorafleet.registry.errors import SetupError
from support.cluster import COMMAND
from support.hub import local_hub
from support.models import deploy

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
T4, L4, H100 = ("Tesla T4", 7, 5), ("L4", 8, 9), ("H100", 9, 0)


@pytest.fixture
def cards(monkeypatch):
    """Has torch answer as a build for CUDA 13 does on a machine with these cards."""

    def inspect(present, fault=None, **flags):
        def init():
            if fault:
                raise RuntimeError(fault)

        found = [SimpleNamespace(name=n, major=a, minor=b, total_memory=1) for n, a, b in present]
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
        return inspect_cards(load_settings({"model": "m", **flags}), through_ray=False)

    return inspect


@pytest.mark.parametrize(
    ("present", "flags", "named"),
    [
        ([L4], {"fault": "too old (found version 12040)"}, "CUDA 13.0.* driver 580.*12040"),
        ([("Tesla P100", 6, 0)], {}, r"Triton .* P100 \(compute capability 6.0\)"),
        ([("Tesla V100", 7, 0)], {}, "no code for a Tesla V100.*only for sm_75"),
        ([H100, ("GT 1030", 6, 1)], {"pipeline_parallel_size": 2}, "GT 1030"),
        ([T4], {"dtype": "bfloat16"}, "T4.*Pass --dtype float16"),
        ([("A100", 8, 0)], {"kv_cache_dtype": "fp8"}, "fp8 needs .* 8.9 .* A100"),
    ],
)
def test_what_cannot_serve_is_named(cards, present, flags, named):
    with pytest.raises(SetupError, match=named):
        cards(present, **flags)


@pytest.mark.parametrize("card", [T4, L4, H100, ("A later one", 13, 0)])
def test_a_card_that_torch_has_code_for_passes_beside_one_that_is_not_needed(cards, card):
    assert [found.name for found in cards([card, ("GT 1030", 6, 1)])] == [card[0]]


def test_a_card_without_bfloat16_serves_in_float16_and_says_so(cards, model, caplog):
    deployment = deploy(model("llama"), "bfloat16")
    assert suited_to(cards([L4]), deployment) is deployment and not caplog.text
    assert suited_to(cards([T4]), deployment).dtype == torch.float16
    assert "T4" in caplog.text and "float16" in caplog.text


@pytest.mark.long
def test_serve_without_a_working_gpu_stops_before_it_asks_the_hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with local_hub(monkeypatch, {"main": {"config.json": b"{}"}}) as hub:
        own = {"HF_ENDPOINT": constants.ENDPOINT, "CUDA_VISIBLE_DEVICES": ""}
        flags = ["--device", "cuda", "--port", "0", "--state-dir", tmp_path]
        command = [*COMMAND, "serve", "org/repo", *flags]
        done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
    assert (done.returncode, hub.requests) == (2, [])
    assert f"torch {torch.__version__}" in done.stderr.splitlines()[-1]
