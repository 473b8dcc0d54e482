"""Trains an adapter by REINFORCE against `make serve`, and pushes it at every step.

The reward is for an answer that ends soon. Run it with: python examples/training_loop.py [URL]
"""

import os
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorafleet.cluster.client import Client

NAME, STEPS, TEMPERATURE, LONGEST = "policy", 8, 0.8, 24
SAMPLING = {"n": 8, "max_tokens": LONGEST, "temperature": TEMPERATURE, "top_p": 0.95}
SAMPLING |= {"logprobs": 0, "logprobs_mode": "processed_logprobs"}


def own_logprobs(model, prompt, choices):
    """Scores each token within the set that the server drew it from."""
    answers = [torch.tensor(prompt + choice["token_ids"]) for choice in choices]
    batch = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True)
    logits = model(input_ids=batch).logits[:, len(prompt) - 1 :] / TEMPERATURE
    for rows, choice in zip(logits, choices, strict=True):
        places = zip(rows, choice["token_ids"], choice["sampling_mask"], strict=False)
        yield torch.stack([row[token] - row[kept].logsumexp(0) for row, token, kept in places])


def main(url=None):
    client = Client(url, os.environ.get("LORAFLEET_API_KEY"))
    base = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(base).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    for step in range(STEPS):
        # At first the adapter changes nothing, and would not displace an earlier run's unasked.
        pushed = client.push(NAME, model, activate=True, keep_versions=4, wait="resident")
        client.set(f"{NAME}@{pushed.version}", metadata={"step": str(step)})
        asked = {"model": NAME, "token_ids": prompt, "sampling_params": SAMPLING}
        reply = client.call("POST", "/inference/v1/generate", slow=True, json=asked)
        assert reply["system_fingerprint"] == f"{NAME}@{pushed.version}+{pushed.digest[7:19]}"

        choices = reply["choices"]
        ours = list(own_logprobs(model, prompt, choices))
        theirs = [entry["logprob"] for choice in choices for entry in choice["logprobs"]["content"]]
        gap = (torch.cat(ours) - torch.tensor(theirs)).abs().max().item()
        lengths = torch.tensor([float(len(choice["token_ids"])) for choice in choices])
        advantages = (lengths.mean() - lengths) / LONGEST
        (-(advantages * torch.stack([own.sum() for own in ours])).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{reply['system_fingerprint']}: {lengths.mean():.1f} tokens, gap {gap:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
