"""This module reads how a classifier or an embedder turns a text into its one vector."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from lorafleet.registry import limits
from lorafleet.registry.adapter.file_names import (
    MODEL_CONFIG,
    MODULES,
    POOLING,
    PREPROCESSING,
    PROMPTS,
)
from lorafleet.registry.documents import read_object, read_text
from lorafleet.registry.errors import Refusal, brief, some

_Read = TypeVar("_Read")
_Count = Annotated[int, Meta(gt=0)]
_Label = Annotated[str, Meta(max_length=limits.LABEL_LENGTH)]
_Problem = Literal["regression", "single_label_classification", "multi_label_classification"]
_LEGACY_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_SEND_ALL = "Send the whole folder that sentence-transformers saved."
_RETRAIN = "Train with a Transformer, a Pooling by last token or mean, and perhaps a Normalize."


class Pooling(Struct, frozen=True, omit_defaults=True):
    """How a text is read and pooled. The defaults are the base's, and a plain PEFT embedder's."""

    suffix: tuple[int, ...] = ()  # what the adapter's tokenizer puts after a text

    labels: tuple[str, ...] = ()
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"
    pad: int | None = None  # a classifier reads the last token that is not this one

    mean: bool = False
    normalize: bool = True
    dimensions: int | None = None
    max_tokens: int | None = None  # where training cut a text short of the base's context
    lower_case: bool = False
    as_message: bool = False  # a text goes through the chat template, as a user's message
    generation_prompt: bool = False
    prompts: dict[str, str] = {}  # by name, each to go before a text
    default_prompt: str = ""
    pools_prompt: bool = True


class _Classifier(Struct):
    """The fields of config.json that belong to a classifier's head."""

    id2label: dict[int, _Label] | None = None
    problem_type: _Problem | None = None
    pad_token_id: int | None = None


class _Module(Struct):
    path: str
    type: str


