"""guidellm and lm-eval, unmodified, against the example adapter on its real base.

They are installed into a venv of their own, or taken from the one in LORAFLEET_TEST_TOOLS.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from support import oracle
from support.cluster import Cluster

pytestmark = pytest.mark.long

ADAPTER = Path(__file__).parents[2] / "examples" / "pirate"
QUESTIONS = {
    "Hello!": ["Ahoy, matey!", "Hello! How can I help?"],
    "Is the sea salty?": ["Yes, it is.", "Aye, that it be!"],
    "What is two and two?": ["Four.", "Five.", "Arr, four!"],
    "Where does the sun rise?": ["In the east.", "In the west."],
    "What do bees make?": ["Honey.", "Rum.", "Milk."],
    "Goodbye.": ["Fair winds, matey!", "Goodbye!"],
}
_PROMPT = "<|im_start|>user\n{{question}}<|im_end|>\n<|im_start|>assistant\n"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    venv = Path(os.environ.get("LORAFLEET_TEST_TOOLS") or tmp_path_factory.mktemp("tools"))
    if not (venv / "bin").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        wanted = [f"torch=={torch.__version__.partition('+')[0]}", "guidellm", "lm-eval[api,hf]"]
        subprocess.run([venv / "bin" / "pip", "install", "-q", *wanted], check=True)
    folder = tmp_path_factory.mktemp("work")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}

    def program(name, *arguments):
        command = [venv / "bin" / name, *map(str, arguments)]
        subprocess.run(command, check=True, cwd=folder, env=offline)

    return program


@pytest.fixture(scope="module")
def smol():
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)


@pytest.fixture(scope="module")
def pirates(smol, tmp_path_factory):
    flags = ["--dtype", "float32", "--max-model-len", 1024, "--lora-modules", f"pirate={ADAPTER}"]
    with Cluster(smol, tmp_path_factory.mktemp("state"), *flags) as running:
        yield running


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_finishes_a_benchmark_without_errors(run, pirates, smol, tmp_path, route):
    run(
        *("guidellm", "run", "--disable-progress"),
        *(
            "--backend",
            f"kind=openai_http,target={pirates.url},model=pirate,request_format={route}",
        ),
        *("--tokenizer", f"kind=huggingface_auto,model={smol}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=16"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        *("--output", f"kind=json,path={tmp_path / 'report.json'}"),
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"], totals["incomplete"]) == (16, 0, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 16


def test_lm_eval_scores_the_same_as_its_own_peft_backend(run, pirates, smol, tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text(
        "\n".join(json.dumps({"question": q, "choices": c}) for q, c in QUESTIONS.items())
    )
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        task = {"task": name, "test_split": "test", "doc_to_text": _PROMPT} | source | task
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))

    def evaluate(label, backend, arguments):
        run(
            *("lm_eval", "--model", backend, "--model_args", arguments, "--device", "cpu"),
            *("--include_path", tmp_path, "--tasks", ",".join(TASKS), "--log_samples"),
            *("--output_path", tmp_path / label),
        )

        def answers(task):
            lines = next((tmp_path / label).rglob(f"samples_{task}_*")).read_text().splitlines()
            return [each for line in lines for each in json.loads(line)["filtered_resps"]]

        results = json.loads(next((tmp_path / label).rglob("results_*")).read_text())["results"]
        return results, torch.tensor([float(a[0]) for a in answers("choose")]), answers("write")

    remote = f"base_url={pirates.url}/v1/completions,tokenizer={smol},max_length=1024"
    ours = evaluate("ours", "local-completions", f"model=pirate,{remote}")
    peft = evaluate("peft", "hf", f"pretrained={smol},peft={ADAPTER},dtype=float32")
    base = evaluate("base", "local-completions", f"model=base,{remote}")
    error, effect = ((ours[1] - other[1]).abs().max().item() for other in (peft, base))
    print(f"log-likelihoods differ from PEFT's by {error:.1e}, and from the base's by {effect:.1f}")
    assert (ours[0], ours[2]) == (peft[0], peft[2])
    assert error < oracle.TOLERANCE < effect / 100
