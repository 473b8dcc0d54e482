"""This module opens an adapter's weights, whole or sharded, to read one tensor at a time."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from lorafleet.registry import limits
from lorafleet.registry.adapter.file_names import SHARD, weights_among
from lorafleet.registry.adapter.file_names import WEIGHTS as WEIGHTS
from lorafleet.registry.adapter.left_out import read_note
from lorafleet.registry.documents import refuse_placeholder
from lorafleet.registry.errors import Refusal, brief, some

_FLOATS = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


@dataclass(frozen=True)
class TensorFile:
    """A TensorFile lists the shapes and dtypes of a weights file, and reads a tensor on demand."""

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    read: Callable[[str], torch.Tensor]

    def is_float(self, key: str) -> bool:
        return self.dtypes[key] in _FLOATS.values()


def open_tensors(folder: Path) -> TensorFile:
    """Opens the adapter's weights, or raises a Refusal that names their fault."""
    names = weights_among([path.name for path in folder.iterdir()])
    if not names:
        advice = "Send it too."
        if others := read_note(folder).names:
            advice = f"If one of {some(others)} holds the adapter's weights, rename it."
        raise Refusal("invalid_adapter", f"There is no {' or '.join(WEIGHTS)}. {advice}")
    _check_shards(names)
    shapes: dict[str, tuple[int, ...]] = {}
    holders: dict[str, TensorFile] = {}
    for name in names:
        file = _open_one(folder / name)
        if twice := shapes.keys() & file.shapes.keys():
            raise Refusal(
                "invalid_adapter",
                f"{brief(min(twice))} is in {name} and in an earlier shard. Send the shards of "
                "one save.",
            )
        shapes |= file.shapes
        holders |= dict.fromkeys(file.shapes, file)
        if len(shapes) > limits.TENSORS:
            raise Refusal("too_large", f"The adapter has more than {limits.TENSORS} tensors.")
    for key in shapes:
        if len(key) > limits.KEY_LENGTH:
            raise Refusal("too_large", f"{brief(key)} is over {limits.KEY_LENGTH} characters long.")
    dtypes = {key: file.dtypes[key] for key, file in holders.items()}
    return TensorFile(shapes, dtypes, lambda key: holders[key].read(key))


def _check_shards(names: list[str]) -> None:
    """Refuses an incomplete set of shards. Their names tell that, so no index file is needed."""
    shards = [(int(found[1]), int(found[2])) for found in map(SHARD.fullmatch, names) if found]
    if not shards:
        return
    count, *other_counts = sorted({count for _, count in shards}, reverse=True)
    if count > limits.SHARDS:
        raise Refusal("too_large", f"The weights are in more than {limits.SHARDS} shards.")
    if other_counts or len(shards) > count:
        raise Refusal(
            "invalid_adapter",
            f"These shards are from more than one save: {some(names)}. Remove the older ones.",
        )
    numbers = {number for number, _ in shards}
    first = 0 if 0 in numbers else 1
    if missing := [str(n) for n in range(first, first + count) if n not in numbers]:
        raise Refusal(
            "invalid_adapter",
            f"The weights are in {count} shards, and these are missing: {some(missing)}. Send "
            "them all.",
        )


def _open_one(path: Path) -> TensorFile:
    with path.open("rb") as file:
        refuse_placeholder(path.name, file.read(64))
    return _open_pickle(path) if path.suffix == ".bin" else _open_safetensors(path)


def _unreadable(path: Path, cause: object) -> Refusal:
    return Refusal(
        "invalid_adapter",
        f"{path.name} is cut short or damaged ({brief(str(cause))}). Save or copy it again.",
    )


def _open_safetensors(path: Path) -> TensorFile:
    try:
        file = safe_open(path, "pt", backend="pread")  # a mapping would count as memory in use
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
    except SafetensorError as error:
        raise _unreadable(path, error) from error
    shapes = {key: tuple(part.get_shape()) for key, part in slices.items()}
    dtypes = {key: part.get_dtype() for key, part in slices.items()}
    return TensorFile(shapes, dtypes, file.get_tensor)


def _open_pickle(path: Path) -> TensorFile:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise Refusal(
            "invalid_adapter",
            f"{path.name} is damaged, or holds more than tensors, and no code in it is run. Save "
            "the adapter as safetensors.",
        ) from error
    except Exception as error:  # a damaged pickle raises nearly any type
        raise _unreadable(path, error) from error
    if not isinstance(state, dict) or not all(map(_is_named_tensor, state.items())):
        raise Refusal(
            "invalid_adapter",
            f"{path.name} is not a flat dictionary of dense tensors; a trainer's checkpoint "
            "holds more. Save the adapter with save_pretrained.",
        )
    shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    dtypes = {key: _FLOATS.get(tensor.dtype, str(tensor.dtype)) for key, tensor in state.items()}
    return TensorFile(shapes, dtypes, lambda key: state[key].detach())


def _is_named_tensor(item: tuple[object, object]) -> bool:
    key, tensor = item
    return (
        isinstance(key, str)
        and key.isprintable()
        and isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )
