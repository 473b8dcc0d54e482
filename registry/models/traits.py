"""The settings of the standard layer, which a family reads from its config."""

from dataclasses import dataclass

from lorafleet.kernels.layout import Activation, Clamp


@dataclass(frozen=True)
class Experts:
    """A mixture of experts: which layers have one, its sizes, and how its router chooses."""

    layers: tuple[int, ...]
    count: int
    chosen: int  # for each token
    inner: int
    normalise: bool  # whether the chosen weights are made to sum to 1
    block: str = "mlp"
    router: str = "gate"
    shared_inner: int = 0
    scale: float = 1.0
    groups: int = 1
    groups_chosen: int = 1
    # Scores are sigmoids, a stored bias steers the choice, and a group counts by its best two.
    sigmoid: bool = False
    activation: Activation | Clamp = "silu"
    gated: bool = True  # or else an expert has only up and down
    bias: bool = False  # on the router and on each expert's projections
    # The files and PEFT hold [experts, inputs, outputs], with gate and up in alternate columns.
    interleaved: bool = False

    @property
    def first(self) -> str:
        """The name of the parameter that an expert applies first."""
        return "gate_up_proj" if self.gated else "up_proj"


@dataclass(frozen=True)
class Latent:
    """The sizes of latent attention, whose keys and values come from one compressed vector."""

    q_rank: int  # 0 if queries are not compressed
    kv_rank: int
    plain_dim: int  # of a key, without its rotated part
    value_dim: int
    interleaved: bool


@dataclass(frozen=True)
class Scales:
    """Constants that multiply the embedding, each block's output, the scores and the logits."""

    embedding: float = 1.0
    residual: float = 1.0
    attention: float | None = None  # by default 1 / sqrt(head_dim)
    logits: float = 1.0


@dataclass(frozen=True)
class Traits:
    """What a family sets in the standard layer. `windows` has each one's sliding window, or 0."""

    windows: tuple[int, ...]
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    latent: Latent | None = None
    scales: Scales = Scales()
    rope: bool = True
    partial_rope: bool = False  # whether the family obeys partial_rotary_factor
    norm_offset: float = 0.0  # 1 where a norm multiplies by 1 + its weight
    activation: Activation = "silu"  # of the dense feed-forward blocks
    soft_cap: float = 0.0  # with it, logits become soft_cap · tanh(logits / soft_cap)
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    per_layer_width: int = 0  # of the further embedding that each layer is given
