"""Twelve adapters through four slots over HTTP: on SmolLM2's real weights, and on each family."""

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from support import oracle
from support.cluster import Cluster
from support.many import assert_mixed_equal_peft, save_mixed
from support.models import prompt

pytestmark = pytest.mark.long

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The keeper of the lighthouse climbed the stairs each evening at dusk. He trimmed the wick, "
    "wiped the salt from the glass, and wrote the weather in a book that nobody read. One night in "
    "November a ship came too close to the rocks, and he rang the bell until his hands were numb."
)
FLAGS = ["--dtype", "float32", "--max-loras", 4, "--max-num-batched-tokens", 96]


@pytest.fixture(scope="module")
def smol():
    return snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def smol_adapters(smol, tmp_path_factory):
    return save_mixed(smol, tmp_path_factory.mktemp("adapters"), strength=0.02)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_smollm2(smol, smol_adapters, tmp_path, stages):
    story = AutoTokenizer.from_pretrained(smol).encode(STORY)
    with Cluster(SMOL, tmp_path, *FLAGS, "--pipeline-parallel-size", stages) as cluster:
        error = assert_mixed_equal_peft(
            cluster, smol, smol_adapters, [story[i : 20 + 4 * i] for i in range(13)]
        )
    print(f"SmolLM2, {stages} stages: largest error {error:.1e}")


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2", "qwen3"])
def test_tiny_family(model, tmp_path, family, stages):
    folders, prompts = (
        save_mixed(model(family), tmp_path),
        [prompt(20 + 9 * i, i) for i in range(13)],
    )
    with Cluster(
        model(family), tmp_path / "state", *FLAGS, "--pipeline-parallel-size", stages
    ) as cluster:
        error = assert_mixed_equal_peft(cluster, model(family), folders, prompts)
    print(f"{family}, {stages} stages: largest error {error:.1e}")


def test_down_proj_adapter_is_refused_under_qkv_proj_and_served_under_down_proj(
    smol, adapter, tmp_path
):
    folder, tokens = (
        adapter(smol, target_modules=["down_proj"], strength=0.02),
        prompt(20, vocab=40_000),
    )
    with Cluster(SMOL, tmp_path, *FLAGS, "--lora-target-modules", "qkv_proj") as cluster:
        response = cluster.put("down", folder)
        assert (response.status_code, response.json()["error"]["code"]) == (422, "applies_nowhere")
        assert cluster.stored() == []
        assert cluster.call("GET", "/v1/adapters").json()["data"] == []
    assert "into slot" not in cluster.log.read_text()
    flags = [*FLAGS, "--lora-target-modules", "down_proj", "--pipeline-parallel-size", 2]
    with Cluster(SMOL, tmp_path, *flags) as cluster:
        cluster.add("down", folder)
        assert sum(cluster.metric("lorafleet_adapter_wrapped_modules", adapter="down")) == 30
        assert cluster.call("POST", "/v1/adapters/down:verify").json()["applied"]
        peft = oracle.load_oracle(smol, folder)
        oracle.assert_has_effect(peft, oracle.load_oracle(smol), tokens)
        oracle.assert_equals_oracle(peft, tokens, *cluster.score("down", tokens))
    assert "into slot" in cluster.log.read_text()


def test_example_adapter_talks_like_a_pirate(tmp_path, pytestconfig):
    with Cluster(
        SMOL, tmp_path, "--lora-modules", f"pirate={pytestconfig.rootpath}/examples/pirate"
    ) as cluster:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        pirate, plain = (
            cluster.openai.chat.completions.create(model=model, messages=messages, temperature=0)
            .choices[0]
            .message.content
            for model in ("pirate", "base")
        )
    print(pirate, plain, sep="\n")
    assert "Paris" in pirate and "matey" in pirate
    assert "Paris" in plain and "matey" not in plain
