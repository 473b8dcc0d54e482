"""The largest pieces of work that a stage can be given, and the memory that each takes on a GPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lorafleet.kernels.layout import BASE_SLOT
from lorafleet.replicas.messages import Chunk, Sample, Sampling, Step
from lorafleet.replicas.sampling.step_outputs import SCORED_AT_ONCE, StepOutputs

_ALTERNATIVES = 20
_COSTLIEST = Sampling(
    temperature=1.0, top_p=0.5, presence_penalty=1.0, logprobs=_ALTERNATIVES, processed=True,
    support=True,
)  # fmt: skip


def largest_outputs(outputs: StepOutputs, lanes: int, row: Tensor) -> None:
    """Scores as many tokens as are ever scored at once, and samples in every lane, from one row.

    One more row is greedy, since the sampler copies the others' logits only beside such a row.
    """
    prompt = [0] * SCORED_AT_ONCE
    scored = Chunk(lanes, BASE_SLOT, 0, prompt, targets=prompt, alternatives=_ALTERNATIVES)
    scored.sample = Sample(Sampling(), 0, None)
    sample = Sample(_COSTLIEST, 0, ([0], []))
    sampled = [Chunk(lane, BASE_SLOT, 0, [0], sample=sample) for lane in range(lanes)]
    outputs.finish(Step([scored, *sampled]), row.repeat(len(prompt) + lanes, 1)).wait()


def reserved_bytes(device: torch.device) -> int:
    """Returns what this process's tensors keep of a GPU, with the gaps between them."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def peak_bytes(work: Callable[[], object], device: torch.device) -> float:
    """Returns the most memory that `work` adds, which is infinite if the device has too little.

    It asks torch and not the driver, so other processes on the same card do not disturb it.
    """
    before = reserved_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        with torch.cuda.device(device), torch.no_grad():
            work()
    except torch.OutOfMemoryError:
        return math.inf
    return torch.cuda.max_memory_reserved(device) - before