class _Prompts(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: _Count | None = None


def read_classifier(upload: Path, count: int, pad: int | None) -> Pooling:
    """Reads the labels of a head with `count` rows. `pad` holds unless config.json names one."""
    document = _document(upload, MODEL_CONFIG)
    inner = document.get("text_config")
    own = _convert(document, _Classifier, MODEL_CONFIG)
    text = _convert(inner if isinstance(inner, dict) else {}, _Classifier, MODEL_CONFIG)
    names = {i: name for i, name in (own.id2label or {}).items() if name != f"LABEL_{i}"}
    if names and sorted(own.id2label or ()) != list(range(count)):
        raise Refusal(
            "shape_mismatch",
            f"id2label in {MODEL_CONFIG} does not name labels 0 to {count - 1}, which the saved "
            "score has. Send the config that was saved with these weights.",
        )
    independent = count == 1 or own.problem_type == "multi_label_classification"
    activation: Any = "sigmoid" if independent else "softmax"
    return Pooling(
        labels=tuple(names.get(i, f"LABEL_{i}") for i in range(count)),
        activation="none" if own.problem_type == "regression" else activation,
        pad=next((i for i in (text.pad_token_id, own.pad_token_id) if i is not None), pad),
    )


def read_embedder(upload: Path, hidden: int, positions: int) -> Pooling:
    """Reads sentence-transformers' files, if there are any, and refuses what is not computed."""
    if not (upload / MODULES).exists() and not (upload / POOLING).exists():
        if beside := [name for name in (PROMPTS, PREPROCESSING) if (upload / name).exists()]:
            raise Refusal(
                "invalid_adapter",
                f"{beside[0]} is sentence-transformers', but {MODULES} and 1_Pooling/config.json, "
                f"which say how it pools, are missing. {_SEND_ALL}",
            )
        return Pooling()
    normalize = _read_modules(upload) if (upload / MODULES).exists() else True
    pooling, named = _document(upload, POOLING), _document(upload, PROMPTS)
    prompts = _convert(named, _Prompts, PROMPTS)
    texts = {name: text or "" for name, text in (prompts.prompts or {}).items()}
    if (default := prompts.default_prompt_name) is not None and default not in texts:
        message = f"{PROMPTS} has no prompt named {brief(default)}, its default. Correct it."
        raise Refusal("invalid_adapter", message)
    found = {
        "mean": _pools_by_mean(pooling),
        "pools_prompt": pooling.get("include_prompt", True),
        "normalize": normalize,
        "dimensions": prompts.truncate_dim and min(prompts.truncate_dim, hidden),
        "prompts": texts,
        "default_prompt": "" if default is None else texts[default],
    } | _read_preprocessing(upload, positions)
    return _convert(found, Pooling, "sentence-transformers' files")


def unapplied_reading(upload: Path, pooling: Pooling) -> list[str]:
    """Names the ways in which sentence-transformers would read an embedder's texts otherwise."""
    found = []
    side = pooling.max_tokens and _document(upload, "tokenizer_config.json").get("truncation_side")
    if side == "left":
        found.append("truncation_side (a long text keeps its start)")
    if pooling.lower_case and pooling.as_message:
        found.append("do_lower_case on a conversation and on the chat template's own words")
    return found


def _read_modules(upload: Path) -> bool:
    """Refuses any module that is not computed, and returns whether the last one normalises."""
    try:
        listed = read_text(upload / MODULES, limits.CONFIG_BYTES)
        modules = msgspec.json.decode(listed, type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise _malformed(MODULES, error) from error
    kinds = [module.type.removeprefix("sentence_transformers.") for module in modules]
    names = [kind.rpartition(".")[2] for kind in kinds]
    foreign = [module.type for module in modules if module.type in kinds]
    if foreign or names not in (
        ["Transformer", "Pooling"],
        ["Transformer", "Pooling", "Normalize"],
    ):
        listed = some(map(brief, foreign or names))
        raise Refusal("unsupported", f"{MODULES} has the modules {listed}. {_RETRAIN}")
    if modules[1].path != "1_Pooling" or not (upload / POOLING).exists():
        raise Refusal(
            "invalid_adapter",
            f"{MODULES} lists a Pooling, whose settings must be in 1_Pooling/config.json. "
            f"{_SEND_ALL}",
        )
    return len(modules) == 3


def _pools_by_mean(pooling: dict[str, Any]) -> bool:
    """Earlier versions of sentence-transformers write a switch for each mode."""
    switches = (key for key, on in pooling.items() if on and key.startswith("pooling_mode_"))
    older = [_LEGACY_MODES.get(mode := key.removeprefix("pooling_mode_"), mode) for key in switches]
    given = pooling.get("pooling_mode", older or "mean")
    modes = given if isinstance(given, list) else [given]
    if modes not in (["mean"], ["lasttoken"]):
        listed = some(map(brief, modes))
        raise Refusal("unsupported", f"The embedder pools by {listed}. {_RETRAIN}")
    return modes == ["mean"]


def _read_preprocessing(upload: Path, positions: int) -> dict[str, Any]:
    """Returns the fields of a Pooling that say what happens to a text before the model."""
    rest = _document(upload, PREPROCESSING)
    limit = _document(upload, "tokenizer_config.json").get("model_max_length")
    limit = rest.pop("max_seq_length", None) or limit
    modalities = rest.pop("modality_config", None) or {}
    found = {
        "max_tokens": limit if isinstance(limit, int) and 0 < limit < positions else None,
        "lower_case": rest.pop("do_lower_case", False),
        "as_message": isinstance(modalities, dict) and "message" in modalities,
    }
    for prompted in (True, False):
        if rest.get("processing_kwargs") == {"chat_template": {"add_generation_prompt": prompted}}:
            found["generation_prompt"], rest["processing_kwargs"] = prompted, None
    usual = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
    changed = [k for k, v in rest.items() if v and v != usual.get(k) and k != "unpad_inputs"]
    if not isinstance(modalities, dict) or not all(map(_is_final_state, modalities.values())):
        changed.append("modality_config")
    if changed:
        raise Refusal(
            "unsupported",
            f"{PREPROCESSING} sets {some(map(brief, changed))}, which may change the embedding and "
            "is not applied here. Train without it.",
        )
    return found


def _is_final_state(route: object) -> bool:
    return isinstance(route, dict) and route.get("method_output_name") == "last_hidden_state"


def _document(upload: Path, name: str) -> dict[str, Any]:
    most = limits.TOKENIZER_BYTES if name.startswith("tokenizer") else limits.CONFIG_BYTES
    return read_object(upload / name, most) if (upload / name).exists() else {}


def _convert(document: dict[str, Any], shape: type[_Read], name: str) -> _Read:
    try:
        found = msgspec.convert(document, shape, str_keys=True)
        msgspec.json.encode(found)  # a lone surrogate could be neither stored nor sent
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _malformed(name, error) from error
    return found


def _malformed(name: str, error: Exception) -> Refusal:
    message = f"There is a wrong value in {name}: {brief(str(error))}. Correct it."
    return Refusal("invalid_adapter", message)
