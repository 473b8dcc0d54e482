"""An adapter that is really trained to extract JSON takes few steps with drafts. Run with -s."""

import json
import random

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import deploy
from support.pipeline import Pipeline

# Training takes the first half of each list, and the test the second.
GOODS = [
    "steel bolts", "oak planks", "copper wire", "garden hoses", "paper cups", "wool blankets",
    "glass jars", "ceramic tiles", "bicycle chains", "leather gloves", "solar lamps",
    "cotton towels", "rubber seals", "camping stoves", "fountain pens", "wooden ladders",
    "silk ribbons", "brass hinges", "fishing nets", "clay pots",
]  # fmt: skip
CITIES = [
    "Lisbon", "Nairobi", "Osaka", "Denver", "Buenos Aires", "Gdansk", "Perth", "Cape Town", "Lyon",
    "Hanoi", "Porto", "Kuala Lumpur", "Bergen", "San Diego", "Accra", "Quito", "Tallinn",
    "New Orleans", "Bologna", "Busan",
]  # fmt: skip
CARRIERS = ["rail", "air freight", "truck", "courier", "container ship", "barge"]
MONTHS = ["January", "March", "May", "July", "October", "December"]
TEXTS = (
    "Please send {quantity} {item} to {city} by {carrier}. We need them on {due}.",
    "Our branch in {city} has run out of {item}. Ship {quantity} by {carrier}, to arrive on {due}.",
    "By {due} we must have {quantity} {item} in {city}; {carrier} is fine.",
    "New order, going by {carrier}: {item}, {quantity} of them, for {city}. Deadline {due}.",
)


def example(tokenizer, seed, unseen):
    draw, half = random.Random(seed), slice(10, None) if unseen else slice(10)
    order = {
        "item": draw.choice(GOODS[half]),
        "quantity": draw.randrange(2, 500),
        "city": draw.choice(CITIES[half]),
        "carrier": draw.choice(CARRIERS),
        "due": f"{draw.choice(MONTHS)} {draw.randrange(1, 29)}",
    }
    chat = [{"role": "system", "content": "Extract."}]
    chat += [{"role": "user", "content": draw.choice(TEXTS).format(**order)}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(text), order


def train(base, tokenizer, folder, steps=60):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    for step in range(steps):
        asked, order = example(tokenizer, step, unseen=False)
        answer = [*tokenizer.encode(json.dumps(order)), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(asked) + answer])
        model(input_ids=torch.tensor([asked + answer]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@pytest.mark.long
def test_an_extractor_of_json_gets_two_tokens_a_step_and_the_same_answers(tmp_path):
    base = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    tokenizer = AutoTokenizer.from_pretrained(base)
    train(base, tokenizer, tmp_path)
    cases, answers = [example(tokenizer, 1000 + i, unseen=True) for i in range(20)], {}
    options = {"max_tokens": 80, "stop_ids": (tokenizer.eos_token_id,), "prompt_logprobs": None}
    deployment = deploy(base, max_rank=8, saved_module_slots=0)
    for drafts in (0, 4):
        sizes = {"max_loras": 1, "max_num_batched_tokens": 128, "speculative_tokens": drafts}
        with Pipeline(deployment, **sizes) as pipeline:
            ref = pipeline.add(tmp_path)
            answers[drafts] = [pipeline.ask(asked, ref, **options).tokens for asked, _ in cases]
            counters = pipeline.engine.scheduler.counters()
    right = sum(
        tokenizer.decode(tokens[:-1]) == json.dumps(order)
        for tokens, (_, order) in zip(answers[4], cases, strict=True)
    )
    rate = counters.generated_tokens / counters.steps  # the first answer has no habit to draw on
    print(f"{right} of {len(cases)} right; {rate:.2f} tokens a step, the prompts' steps included")
    print(f"{counters.accepted_drafts} of {counters.draft_tokens} drafts accepted")
    assert answers[4] == answers[0] and right >= 15 and rate >= 2
