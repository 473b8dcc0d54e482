"""This module tells by name what each file in an adapter's folder is.

The server and the `lorafleet` command both use it, so it imports nothing heavy. The console gets
the two patterns from GET /v1/deployment, so they keep to syntax that JavaScript shares.
"""

import re
from collections.abc import Collection
from pathlib import Path

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of preference
SHARD = re.compile(r"adapter_model-([0-9]{1,6})-of-([0-9]{1,6})\.(safetensors|bin)")

# These are read to tell whether they differ from the base's. Only a classifier keeps config.json.
MODEL_CONFIG = "config.json"
VOCABULARIES = ("tokenizer.model", "vocab.json")  # transformers prefers tokenizer.json to both
COMPARED = (MODEL_CONFIG, *VOCABULARIES)
# What sentence-transformers saves of how an embedder reads and pools.
MODULES, POOLING = "modules.json", "pooling_config.json"
PROMPTS, PREPROCESSING = "config_sentence_transformers.json", "sentence_bert_config.json"
POOLING_FILES = (MODULES, POOLING, PROMPTS, PREPROCESSING)
# The files that are read from a subfolder, with the names under which they are stored.
IN_SUBFOLDERS = {
    "additional_chat_templates/tool_use.jinja": "tool_use.jinja",
    "1_Pooling/config.json": POOLING,
}
NOTE = "left_out.json"  # the server's own file; see left_out.py
NAMES_LISTED = 200  # of the files that are listed without their content

_OTHER_RUNS = (
    r"\.|__|checkpoint|ckpt|(global_?)?step|epoch|iter|merged|(ref|runs|logs?|wandb|data(sets?)?)/"
)
_TRAINER_STATE = (
    r"(?<![a-z])(optim(izers?)?|schedulers?|scaler|sampler|rng|dataloader|args|custom_checkpoint"
    r"|fsdp|(train|trainer|training|recipe|extra|dl)_state|(model|random)_states)(?![a-z])"
)
# A path, relative to the config's folder, of weights, model code or a template. It lies at most
# one folder down, and is not what a trainer keeps in order to resume.
_MAY_AFFECT_ANSWERS = (
    rf"(?:(?!{_OTHER_RUNS})[^/]+/)?(?!\.|adapter_model\.[a-z]+$|[^/]*{_TRAINER_STATE})"
    r"[^/]+\.(?:safetensors|bin|pt|pth|ckpt|npy|npz|h5|msgpack)"
    r"|(?:modeling|tokenization|(?:image_)?processing)_[^/]+\.py|[^./][^/]*\.jinja"
)
REPORTED = re.compile(_MAY_AFFECT_ANSWERS, re.IGNORECASE)


def weights_among(names: Collection[str]) -> list[str]:
    """Returns the files that hold the adapter's tensors: the one PEFT would load, else shards."""
    for whole in WEIGHTS:
        if whole in names:
            return [whole]
    shards = sorted(filter(SHARD.fullmatch, names))
    return [name for name in shards if name.endswith(".safetensors")] or shards


def files_to_read(names: Collection[str], needed: Collection[str]) -> list[str]:
    """Returns those of a folder's files whose content is needed. Of the rest, the name will do."""
    spare = WEIGHTS + (VOCABULARIES if "tokenizer.json" in names else ())
    return [name for name in names if name in needed and name not in spare] + weights_among(names)


def reported_below(folder: Path) -> list[str]:
    """Returns the relative paths of the files to report in an adapter's subfolders."""
    subfolders = (child for child in folder.iterdir() if child.is_dir() and not child.is_symlink())
    paths = (f"{child.name}/{file.name}" for child in subfolders for file in child.glob("*"))
    return sorted(filter(REPORTED.fullmatch, paths))[:NAMES_LISTED]
