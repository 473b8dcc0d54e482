"""Each setting of generation_config.json, the adapter's or the base's, is applied or reported."""

import json
import shutil

import pytest
from transformers import GenerationConfig

from lorafleet.cluster.launch.preflight import warn_of_generation_settings
from lorafleet.cluster.params.generation import CompletionBody
from support.models import deploy
from support.plans import assert_refused, dialect_of, plan_of, warnings_of

NAME = "generation_config.json"


def write(folder, settings):
    (folder / NAME).write_text(json.dumps(settings))
    return folder


@pytest.fixture
def base_with(base, tmp_path):
    return lambda settings: deploy(write(shutil.copytree(base, tmp_path / "base"), settings))


@pytest.mark.parametrize(
    ("of_base", "of_adapter", "of_request", "temperature"),
    [
        ({}, {}, {}, 1),
        ({}, {"do_sample": False}, {}, 0),
        ({}, {"do_sample": 0, "temperature": 0.7}, {}, 0),
        ({"do_sample": True, "temperature": 0.6}, {"do_sample": False}, {}, 0),
        ({}, {"do_sample": False}, {"temperature": 0.5}, 0.5),
        ({"do_sample": False}, {}, {}, 0),
        ({"do_sample": False}, {"do_sample": True}, {}, 1),
        ({"do_sample": False, "temperature": 0.6}, {"do_sample": True}, {}, 0.6),
        ({"do_sample": False}, {"temperature": 0.7}, {}, 0.7),
    ],
)
def test_do_sample_false_is_greedy_until_the_adapter_or_the_request_says_otherwise(
    base_with, plain, of_base, of_adapter, of_request, temperature
):
    dialect = dialect_of(write(plain, of_adapter), base_with(of_base))
    sampling = CompletionBody(prompt="", **of_request).sampling(dialect, 16, 0, None)
    assert sampling.temperature == temperature


@pytest.mark.parametrize(
    "setting",
    [
        {"forced_eos_token_id": 2},
        {"forced_bos_token_id": 0},
        {"max_new_tokens": 20},
        {"max_length": 100},
        {"min_new_tokens": 1},
        {"stop_strings": ["###"]},
        {"suppress_tokens": [5]},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"presence_penalty": 1.5},
        {"do_sample": "no"},
    ],
    ids=str,
)
def test_setting_that_is_not_applied_is_named(deployment, plain, setting):
    plan = plan_of(write(plain, setting), deployment)
    assert plan.verdict(strict=True) is None
    assert repr(*setting) in warnings_of(plan)["settings_not_applied"]


def test_transformers_defaults_and_settings_without_bearing_are_no_warning(deployment, plain):
    settings = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert warnings_of(plan_of(write(plain, settings), deployment)) == {}
    settings = {"max_length": 131072, "pad_token_id": 1, "cache_implementation": "hybrid"}
    assert warnings_of(plan_of(write(plain, settings), deployment)) == {}


def test_value_out_of_range_names_its_file_and_setting(deployment, plain):
    plan = plan_of(write(plain, {"top_p": 7}), deployment)
    assert_refused(plan, "invalid_adapter", f"{NAME} has", "top_p")
    assert "tokenizer" not in plan.refused.message


def test_operator_is_told_of_the_bases_settings_that_are_not_applied(deployment, base_with, caplog):
    warn_of_generation_settings(deployment)
    assert caplog.messages == []
    warn_of_generation_settings(base_with({"do_sample": False, "max_new_tokens": 2048}))
    (message,) = caplog.messages
    assert "'max_new_tokens'" in message and "do_sample" not in message
