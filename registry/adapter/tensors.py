"""This module opens an adapter's weights file, so that one tensor at a time can be read."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from lorafleet.registry import limits
from lorafleet.registry.documents import refuse_placeholder
from lorafleet.registry.errors import Refusal, brief

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of preference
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
    """Opens the weights file that PEFT would choose, or raises a Refusal that names its fault."""
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if path is None:
        raise Refusal("invalid_adapter", f"There is no {' or '.join(WEIGHTS)}. Send it too.")
    with path.open("rb") as file:
        refuse_placeholder(path.name, file.read(64))
    tensors = _open_pickle(path) if path.suffix == ".bin" else _open_safetensors(path)
    if len(tensors.shapes) > limits.TENSORS:
        raise Refusal("too_large", f"{path.name} has more than {limits.TENSORS} tensors.")
    for key in tensors.shapes:
        if len(key) > limits.KEY_LENGTH:
            raise Refusal("too_large", f"{brief(key)} is over {limits.KEY_LENGTH} characters long.")
    return tensors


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
        raise _unreadable(path, "it is not a dictionary of dense tensors")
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
