"""This module plans what only classifiers and embedders have: how a text becomes one vector."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lorafleet.registry.adapter.file_names import MODULES
from lorafleet.registry.adapter.pooling import read_classifier, read_embedder, unapplied_reading
from lorafleet.registry.adapter.tasks import CLASSIFIES, Tasks
from lorafleet.registry.adapter.tokenizer_files import TextSettings, pad_token
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import SCORE
from lorafleet.registry.planning.placement import Placed
from lorafleet.registry.planning.plan import Notice

_SAVE_IT = "Train with task_type SEQ_CLS on AutoModelForSequenceClassification, which saves it."


def plan_pooling(
    upload: Path,
    tasks: Tasks,
    modules: dict[str, Placed],
    text: TextSettings,
    deployment: Deployment,
) -> None:
    """Completes `text.pooling`, or refuses a classifier or an embedder that cannot be computed."""
    found = text.pooling
    if tasks == CLASSIFIES:
        if SCORE not in modules:
            message = f"This is a classifier whose head, score, is not in the file. {_SAVE_IT}"
            raise Refusal("unsupported", message)
        labels = modules[SCORE].tensors["weight"].shape[0]
        found = read_classifier(upload, labels, pad_token(upload, text, deployment))
    if "embed" in tasks:
        found = read_embedder(upload, deployment.spec.hidden, deployment.spec.rope.max_positions)
        text.unapplied = (*text.unapplied, *unapplied_reading(upload, found))
    elif (upload / MODULES).exists():
        text.unapplied = (*text.unapplied, f"sentence-transformers' {MODULES}")
    text.pooling = replace(found, suffix=text.pooling.suffix)


def lost_head(document: dict[str, Any], tasks: Tasks) -> list[Notice]:
    """Warns of an adapter that was trained in a classifier, and saved without its head."""
    mapping = document.get("auto_mapping")
    trained_in = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    if tasks == CLASSIFIES or not trained_in.endswith("ForSequenceClassification"):
        return []
    message = (
        "It was trained in a classifier, whose head is not in the file, so it can only generate. "
    )
    return [Notice("classifier_head_missing", message + _SAVE_IT)]
