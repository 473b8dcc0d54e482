"""This module reads adapter_config.json.

Every option is either understood, known to be harmless, or refused. PEFT ignores options that it
does not know, and an adapter served that way might not compute what was trained.
"""

import difflib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from lorafleet.registry.adapter.file_names import CONFIG as CONFIG
from lorafleet.registry.errors import Refusal, brief

_Rank = Annotated[int, Field(gt=0, lt=1 << 31)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]
_Tokens = list[Annotated[int, Field(ge=0, lt=1 << 31)]]

_RETRAIN = "Train a plain LoRA or DoRA adapter, or merge this one and serve it as a base model."
_CONVERT = (
    "Save it again with save_pretrained(path_initial_model_for_weight_conversion=…), which gives "
    "a plain LoRA."
)
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_BASE_CHANGING_INITS = {
    "pissa": _CONVERT,
    "olora": _CONVERT,
    "loftq": _RETRAIN,
    "corda": _RETRAIN,
    "astra": _RETRAIN,
    "lora_ga": _RETRAIN,
}
_REFUSED_OPTIONS = {
    "kasa_config": "KaSA changes the base model's weights",
    "layer_replication": "it adds layers to the base model",
    "arrow_config": "Arrow routes each token between several adapters",
    "use_bdlora": "BD-LoRA's factors are block-diagonal",
    "enable_lora": "it is the merged-projection form of early PEFT versions",
}
_TOKEN_CLASSIFIERS = ("TOKEN_CLS", "QUESTION_ANS")
# These steer training, or record it. The tensors mean the same whatever they hold.
_HARMLESS = frozenset(
    """peft_type auto_mapping revision inference_mode lora_dropout
    fan_in_fan_out init_lora_weights megatron_config megatron_core loftq_config eva_config
    corda_config astra_config lora_ga_config velora_config monteclora_config use_qalora
    qalora_group_size runtime_config merge_weights unsloth_fixed lora_dtype lorap_lr_ratio
    lorap_emb_lr transformers_version _name_or_path _commit_hash _from_model_config
    unsloth_version unsloth_training_method unsloth_load_in_4bit""".split()  # noqa: SIM905
)


class AdapterConfig(BaseModel):
    """These options decide what an adapter computes, with PEFT's names and defaults."""

    model_config = ConfigDict(strict=True, frozen=True)

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    target_modules: str | list[str] = ["q_proj", "v_proj"]
    target_parameters: list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    modules_to_save: list[str] = []
    trainable_token_indices: _Tokens | dict[str, _Tokens] = []
    ensure_weight_tying: bool = False
    base_model_name_or_path: str = ""
    peft_version: str = ""
    task_type: str = ""
    alora_invocation_tokens: _Tokens = []

    @field_validator("task_type", mode="before")
    @classmethod
    def _task_name(cls, value: object) -> str:
        return task_name(value)

    @field_validator("alora_invocation_tokens", mode="before")
    @classmethod
    def _false_is_empty(cls, value: object) -> object:
        return value or []

    @field_validator("r", mode="before")
    @classmethod
    def _whole_number(cls, value: object) -> object:
        return int(value) if isinstance(value, float) and value.is_integer() else value


def task_name(value: object) -> str:
    """Returns a `task_type` as PEFT spells it. Some trainers write the enum's whole name."""
    return str(value or "").upper().removeprefix("TASKTYPE.")


def refuse_other_formats(document: dict[str, Any]) -> None:
    """Refuses the config of another library, which happens to have the same file name."""
    if "peft_type" not in document and {"lora_parameters", "lora_layers"} & document.keys():
        raise Refusal(
            "unsupported",
            f"This {CONFIG} is MLX's, whose tensors and scale differ from PEFT's. Convert the "
            "adapter to PEFT's format.",
        )


def parse_config(document: dict[str, Any]) -> AdapterConfig:
    """Returns the config's options, or raises a Refusal that names the one which is not served."""
    method = document.get("peft_type")
    if not isinstance(method, str):
        message = f"{CONFIG} names no peft_type. Send the file that PEFT's save_pretrained wrote."
        try:  # a config that was written by hand tends to have a second fault
            _refuse_unsupported({k: v for k, v in document.items() if v is not None})
        except Refusal as also:
            message += f" Besides: {also}"
        raise Refusal("invalid_adapter", message)
    if method.upper().removeprefix("PEFTTYPE.") != "LORA":
        raise Refusal("unsupported", f"peft_type is {brief(method)}, not LORA. {_RETRAIN}")
    # PEFT reads null as an option's default, but cannot compute with a null rank or alpha.
    given = {k: v for k, v in document.items() if v is not None or k in ("r", "lora_alpha")}
    known = {key: value for key, value in given.items() if key in AdapterConfig.model_fields}
    if known.get("target_parameters"):  # then no modules are targeted by default
        known.setdefault("target_modules", [])
    try:
        config = AdapterConfig.model_validate(known)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else ""
        raise Refusal(
            "invalid_adapter",
            f"{CONFIG} has {key} = {brief(document.get(key))}: {first['msg']}. Correct it.",
        ) from error
    if config.use_dora and config.lora_bias:
        raise Refusal("invalid_adapter", "PEFT cannot load use_dora together with lora_bias.")
    _refuse_unsupported(given)
    return config


def _refuse_unsupported(document: dict[str, Any]) -> None:
    """Refuses token classifiers, initialisations that changed the base, and unserved options."""
    if (task := task_name(document.get("task_type"))) in _TOKEN_CLASSIFIERS:
        raise Refusal(
            "unsupported",
            f"task_type is {task}: a classifier of each token. Train it as SEQ_CLS, for one label "
            "a text, or as CAUSAL_LM, with the labels as the answer.",
        )
    init = document.get("init_lora_weights", True)
    if not isinstance(init, bool) and str(init).lower() not in _PLAIN_INITS:
        for method, advice in _BASE_CHANGING_INITS.items():
            if str(init).lower().startswith(method):
                raise Refusal(
                    "unsupported",
                    f"init_lora_weights is {brief(init)}, which changed the base model's weights "
                    f"before training. {advice}",
                )
        raise Refusal(
            "unsupported",
            f"init_lora_weights is {brief(init)}, which is unknown here. If it left the base "
            "model's weights alone, set it to true.",
        )
    for key, value in document.items():
        if key in _HARMLESS or key in AdapterConfig.model_fields:
            continue
        # An empty object under one of PEFT's own options still turns that option on.
        if value is False or value in ("", []) or (value == {} and key not in _REFUSED_OPTIONS):
            continue
        if key in _REFUSED_OPTIONS:
            raise Refusal("unsupported", f"{key} is set: {_REFUSED_OPTIONS[key]}. {_RETRAIN}")
        close = difflib.get_close_matches(key[:64], [*AdapterConfig.model_fields], 1)
        hint = f"If {close[0]} was meant, rename it. " if close else ""
        raise Refusal(
            "unsupported",
            f"{CONFIG} has the unknown key {brief(key)} = {brief(value)}, which may change what "
            f"the adapter computes. {hint}If it is only a note, remove it.",
        )


def canonical(document: dict[str, Any]) -> bytes:
    """Returns the bytes that stand for a config in the adapter's digest.

    They are the same for configs that differ only in layout, or in the order of a list that PEFT
    treats as a set. Nested objects keep their order, since the first matching pattern wins.
    """
    ordered: dict[str, Any] = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in sorted(document.items())
    }
    for key in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
        if isinstance(ordered.get(key), list):
            ordered[key] = sorted(ordered[key], key=str)
    return json.dumps(ordered).encode()
