"""Runs TRL's AsyncGRPOTrainer on SmolLM2 with a server's URL and a folder, and prints its log.

The trainer expects a GPU in two places: it asks for the card's name, and takes FlashAttention from
the hub. Both get a stand-in here, and TRL's own code is left as it is.
"""

import json
import sys
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.attention.bias import causal_lower_right
from transformers import TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer


def attend(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **others):
    parts = (
        x.split(ends.diff().tolist())
        for x, ends in ((query, cu_seqlens_q), (key, cu_seqlens_k), (value, cu_seqlens_k))
    )
    return torch.cat(
        [
            torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(0, 1)[None] for x in (q, k, v)),
                causal_lower_right(len(q), len(k)),
                scale=softmax_scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
            for q, k, v in zip(*parts, strict=True)
        ]
    )


class UpdatesEveryThirdStep(TrainerCallback):
    """The trainer gathers samples ahead, so the two batches after an update are off-policy.

    With the weights held still in between, the third scores what was sampled from them.
    """

    def on_pre_optimizer_step(self, args, state, control, optimizer, **others):
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * (state.global_step % 3 == 0)


def vowels(completions, **others):
    return [float(sum(map(own[0]["content"].count, "aeiou"))) for own in completions]


if __name__ == "__main__":
    url, folder = sys.argv[1:]
    things = "cat", "ship", "cloud", "river", "clock"
    asks = [[{"role": "user", "content": f"Invent a name for a {thing}."}] for thing in things]
    config = AsyncGRPOConfig(
        folder, vllm_server_base_url=url, max_steps=10, temperature=0.8, top_p=0.9, top_k=64,
        max_staleness=0, learning_rate=1e-3, num_generations=4, per_device_train_batch_size=4,
        max_concurrent_rollouts=4, max_completion_length=6, token_budget=200, use_cpu=True,
        bf16=False, activation_checkpointing=False, report_to=[], save_strategy="no",
    )  # fmt: skip
    torch.cuda.get_device_name = lambda device: "CPU"
    trainer = AsyncGRPOTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        vowels,
        config,
        Dataset.from_dict({"prompt": asks * 100}),
        callbacks=[UpdatesEveryThirdStep()],
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    flash = SimpleNamespace(flash_attn_varlen_func=attend)
    sys.modules["kernels"] = SimpleNamespace(get_kernel=lambda *name, **version: flash)
    trainer.train()
    print(json.dumps(trainer.state.log_history))
