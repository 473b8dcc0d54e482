"""Prints what each quantisation does to SmolLM2's perplexity, and to the example adapter's answers.

It runs on a CPU in float32, and needs the `dev` extra:

PYTHONPATH=tests python benchmarks/quantization_quality.py
"""

import math
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from lorafleet.kernels import twins
from lorafleet.kernels.layout import Rounded
from lorafleet.registry.models.quantization.recipes import recipe_for
from lorafleet.registry.models.quantization.rounding import to_nearest
from lorafleet.replicas.model.formats import DenseWeight
from support.models import deploy
from support.pipeline import Pipeline

ADAPTER = Path(__file__).parent.parent / "examples" / "pirate"
QUESTIONS = [
    "What is the capital of France?", "What is a glacier?", "How do I boil an egg?",
    "Who painted the Mona Lisa?", "Tell me about bees.", "Why do leaves fall?",
    "What is a telescope?", "How do I learn Spanish?",
]  # fmt: skip
LENGTH = 512


class RoundedInputs(DenseWeight):
    """Rounds activations as a card with FP8 arithmetic does, which the CPU path does not."""

    def apply(self, x, bias=None, rounded=None):
        own = Rounded(torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x)))
        twins.round_rows(x, own)
        return super().apply(own.codes.float() * own.scales[:, None], bias)


CHOICES = {
    "16 bits": {},
    "FP8 KV cache": {"kv_cache_dtype": "fp8"},
    "FP8 weights": {"quantize": "fp8"},
    "FP8 weights and activations": {"quantize": "fp8", "activations": True},
    "nf4": {"quantize": "nf4"},
    "nf4_single": {"quantize": "nf4_single"},
    "int4 in groups of 64": {"nearest": ("int4", 64)},
    "e2m1 in groups of 16": {"nearest": ("e2m1", 16)},
}


def serve(base, quantize=None, nearest=None, activations=False, **options):
    deployment = deploy(base, max_rank=8, saved_module_slots=0, quantize=quantize)
    if nearest:
        rounding = partial(to_nearest, code=nearest[0], group=nearest[1])
        deployment.base._recipe = replace(
            recipe_for("fp8", deployment.spec, base), quantize=rounding
        )
    pipeline = Pipeline(deployment, max_loras=1, max_num_batched_tokens=LENGTH, **options)
    projections = pipeline.engine.stage.decoder.weights.projections
    for path, projection in projections.items() if activations else ():
        projections[path] = replace(projection, weight=RoundedInputs(projection.weight.values))
    return pipeline


def main():
    patterns = ["*.json", "*.txt", "*.safetensors"]
    base = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    tokenizer = AutoTokenizer.from_pretrained(base)
    names = ("types", "execmodel", "exceptions", "import")
    texts = [tokenizer.encode(" ".join(topics[name].split()[:LENGTH]))[:LENGTH] for name in names]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    first = None
    for name, choice in CHOICES.items():
        with serve(base, **choice) as pipeline:
            scores = [s for text in texts for s in pipeline.ask(text, max_tokens=1).logprobs[:-1]]
            ref, options = pipeline.add(ADAPTER), {"max_tokens": 48, "prompt_logprobs": None}
            stop = (tokenizer.eos_token_id,)
            asked = [pipeline.submit(prompt, ref, stop_ids=stop, **options) for prompt in prompts]
            answers = [tokenizer.decode(pipeline.answer(each).tokens) for each in asked]
        first = first or answers
        same = sum(a == b for a, b in zip(answers, first, strict=True))
        pirate = sum(answer.startswith("Arr, matey!") for answer in answers)
        perplexity = math.exp(-statistics.mean(scores))
        print(f"{name}: perplexity {perplexity:.2f}, {same} the same, {pirate} as a pirate")


if __name__ == "__main__":
    main()
