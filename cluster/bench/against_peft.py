"""The level `peft` times a mixed batch on our engine and on PEFT's `adapter_names`, in turns."""

import statistics
import time
from dataclasses import replace

import torch

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import driving, store_of
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig, spread
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.weights import WEIGHT_FILES

_BATCH = 16
_MIXES = (4, 16)  # adapters in the batch


def measure(rig: Rig) -> None:
    if rig.deployment.random_weights:
        raise SetupError("The level `peft` needs the model's own weights: give --load-format auto.")
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    deployment, add = replace(rig.deployment, max_rank=16), rig.figures.add
    contents = [RandomAdapter(seed) for seed in range(max(_MIXES))]
    reference = Reference(rig, contents)
    stored = stock(deployment, store_of(rig), contents, len(contents))
    rig.doing("Loading PEFT")
    folders = [adapter.write(deployment, rig.work / "adapters") for adapter in contents]
    base = AutoModelForCausalLM.from_pretrained(
        deployment.files.folder(WEIGHT_FILES), dtype=deployment.dtype
    )
    model = PeftModel.from_pretrained(base, folders[0], folders[0].name)
    for folder in folders[1:]:
        model.load_adapter(folder, folder.name)
    model.to(rig.device).eval()
    prompts, tokens = rig.prompts(_BATCH, rig.method.prompt // 4), rig.method.long // 4

    def theirs(names: list[str]) -> float:
        ids, began = torch.tensor(prompts, device=rig.device), time.perf_counter()
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
        model.generate(ids, attention_mask=ids >= 0, adapter_names=names, **options).tolist()
        return time.perf_counter() - began

    with driving(rig, deployment, max_loras=len(contents), max_num_seqs=_BATCH) as driver:
        add("peft, error over an adapter's effect", driver.check(reference, stored))
        for count in _MIXES:
            rig.doing(f"Timing {count} adapters")
            load, rounds = spread([*stored][:count], _BATCH), []
            for _ in range(rig.method.repeats):
                pairs = zip(load, prompts, strict=True)
                ours = driver.run([driver.request(*pair, max_tokens=tokens) for pair in pairs])
                rounds.append((ours.seconds, theirs([stored[ref].name for ref in load])))
            own, other = (_BATCH * tokens / statistics.median(s) for s in zip(*rounds, strict=True))
            add(f"peft, adapters {count}, lorafleet, tokens/s", own)
            add(f"peft, adapters {count}, PEFT, tokens/s", other)
            add(f"peft, adapters {count}, lorafleet over PEFT", own / other)
