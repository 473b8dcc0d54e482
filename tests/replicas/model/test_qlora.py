"""An adapter that is really trained through bitsandbytes acts as trained under `nf4`."""

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from support import oracle
from support.models import deploy
from support.pipeline import Pipeline

TEXT = "The keeper of the lighthouse fed his seven purple goats on marmalade each dusk."


@pytest.mark.long
def test_smollm2_equals_its_qlora_trainer_and_in_16_bits_does_not(tmp_path):
    base = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, dtype=torch.float32
    )
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).train()
    tokens = AutoTokenizer.from_pretrained(base).encode(TEXT)
    ids, losses = torch.tensor([tokens]), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    for _ in range(3):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    model.save_pretrained(tmp_path)
    # It stays in training mode, since for inference a CPU may switch to a bfloat16 kernel.
    trainers, errors = oracle.scores(model, tokens), {}
    for flag in ("nf4", None):
        deployment = deploy(base, max_rank=8, saved_module_slots=0, quantize=flag)
        with Pipeline(deployment, max_loras=1, kv_cache_tokens=256) as pipeline:
            found = pipeline.ask(tokens, pipeline.add(tmp_path), max_tokens=1).logprobs[:-1]
        errors[flag] = (torch.tensor(found) - trainers).abs().max().item()
    print(f"QLoRA on SmolLM2, largest error by --quantization: {errors}")
    assert errors["nf4"] <= oracle.TOLERANCE < 0.1 < errors[None]
