"""The level `shard` times one shard of a stage alone on the device, with its collectives left out.

That is the least time in which so many GPUs could step; what their links add is not in it. Without
the other shards' terms its values are not the model's, so it can check only that adapters act.
"""

import statistics
from dataclasses import replace

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, Load, driving, store_of
from lorafleet.cluster.bench.floor import allow_late_compiles, full_step_seconds
from lorafleet.cluster.bench.full_batch_runner import FullBatchRunner
from lorafleet.cluster.bench.reference import WrongOutput
from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.bench.step_cost import step_bytes
from lorafleet.kernels.layout import PAGE
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.cuts import Shard
from lorafleet.registry.models.shard_view import shard_view
from lorafleet.replicas.collectives import Collectives

_CONTENTS = 2  # different adapters; the rest are other tenants' copies, in slots of their own
_ROUNDS = 2


def measure(rig: Rig) -> None:
    deployment = replace(rig.deployment, max_rank=16, saved_module_slots=0)
    if any(site.experts for site in deployment.sites.values()):
        raise SetupError("The level shard takes no experts, whose choice needs the other shards.")
    shard, method, add = Shard(0, rig.shards), rig.method, rig.figures.add
    view, bandwidth = shard_view(deployment, shard), rig.bandwidth()
    batch, tokens = method.batches[2], method.long // _ROUNDS
    rig.doing("Storing adapters")
    stored = [*stock(deployment, store_of(rig), [*map(RandomAdapter, range(_CONTENTS))], batch)]
    longest = method.prompt + tokens + PAGE
    with driving(
        rig,
        deployment,
        runner=FullBatchRunner,
        collectives=Collectives(shard),
        tensor_parallel_size=shard.count,
        max_loras=batch,
        max_num_seqs=batch,
        max_model_len=longest,
        kv_cache_tokens=batch * longest,
        lora_load_timeout=600,  # a load is confirmed between steps, which may be compiling
    ) as driver:
        allow_late_compiles(rig)
        rig.doing("Compiling kernels, and loading the adapters")
        _check(driver, stored, rig.prompts(1, PAGE)[0], view.spec.vocab)
        loads: list[Load] = [[None] * batch, stored]
        rig.doing("Timing")
        rounds = [[full_step_seconds(driver, own, tokens) for own in loads] for _ in range(_ROUNDS)]
        base, adapted = map(statistics.mean, zip(*rounds, strict=True))
        adapters = sum(contents.nbytes for contents in driver.engine.stage.pool.contents)
    moved, name = step_bytes(view, batch, method.prompt + tokens / 2), f"shard of {shard.count}"
    add(f"{name}, base, step ms", 1000 * base)
    add(f"{name}, adapters, step ms", 1000 * adapted)
    add(f"{name}, MB of weights and cache in a step", moved / 1e6)
    add(f"{name}, MB of adapters in a step", adapters / 1e6)
    add(f"{name}, base over its floor", base * bandwidth / moved)
    add(f"{name}, adapters over their floor", adapted * bandwidth / (moved + adapters))


def _check(driver: Driver, stored: Load, prompt: list[int], vocab: int) -> None:
    """Raises unless every adapter changes the scores of a prompt of this shard's own tokens."""
    prompt = [token % vocab for token in prompt]
    asked = [
        driver.request(ref, prompt, max_tokens=1, prompt_logprobs=0) for ref in (None, *stored)
    ]
    base, *adapted = (
        [scored.logprob for output in outputs for scored in output.prompt_scores]
        for outputs in driver.run(asked).outputs.values()
    )
    if any(max(abs(a - b) for a, b in zip(own, base, strict=True)) < 1e-3 for own in adapted):
        raise WrongOutput("An adapter changes nothing.")
    driver.settle()
