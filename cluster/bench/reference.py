"""Checks log-probabilities against transformers in float32, before anything is timed.

One layer is loaded at a time, and adapters are merged into one module at a time, so it needs
little memory beside the engine.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.rig import Rig
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import HEAD, Site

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
    model = _skeleton(deployment, device)
    layers = f"{deployment.spec.prefix}.layers."
    outside = (f"{deployment.spec.prefix}.", f"{HEAD}.")
    _load(model, deployment, device, "", lambda n: n.startswith(outside) and layers not in n)

    def with_weights(layer: nn.Module, path: str, own: Any, *args: Any, **more: Any) -> Any:
        _load(layer, deployment, device, f"{path}.", lambda name: True)
        output = own(*args, **more)
        layer.to("meta")
        return output

    for i, layer in enumerate(model.get_submodule(layers[:-1])):
        layer.forward = functools.partial(with_weights, layer, f"{layers}{i}", layer.forward)

    changed: dict[str, dict[RandomAdapter, list[Site]]] = {}
    for row in filter(None, rows):
        for site in row.sites(deployment):
            path = site.weight_name.rpartition(".")[0]
            changed.setdefault(path, {}).setdefault(row, []).append(site)

    def row_by_row(module: nn.Module, path: str, own: Any, *args: Tensor, **more: Any) -> Tensor:
        base, outputs = module.state_dict(), []
        for row, *inputs in zip(rows, *(x.chunk(len(rows)) for x in args), strict=True):
            merged = dict(base)
            for site in changed[path].get(row, ()) if row else ():
                name = site.weight_name.rpartition(".")[2]
                merged[name] = base[name] + row.change(site, device)
            module.load_state_dict(merged, assign=True)
            outputs.append(own(*inputs, **more))
        return torch.cat(outputs)

    for path in changed:
        module = model.get_submodule(path)
        module.forward = functools.partial(row_by_row, module, path, module.forward)
    tokens = torch.tensor([ids] * len(rows), device=device)
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits
    return logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]


def _skeleton(deployment: Deployment, device: torch.device) -> Any:
    """Returns transformers' model without weights, but with the buffers that its config gives."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(deployment.files.folder())
    auto: Any = AutoModelForImageTextToText if deployment.spec.vision else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    for tower in deployment.spec.vision.towers if deployment.spec.vision else ():
        model.get_submodule(tower).to_empty(device=device)  # never run, but asked for its device
    language = model.get_submodule(deployment.spec.prefix)
    for module in language.modules():
        for name in module._non_persistent_buffers_set:
            setattr(module, name, torch.empty_like(getattr(module, name), device=device))
        if module._non_persistent_buffers_set:
            language._init_weights(module)
    return model


def _load(
    module: nn.Module,
    deployment: Deployment,
    device: torch.device,
    prefix: str,
    wanted: Callable[[str], bool],
) -> None:
    """Gives a module, whose tensors' names start with `prefix`, the `wanted` ones in float32."""
    tensors = {
        name: _read(deployment, prefix + name, device)
        for name in module.state_dict()
        if wanted(name)
    }
    module.load_state_dict(tensors, strict=False, assign=True)


def _read(deployment: Deployment, name: str, device: torch.device) -> Tensor:
    """Returns a tensor of the base as transformers holds it, undoing what the loader rearranges."""
    if slices := deployment.sliced.get(name.removesuffix(".weight")):
        return torch.cat([_read(deployment, site.weight_name, device) for site in slices])
    tensor = deployment.base.read(name, device)
    site = deployment.sites.get(name.removesuffix("_bias"))
    if site and site.interleaved:
        tensor = tensor.unflatten(1, (site.halves, -1)).transpose(1, 2).flatten(1, 2)
        tensor = tensor.movedim(1, -1)
    return tensor.float()
