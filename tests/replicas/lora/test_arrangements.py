"""A load repeats no work for each site that an adapter of the same arrangement has done."""

import json

import pytest

from lorafleet.registry.storage.store import packed_folder
from lorafleet.replicas.lora import host_cache
from lorafleet.replicas.lora.slot_pool import SlotPool
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline


@pytest.fixture
def pipeline(model, adapter):
    with Pipeline(deploy(model("llama")), max_loras=None) as own:
        assert own.ask(prompt(5), own.add(adapter(model("llama")))).failure is None
        yield own


def test_an_adapter_that_was_trained_alike_is_neither_checked_nor_mapped(
    pipeline, model, adapter, monkeypatch
):
    monkeypatch.delattr(host_cache, "_check_site")
    monkeypatch.delattr(SlotPool, "_map")
    folder = adapter(model("llama"), seed=1)
    answer = pipeline.ask(prompt(9), pipeline.add(folder))
    peft = oracle.load_oracle(model("llama"), folder)
    oracle.assert_equals_oracle(peft, prompt(9), answer.tokens, answer.logprobs)


@pytest.mark.parametrize("field", range(5), ids=["path", "layer", "offset", "size", "checksum"])
def test_a_manifest_that_differs_in_one_place_is_found_damaged(pipeline, model, adapter, field):
    ref = pipeline.add(adapter(model("llama"), seed=1))
    folder = pipeline.folder / "store" / packed_folder(ref.key, pipeline.deployment.fingerprint)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["sites"][-1][field] = manifest["sites"][0][field]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert pipeline.ask(prompt(5), ref).failure.code == "adapter_damaged"
