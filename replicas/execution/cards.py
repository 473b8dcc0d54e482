"""Finds this machine's GPUs, and says at once if the driver or a card cannot serve."""

from dataclasses import dataclass

import torch

from lorafleet.kernels.ops import FP8_CAPABILITY
from lorafleet.registry.errors import SetupError

_TRITON_CAPABILITY, _BFLOAT16_CAPABILITY = (7, 0), (8, 0)
_LEAST_DRIVER = {"12": 525, "13": 580}  # by the major version of the CUDA that torch was built for


@dataclass(frozen=True)
class Card:
    """One GPU."""

    name: str
    capability: tuple[int, int]
    memory: int

    @classmethod
    def of(cls, device: torch.device | int) -> "Card":
        own = torch.cuda.get_device_properties(device)
        return cls(own.name, (own.major, own.minor), own.total_memory)

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= _BFLOAT16_CAPABILITY

    def check(self, dtype_name: str, kv_cache_dtype: str) -> None:
        """Raises if the card lacks a type that the flags ask for."""
        if dtype_name == "bfloat16" and not self.has_bfloat16:
            raise SetupError(
                f"bfloat16 needs a card of compute capability 8.0 or more, which a {self} is not. "
                "Pass --dtype float16."
            )
        if kv_cache_dtype == "fp8" and self.capability < FP8_CAPABILITY:
            raise SetupError(
                "--kv-cache-dtype fp8 needs a card of compute capability 8.9 or more, which a "
                f"{self} is not."
            )


def find_cards(most: int = 1) -> list[Card]:
    """Returns the first few GPUs, or raises a SetupError that says why no kernel could run there.

    It takes no memory on them.
    """
    build = f"torch {torch.__version__}"
    if (cuda := torch.version.cuda) is None:
        raise SetupError(f"{build} has no CUDA. Install a build that has, or pass --device cpu.")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        least = _LEAST_DRIVER.get(cuda.partition(".")[0])
        driver = f"NVIDIA's driver {least} or later" if least else "a driver for that version"
        raise SetupError(
            f"CUDA does not start. {build} is built for CUDA {cuda}, and needs {driver}: upgrade "
            "the driver, or install a torch for an older CUDA. A container also needs to be given "
            f"a GPU, and the driver's folder in LD_LIBRARY_PATH. torch says: {error}"
        ) from error
    cards = [Card.of(index) for index in range(min(most, torch.cuda.device_count()))]
    targets = torch.cuda.get_arch_list()
    for card in cards:
        if card.capability < _TRITON_CAPABILITY:
            raise SetupError(
                f"Triton compiles no kernels for a {card}. Use a newer card, or pass --device cpu."
            )
        if not any(_runs_on(target, card) for target in targets):
            raise SetupError(
                f"{build} has no code for a {card}, only for {', '.join(targets)}. Install a "
                "build that has, or pass --device cpu."
            )
    return cards


def _runs_on(target: str, card: Card) -> bool:
    """Says whether code for a target, such as sm_80, sm_90a or compute_120, runs on a card."""
    kind, _, number = target.partition("_")
    built = divmod(int(number.rstrip("af")), 10)
    if number.endswith("a"):
        return built == card.capability
    return built <= card.capability and (kind == "compute" or built[0] == card.capability[0])
