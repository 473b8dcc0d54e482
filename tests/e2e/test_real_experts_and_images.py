"""Granite's experts and SmolVLM with a picture, on their real weights, through HTTP."""

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoTokenizer

from support import oracle, vision
from support.cluster import BASE, Cluster

pytestmark = pytest.mark.long

GRANITE, SMOLVLM = (
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)
TEXT = "The keeper of the lighthouse climbed the stairs each evening at dusk, and"


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"])


def flags(stages):
    return [
        "--dtype",
        "float32",
        "--pipeline-parallel-size",
        stages,
        "--max-loras",
        2,
        "--max-lora-rank",
        8,
    ]


def test_granite(adapter, tmp_path):
    base = download(GRANITE)
    parameters = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    folders = {"experts": adapter(base, target_parameters=parameters, strength=0.02), BASE: None}
    prompt, answers = AutoTokenizer.from_pretrained(base).encode(TEXT), {}
    for stages in (1, 2):
        with Cluster(GRANITE, tmp_path / str(stages), *flags(stages)) as cluster:
            assert cluster.add("experts", folders["experts"])["wrapped_modules"] == 5 * 24
            answers[stages] = {name: cluster.score(name, prompt, 8) for name in folders}
    assert answers[1]["experts"][1] != pytest.approx(answers[1][BASE][1], abs=5 * oracle.TOLERANCE)
    for name, folder in folders.items():
        peft = oracle.load_oracle(base, folder)
        errors = [
            oracle.assert_equals_oracle(peft, prompt, *each[name]) for each in answers.values()
        ]
        print(f"Granite, {name}: largest error {max(errors):.1e}")
        del peft


def test_smolvlm(adapter, tmp_path):
    base, question = download(SMOLVLM), "What shape and colour is this?"
    picture = Image.new("RGB", (640, 150), "white")  # wide, so that it is cut into few tiles
    ImageDraw.Draw(picture).ellipse((260, 15, 380, 135), "red")
    targets = ["q_proj", "v_proj", "fc1", "proj", "lm_head", "embed_tokens"]
    folders = {"all-parts": adapter(base, target_modules=targets, strength=0.02), BASE: None}
    prompt, replies, scores = AutoTokenizer.from_pretrained(base).encode(TEXT), {}, {}
    for stages in (1, 2):
        with Cluster(SMOLVLM, tmp_path / str(stages), *flags(stages)) as cluster:
            cluster.add("all-parts", folders["all-parts"])
            for name in folders:
                replies[name, stages] = vision.ask(
                    cluster, name, vision.data_url(picture), text=question
                )
                scores[name, stages] = cluster.score(name, prompt)
    assert scores["all-parts", 1][1] != pytest.approx(scores[BASE, 1][1], abs=5 * oracle.TOLERANCE)
    for (name, stages), reply in replies.items():
        seeing = vision.assert_sees_as_peft(reply, base, folders[name], [picture], question)
        reading = oracle.assert_equals_oracle(
            oracle.load_oracle(base, folders[name]), prompt, *scores[name, stages]
        )
        print(f"SmolVLM, {name}, {stages} stages: errors {seeing:.1e} and {reading:.1e}")
        print(reply.choices[0].message.content)
