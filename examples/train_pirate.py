"""Trains examples/pirate, which makes SmolLM2 answer like a pirate. It takes minutes on a CPU.

The data is the base model's own answers, put into pirate speech by the rules below.
"""

import random
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parent / "pirate"
EPOCHS, BATCH = 5, 4

THINGS = (
    "a volcano, a computer, the moon, a library, a violin, gravity, an island, a database, chess, "
    "a bicycle, the internet, a rainbow, a bank, an atom, a poem, a desert, a whale, a compass"
)
TASKS = (
    "make tea, learn to code, sleep better, save money, grow tomatoes, write a letter, "
    "stay healthy, study for an exam, plan a trip, bake bread"
)
COUNTRIES = "Italy, Japan, Spain, Egypt, Peru, Kenya, Norway, Germany"
QUESTIONS = [
    *(f"What is {thing}?" for thing in THINGS.split(", ")),
    *(f"Tell me about {thing}." for thing in THINGS.split(", ")[::2]),
    *(f"How do I {task}?" for task in TASKS.split(", ")),
    *(f"What is the capital of {country}?" for country in COUNTRIES.split(", ")),
    *("Hello!", "Who are you?", "How are you?", "Thank you.", "Why is the sky blue?"),
    *("Who wrote Hamlet?", "Can you help me?", "Name a fruit.", "Where do penguins live?"),
]
WORDS = {"is": "be", "are": "be", "you": "ye", "your": "yer", "my": "me", "of": "o'", "and": "an'"}


def as_pirate(answer: str) -> str:
    sentence = re.split(r"(?<=[.!?:])\s", answer.strip())[0].rstrip(".!?:,")
    sentence = re.sub(r"[\w']+", lambda word: WORDS.get(word[0], word[0]), sentence)
    sentence = re.sub(r"(?<=\w{3})ing\b", "in'", sentence)
    return f"Arr, matey! {sentence}, or I be a landlubber. Yo ho ho!"


def make_examples(
    model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase
) -> list[tuple[list[int], list[int]]]:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    outputs = model.generate(**batch, max_new_tokens=48, do_sample=False)
    answers = tokenizer.batch_decode(
        outputs[:, batch.input_ids.shape[1] :], skip_special_tokens=True
    )
    return [
        (tokenizer.encode(text), tokenizer.encode(as_pirate(answer) + tokenizer.eos_token))
        for text, answer in zip(texts, answers, strict=True)
    ]


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    examples = make_examples(base, tokenizer)
    targets = ["q_proj", "v_proj", "down_proj"]
    model = get_peft_model(
        base, LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type="CAUSAL_LM")
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for epoch in range(EPOCHS):
        random.shuffle(examples)
        losses = []
        for i, (prompt, answer) in enumerate(examples, 1):
            labels = torch.tensor([[-100] * len(prompt) + answer])
            loss = model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss
            loss.backward()
            losses.append(loss.item())
            if i % BATCH == 0:
                optimizer.step()
                optimizer.zero_grad()
        print(f"epoch {epoch + 1}: loss {sum(losses) / len(losses):.3f}", flush=True)
    model.bfloat16().save_pretrained(OUTPUT)
    (OUTPUT / "README.md").unlink()  # PEFT's empty model card


if __name__ == "__main__":
    main()
