"""OLMo 2 on its published weights, against transformers and PEFT. It takes 3 GB of disk."""

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from support import oracle
from support.models import deploy
from support.pipeline import Pipeline

TEXT = "The keeper of the lighthouse climbed the stairs each evening at dusk, and"


@pytest.mark.long
def test_olmo2_in_two_stages_equals_peft(tmp_path):
    files = ["*.json", "*.txt", "model*.safetensors"]
    base = snapshot_download("allenai/OLMo-2-0425-1B-Instruct", allow_patterns=files)
    folder = oracle.save_adapter(base, tmp_path, target_modules="all-linear", strength=0.02)
    prompt = AutoTokenizer.from_pretrained(base).encode(TEXT)
    deployment = deploy(base, stages=2, max_rank=8, saved_module_slots=0)
    with Pipeline(deployment, max_loras=1, kv_cache_tokens=256) as pipeline:
        adapted, plain = (pipeline.ask(prompt, ref) for ref in (pipeline.add(folder), None))
    del pipeline
    assert adapted.logprobs != pytest.approx(plain.logprobs, abs=5 * oracle.TOLERANCE)
    peft = oracle.load_oracle(base, folder)
    errors = [oracle.assert_equals_oracle(peft, prompt, adapted.tokens, adapted.logprobs)]
    with peft.disable_adapter():
        errors.append(oracle.assert_equals_oracle(peft, prompt, plain.tokens, plain.logprobs))
    print(f"OLMo 2: largest error {max(errors):.1e}")
