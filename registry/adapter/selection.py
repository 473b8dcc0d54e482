"""This module applies PEFT's rules for which modules a config adapts, at what rank and scale."""

import math
import time
from typing import TypeVar

import regex

from lorafleet.registry import limits
from lorafleet.registry.adapter.config import AdapterConfig
from lorafleet.registry.adapter.tensor_keys import TINKER_HEAD, spellings
from lorafleet.registry.errors import Refusal, brief
from lorafleet.registry.models.sites import Site
from lorafleet.registry.models.spec import ModelSpec

_T = TypeVar("_T")
_ENDS = ("embed_tokens", "lm_head")


class Selection:
    """A Selection answers what PEFT would do with each module under one adapter's config.

    Modules are named as they were in training, since the config's patterns refer to those names. A
    tenant writes the patterns, so all matching together has a time limit.
    """

    def __init__(self, config: AdapterConfig, spec: ModelSpec) -> None:
        self.config, self._spec = config, spec
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._seconds_left = limits.PATTERN_SECONDS
        targets = config.target_modules
        if isinstance(targets, str):
            adapts_an_end = any(self._match(targets, name) for name in _ENDS)
        else:
            adapts_an_end = _names_an_end(targets)
        # ensure_weight_tying extends one of the two to both ends, whichever end the config lists.
        ties = spec.tied and config.ensure_weight_tying
        self.ties_saved = ties and _names_an_end(config.modules_to_save)
        self.ties_lora = ties and adapts_an_end and not self.ties_saved

    def adapts(self, name: str, site: Site) -> bool:
        """Whether PEFT would put a LoRA on this module."""
        targets, excluded = self.config.target_modules, self.config.exclude_modules
        if site.experts or self.adapts_parameter(f"{name}.weight"):
            return site.kind != "norm" and self.adapts_parameter(
                name if site.experts else f"{name}.weight"
            )
        if site.kind == "norm" or (excluded and self._names(excluded, name)):
            return False
        if site.is_end and (self.ties_lora or self.ties_saved):
            return self.ties_lora
        if any(self._match(rf"(^|.*\.){s}($|\..*)", name) for s in self.config.modules_to_save):
            return False
        if isinstance(targets, str):
            if targets.lower() == "all-linear":  # PEFT leaves the head out of it; Tinker does not
                return (site.kind == "linear" and not site.patch) or name.endswith(TINKER_HEAD)
            return self._names(targets, name)
        named_in_full = any(spelling in targets for spelling in spellings(name))
        return named_in_full or (self._names(targets, name) and self._in_layers(name))

    def adapts_parameter(self, name: str) -> bool:
        """Whether target_parameters names this parameter, as it does for fused experts."""
        return self._names(self.config.target_parameters, name)

    def saves(self, name: str, site: Site) -> bool:
        """Whether modules_to_save names this module, or one that holds it.

        Earlier PEFT versions matched any ending, so that `norm` saved every layer's norms too.
        """
        if site.is_end and self.ties_saved:
            return True
        parts = name.split(".")
        holders = [".".join(parts[: i + 1]) for i in range(len(parts))]
        return any(holder.endswith(tuple(self.config.modules_to_save)) for holder in holders)

    def expects(self, site: Site) -> bool:
        """Whether today's PEFT would save tensors for this module."""
        saved = self._names(self.config.modules_to_save, site.path)
        adapted = self.adapts(site.path, site) or (site.sliced and self.adapts(site.group, site))
        return saved or adapted or bool(self.tokens(site.path, site))

    def tokens(self, name: str, site: Site) -> list[int]:
        """Returns the ids of the token rows that were trained in this module.

        A head that is tied to the embedding has the embedding's, unless the config lists its own.
        """
        indices = self.config.trainable_token_indices
        if isinstance(indices, list):
            indices = {self._spec.traits.embedding: indices}
        own = next((ids for key, ids in indices.items() if name.endswith(key)), [])
        if site.kind == "head" and self._spec.tied and not own:
            return next(
                (ids for key, ids in indices.items() if self._spec.embedding.endswith(key)), []
            )
        return own

    def rank(self, name: str) -> int:
        return self._look_up(self.config.rank_pattern, name, self.config.r)

    def scale(self, name: str) -> float:
        alpha = self._look_up(self.config.alpha_pattern, name, self.config.lora_alpha)
        return alpha / (math.sqrt(self.rank(name)) if self.config.use_rslora else self.rank(name))

    def _look_up(self, pattern: dict[str, _T], name: str, default: _T) -> _T:
        """Returns the value of the first entry of rank_pattern or alpha_pattern that matches."""
        if self.adapts_parameter(f"{name}.weight"):
            name = f"{name}.weight"
        for key, value in pattern.items():
            if any(self._match(rf"(.*\.)?({key})$", s, whole=False) for s in spellings(name)):
                return value
        return default

    def _names(self, names: str | list[str], name: str) -> bool:
        """Whether a config entry, be it one regex or a list of endings, names this module."""
        if isinstance(names, str):
            return any(self._match(names, spelling) for spelling in spellings(name))
        return any(f".{s}".endswith(f".{entry}") for s in spellings(name) for entry in names)

    def _in_layers(self, name: str) -> bool:
        """Whether the module lies in one of the layers that layers_to_transform allows."""
        layers, holders = self.config.layers_to_transform, self.config.layers_pattern
        if layers == []:
            return True
        if isinstance(holders, str):
            holders = [holders] if holders else []
        starts = [rf"(?:^|.*?\.){holder}" for holder in holders] or [r".*?\.[^.]*"]
        for start in starts:
            if found := self._match(rf"{start}\.(?P<layer>\d+)\.", name, whole=False):
                return int(found["layer"]) in ([layers] if isinstance(layers, int) else layers)
        return False

    def _match(self, pattern: str, name: str, whole: bool = True) -> regex.Match[str] | None:
        """Matches a tenant's regex, and charges the time to this Selection's limit."""
        began = time.process_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern)
            compiled = self._compiled[pattern]
            match = compiled.fullmatch if whole else compiled.match
            return match(name, timeout=self._seconds_left)
        except TimeoutError:
            raise Refusal(
                "too_large",
                f"The config's patterns take more than {limits.PATTERN_SECONDS:g} s to match; the "
                f"last was {brief(pattern)}. List the modules by name.",
            ) from None
        finally:
            self._seconds_left -= time.process_time() - began


def _names_an_end(names: list[str]) -> bool:
    return any(name.rpartition(".")[2] in _ENDS for name in names)


def _compile(pattern: str) -> regex.Pattern[str]:
    if len(pattern) > limits.PATTERN_LENGTH:
        raise Refusal("too_large", f"A pattern has more than {limits.PATTERN_LENGTH} characters.")
    try:
        return regex.compile(pattern)
    except Exception as error:  # its parser also raises ValueError, KeyError and RecursionError
        raise Refusal(
            "invalid_adapter", f"The config's pattern {brief(pattern)} is no regex: {error}."
        ) from error
