"""This module tells what an adapter was trained for: to generate, to classify or to embed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from lorafleet.registry import limits
from lorafleet.registry.adapter.config import CONFIG, AdapterConfig, task_name
from lorafleet.registry.adapter.file_names import MODULES
from lorafleet.registry.adapter.tensor_keys import parse_key
from lorafleet.registry.documents import read_object
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.checkpoint_names import lacks_head
from lorafleet.registry.models.sites import SCORE
from lorafleet.registry.models.spec import ModelSpec

Task = Literal["generate", "classify", "embed"]
Tasks = tuple[Task, ...]  # all that an adapter answers. Its report gives the first

GENERATES: Tasks = ("generate",)
CLASSIFIES: Tasks = ("classify",)
EMBEDS: Tasks = ("embed",)


def read_tasks(upload: Path, config: AdapterConfig, keys: Iterable[str], spec: ModelSpec) -> Tasks:
    """Goes by the tensors as well as by `task_type`, which is often left out or wrong."""
    paths = {key.path for name in keys if (key := parse_key(name, spec))}
    if config.task_type == "SEQ_CLS" or (SCORE in paths and SCORE in config.modules_to_save):
        return CLASSIFIES
    for_features = config.task_type == "FEATURE_EXTRACTION"
    if any(map(lacks_head, paths)):
        embeds = for_features or not config.task_type or (upload / MODULES).exists()
        return EMBEDS if embeds else GENERATES
    return EMBEDS + GENERATES if for_features else GENERATES  # it was trained with the head on


def saves_a_score(upload: Path) -> bool:
    """Says whether the config is a classifier's, before anything else in the upload is read."""
    try:
        config = read_object(upload / CONFIG, limits.CONFIG_BYTES)
    except Refusal:  # the planner reads it again, and gives that verdict
        return False
    saved = config.get("modules_to_save")
    listed = isinstance(saved, list) and SCORE in saved
    return listed or task_name(config.get("task_type")) == "SEQ_CLS"
