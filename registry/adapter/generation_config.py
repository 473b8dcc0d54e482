"""This module reads generation_config.json, be it an adapter's or the base model's.

Each setting in it is applied, has no bearing on the answer, or is reported as not applied.
"""

import re
from typing import Annotated, Any

import msgspec

from lorafleet.registry.errors import brief

GENERATION_CONFIG = "generation_config.json"
_Id = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
# These record where the file came from, or steer how transformers computes and not what.
_WITHOUT_BEARING = re.compile(
    r"_.*|transformers_version|(bos|pad|decoder_start)_token_id|output_.*|return_dict_in_generate"
    r"|use_cache|cache_.*|max_cache_len|return_legacy_cache|.*compile.*|low_memory|prefill_.*"
    r"|continuous_batching_config|renormalize_logits|(num_)?assistant_.*|target_lookbehind"
    r"|prompt_lookup_num_tokens|max_matching_ngram_size|use_mtp|trust_remote_code|attn_impl.*"
)
# transformers' defaults, which some of its versions write out. The others are false or empty.
_DEFAULTS = {
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "length_penalty": 1,
    "max_length": 20,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
}


class GenerationConfig(msgspec.Struct, frozen=True):
    """These are the values of generation_config.json that apply where a request gives none."""

    eos_token_id: _Id | tuple[_Id, ...] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(ge=0.01, le=100)] | None = None
    do_sample: bool | None = None

    @property
    def stop_ids(self) -> tuple[int, ...]:
        ids = self.eos_token_id
        return (ids,) if isinstance(ids, int) else ids or ()


def parse_generation(document: dict[str, Any]) -> GenerationConfig:
    """Returns the settings that apply. It raises msgspec.ValidationError for one out of range."""
    do_sample = document.get("do_sample")
    known = {"do_sample": bool(do_sample) if do_sample in (True, False) else None}
    return msgspec.convert(document | known, GenerationConfig)


def sampling_defaults(*configs: GenerationConfig) -> dict[str, Any]:
    """Returns the defaults of a request's sampling parameters. A later config overrides.

    `do_sample: false` is a temperature of 0, until a later config asks for sampling.
    """
    defaults: dict[str, Any] = {}
    greedy = False
    for config in configs:
        given = {k: v for k, v in msgspec.structs.asdict(config).items() if v is not None}
        given.pop("eos_token_id", None)
        greedy = not given.pop("do_sample", "temperature" in given or not greedy)
        defaults |= given
    return defaults | {"temperature": 0.0} if greedy else defaults


def unapplied_generation(document: dict[str, Any], max_positions: int) -> list[str]:
    """Names the settings that would change transformers' answer, and that are not applied."""

    def matters(name: str, value: Any) -> bool:
        if value is None or _WITHOUT_BEARING.fullmatch(name):
            return False
        if name in GenerationConfig.__struct_fields__:
            return name == "do_sample" and value not in (True, False)
        if name == "max_length" and isinstance(value, int) and value >= max_positions:
            return False
        return name.endswith("_token_id") or bool(value and value != _DEFAULTS.get(name))

    return [
        f"{brief(name, 40)} in {GENERATION_CONFIG}"
        for name, value in document.items()
        if matters(name, value)
    ]
