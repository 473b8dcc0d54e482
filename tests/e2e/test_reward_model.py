"""A reward adapter that TRL's own trainer makes is served with that trainer's scores."""

import pytest
import torch
from datasets import Dataset
from huggingface_hub import snapshot_download
from peft import LoraConfig
from trl import RewardConfig, RewardTrainer

from support import oracle
from support.local_router import local_router
from support.loop import tenant_on

SUMS = [(2, 3), (4, 4), (7, 1), (5, 6), (9, 3), (8, 8), (1, 2), (6, 7)]


def pair(a, b, conversational):
    question, answers = f"What is {a} + {b}?", (f" It is {a + b}.", " Go away.")
    if conversational:
        question = [{"role": "user", "content": question}]
        answers = ([{"role": "assistant", "content": answer}] for answer in answers)
    return dict(zip(("chosen", "rejected"), (question + answer for answer in answers), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("conversational", [True, False])
def test_a_reward_adapter_from_trl_gives_its_trainers_scores(tmp_path, conversational):
    base = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    pairs = [pair(a, b, conversational) for a, b in SUMS]
    schedule = {"max_steps": 6, "learning_rate": 1e-3, "per_device_train_batch_size": 2}
    quiet = {"report_to": "none", "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    trainer = RewardTrainer(
        base,
        RewardConfig(tmp_path / "run", model_init_kwargs={"dtype": "float32"}, **schedule, **quiet),
        train_dataset=Dataset.from_list(pairs),
        peft_config=LoraConfig(target_modules="all-linear", modules_to_save=["score"]),
    )
    trainer.train()
    trainer.save_model(tmp_path / "reward")
    with torch.no_grad():  # as the trainer scores them: tokenized, padded and in one batch
        batch = trainer.data_collator(list(trainer.train_dataset))
        expected = trainer.model.eval()(**batch).logits[:, 0]
    assert (expected[: len(pairs)] > expected[len(pairs) :] + 1).all()

    flags = {"max_lora_rank": 8, "saved_module_slots": 0}
    with local_router(base, tmp_path / "state", flags, max_loras=1) as local:
        tenant = tenant_on(local)
        report = tenant.add("reward", tmp_path / "reward")
        assert (report["task"], report["coverage"], report["warnings"]) == ("classify", "full", [])
        found = []
        for example in [own[side] for side in ("chosen", "rejected") for own in pairs]:
            body = {"model": "reward", "messages" if conversational else "input": example}
            found += tenant.call("POST", "/classify", json=body).json()["data"][0]["logits"]
    error = (torch.tensor(found) - expected).abs().max().item()
    print(
        f"TRL's rewards lie from {expected.min():.1f} to {expected.max():.1f}; ours err {error:.1e}"
    )
    assert error <= oracle.TOLERANCE
