"""The level `floor` times the decoding of 32 requests, on the base and on eight adapters.

It compares the base's step with its floor: the time that moving its bytes through memory takes.
It takes any family, and does nothing that these two figures do not need.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, Load, driving, store_of
from lorafleet.cluster.bench.full_batch_runner import FullBatchRunner
from lorafleet.cluster.bench.reference import FORCED, PROMPT, Reference, WrongOutput
from lorafleet.cluster.bench.rig import Rig, spread
from lorafleet.cluster.bench.step_cost import count_chosen, step_bytes
from lorafleet.kernels.layout import PAGE

_CONTENTS = 2  # different adapters; the rest are other tenants' copies, in slots of their own
_ROUNDS = 2


def measure(rig: Rig) -> None:
    deployment = replace(rig.deployment, max_rank=16, saved_module_slots=0)
    method, add, bandwidth = rig.method, rig.figures.add, rig.bandwidth()
    adapters, batch = method.batches[1:3]
    contents, tokens = [RandomAdapter(seed) for seed in range(_CONTENTS)], method.long // _ROUNDS
    _ = deployment.fingerprint  # once, and not in each thread
    with ThreadPoolExecutor(1) as thread:
        stocking = thread.submit(stock, deployment, store_of(rig), contents, adapters)
        reference = Reference(rig, contents)
        rig.doing("Storing adapters")
        stored = stocking.result()
    longest = max(method.prompt + tokens, PROMPT + FORCED) + PAGE
    with driving(
        rig,
        deployment,
        runner=FullBatchRunner,
        max_loras=adapters,
        max_num_seqs=batch,
        max_model_len=longest,
        kv_cache_tokens=batch * longest,
        gpu_memory_utilization=0.98,
        lora_load_timeout=600,  # a load is confirmed between steps, which may be compiling
    ) as driver:
        allow_late_compiles(rig)
        rig.doing("Compiling kernels, and checking the outputs")
        loads: dict[str, Load] = {"base": [None] * batch, "adapters": spread([*stored], batch)}
        driver.run([driver.request(ref, reference.prompt, max_tokens=1) for ref in stored])
        errors = [driver.check(reference, stored, load) for load in loads.values()]
        add("floor, error over an adapter's effect", max(errors))
        rig.doing("Timing")
        rounds = [
            [full_step_seconds(driver, load, tokens) for load in loads.values()]
            for _ in range(_ROUNDS)
        ]
        base, adapted = (1000 * statistics.mean(own) for own in zip(*rounds, strict=True))
        add("floor, base, step ms", base)
        add("floor, adapters, step ms", adapted)
        add("floor, % of the base's speed", 100 * base / adapted)
        chosen = 0.0
        if any(site.experts for site in deployment.sites.values()):
            rig.doing("Counting experts")
            chosen = add("floor, experts chosen in a layer", _chosen(driver, batch, tokens))
    moved = step_bytes(deployment, batch, method.prompt + tokens / 2, chosen)
    add("floor, GB of a base step", moved / 1e9)
    add("floor, base over its floor", base / (1000 * moved / bandwidth))


def allow_late_compiles(rig: Rig) -> None:
    """Silences the warnings of kernels that compile late, as they do under a FullBatchRunner."""
    if rig.device.type == "cuda":
        from triton import knobs

        knobs.runtime.jit_post_compile_hook = None


def full_step_seconds(driver: Driver, load: Load, tokens: int) -> float:
    """Returns the mean seconds of a step, between the last prompt and the first request's end."""
    runner = driver.engine.stage.runner
    replayed = runner.replays
    times = driver.run(driver.requests(load, [tokens])).times.values()
    first_end = min(own[-1] for own in times)
    # The last full step is reported only after the slow launch of the next, which has no graph.
    together = [moment for moment in max(times)[1:] if moment < first_end]
    steps = len(together) - 1
    if steps < 1 or (driver.engine.stage.has_graphs and runner.replays - replayed < steps):
        raise WrongOutput("The requests did not decode together, so their steps cannot be timed.")
    return (together[-1] - together[0]) / steps


def _chosen(driver: Driver, batch: int, tokens: int) -> float:
    """Runs the base's timed steps again without graphs, and counts the experts that they use."""
    stage = driver.engine.stage
    assert isinstance(stage.runner, FullBatchRunner)
    stage.runner.use_graphs = False
    return count_chosen(stage.decoder.ops, batch, lambda: driver.seconds([None] * batch, tokens))
