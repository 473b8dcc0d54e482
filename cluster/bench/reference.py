"""Checks log-probabilities against transformers in float32, before anything is timed.

Adapters are merged into one layer at a time, so it needs little memory beside the engine.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.rig import Rig
from lorafleet.registry.models.deployment import Deployment

PROMPT, FORCED = 40, 12
# Rounding may move the output by this fraction of what the adapter does. A lost adapter gives 1.
MOST_ERROR = 1 / 3


class WrongOutput(Exception):
    """What was to be timed gave a wrong answer, so its speed would mean nothing."""


class Reference:
    """The log-probabilities that transformers gives for the base and for each adapter.

    A request to check must send `prompt`, and be forced to answer `token` FORCED times.
    """

    def __init__(
        self, rig: Rig, adapters: Iterable[RandomAdapter], deployment: Deployment | None = None
    ) -> None:
        rig.doing("Computing the reference")
        *self.prompt, self.token = rig.prompts(1, PROMPT + 1)[0]
        rows, tokens = [None, *dict.fromkeys(adapters)], self.prompt + [self.token] * FORCED
        with torch.no_grad():
            scores = _score(deployment or rig.deployment, rig.device, rows, tokens)
        self._scores = dict(zip(rows, scores.cpu(), strict=True))
        if rig.device.type == "cuda":
            torch.cuda.empty_cache()

    def check(self, answers: Iterable[tuple[RandomAdapter | None, Sequence[float]]]) -> float:
        """Returns the largest error as a fraction of the adapter's effect, or raises."""
        base, worst = self._scores[None], 0.0
        effects = {row: (scores - base).abs().mean() for row, scores in self._scores.items() if row}
        for adapter, found in answers:
            errors = (torch.tensor(found) - self._scores[adapter]).abs()
            effect = effects[adapter] if adapter else min(effects.values())
            for phase, own in (("prompt", errors[:-FORCED]), ("answer", errors[-FORCED:])):
                if not own.mean() < MOST_ERROR * effect:
                    raise WrongOutput(
                        f"On {adapter.name if adapter else 'the base'}, the {phase}'s "
                        f"log-probabilities are off by {own.mean():.2g}, where an adapter "
                        f"changes them by {effect:.2g}."
                    )
                worst = max(worst, float(own.mean() / effect))
        return worst


def _score(
    deployment: Deployment, device: torch.device, rows: list[RandomAdapter | None], ids: list[int]
) -> Tensor:
    """Returns the log-probabilities of `ids`, with a row for each adapter. None is the base."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(deployment.files.folder())
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        ).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    changed = [{s.weight_name: s for s in row.sites(deployment)} if row else {} for row in rows]

    def forward(module: nn.Module, path: str, own: Any, x: Tensor, **more: Any) -> Tensor:
        names = {name: f"{path}.{name}" for name in module.state_dict()}
        base = {name: deployment.base.read(full, device).float() for name, full in names.items()}
        if more.get("attention_mask") is not None:
            more["attention_mask"] = more["attention_mask"][:1]
        outputs = []
        for row, sites, inputs in zip(rows, changed, x.split(1), strict=True):
            merged = {
                name: base[name] + row.change(sites[full], device)
                for name, full in names.items()
                if row and full in sites
            }
            module.load_state_dict(base | merged, assign=True)
            outputs.append(own(inputs, **more))
        module.to("meta")
        return torch.cat(outputs)

    inner = model.model
    units = {inner.embed_tokens, *inner.layers, inner.norm, model.lm_head}
    for path, module in model.named_modules():
        if module in units:
            module.forward = functools.partial(forward, module, path, module.forward)
    tokens = torch.tensor([ids] * len(rows), device=device)
    logits: Tensor = model(tokens, use_cache=False).logits
    return logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]
