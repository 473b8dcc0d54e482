"""Loads a stage's weights from its list of sites, and applies them with a step's adapters."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from lorafleet.kernels.layout import FEW_TOKENS, Activation, Norm, Pool, Rounded, Routes, Rows
from lorafleet.kernels.ops import Ops, has_fp8, ops_for
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import PER_LAYER_TABLE, Site
from lorafleet.replicas.collectives import Collectives
from lorafleet.replicas.lora.slot_pool import Mode, SlotPool
from lorafleet.replicas.model.formats import DenseWeight, QuantizedWeight, Weight, hold

Sum = tuple[Tensor, Tensor | None]  # the base's product, and a delta that the next kernel adds


def total(terms: Sum) -> Tensor:
    """Adds up a product and its delta, where no kernel follows that would."""
    return terms[0] if terms[1] is None else terms[0] + terms[1]


@dataclass(frozen=True)
class Projection:
    """The sites of one group, side by side in one matrix; or one parameter of all the experts."""

    weight: Weight  # a bare tensor is taken as a dense one
    bias: Tensor | None
    widths: tuple[int, ...]
    site: int | None  # the first one's place in the pool; None if adapters cannot reach any

    def __post_init__(self) -> None:
        if isinstance(self.weight, Tensor):
            object.__setattr__(self, "weight", DenseWeight(self.weight))

    def product(self, x: Tensor, exact: bool = False, rounded: Rounded | None = None) -> Tensor:
        """Returns x · weightᵀ + bias. With `exact` it is not rounded to the serving dtype."""
        weight = self.weight
        return weight.apply_exact(x, self.bias) if exact else weight.apply(x, self.bias, rounded)


class Weights:
    """The base weights of a stage, on its device, keyed by the group of each site."""

    def __init__(self, deployment: Deployment, pool: SlotPool, ops: Ops | None = None) -> None:
        spec, base, device = deployment.spec, deployment.base, pool.view.table.device
        kernels, dtype = ops or ops_for(device), deployment.dtype
        rounds = deployment.rounds_activations and dtype.itemsize == 2 and has_fp8(device)
        self.embedding: Tensor | None = None
        self.per_layer_table: Tensor | None = None
        self.head: Tensor | None = None
        self.projections: dict[str, Projection] = {}
        self.norms: dict[str, tuple[Norm, Norm]] = {}  # without and with saved weights
        self.constants = {
            name: base.read(name, device).float()
            for name in spec.constants({site.layer for site in pool.sites})
        }

        def read(names: list[str]) -> Tensor:
            parts = [base.read(name, device) for name in names]
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(deployment.dtype)

        def matrix(names: list[str], inputs: int) -> Weight:
            parts = [
                (base.read_held if kernels.keeps_codes() else base.read)(n, device) for n in names
            ]
            try:
                return hold(parts, dtype, kernels, rounds, inputs)
            except ValueError as error:
                raise SetupError(f"A GPU cannot hold {names[0]}: {error}.") from error

        def group_of(site: Site) -> str:
            return site.path if site.experts else site.group

        for group, members in itertools.groupby((s for s in pool.sites if not s.tower), group_of):
            first, *_ = sites = list(members)
            served = any(site.path in deployment.served for site in sites)
            place, names = (
                pool.index[first.path] if served else None,
                [s.weight_name for s in sites],
            )
            if first.name == PER_LAYER_TABLE:
                self.per_layer_table = read(names)
            elif first.kind == "embedding":
                self.embedding = read(names)
            elif first.kind == "head":
                shared: Tensor | None = self.embedding if spec.tied else None
                self.head = read(names) if shared is None else shared
            elif first.kind == "norm":
                assert first.style is not None
                norm = Norm(read(names), first.style.eps, offset=first.style.offset)
                self.norms[group] = norm, replace(norm, site=place)
            else:
                bias = read([site.bias_name for site in sites]) if first.bias else None
                widths = tuple(site.outputs for site in sites)
                weight = matrix(names, first.inputs)
                self.projections[group] = Projection(weight, bias, widths, place)
        held = [projection.weight for projection in self.projections.values()]
        self.rounds = any(weight.rounds for weight in held)
        routed = {site.path for site in pool.sites if site.experts}  # whose LoRA has its own launch
        dense = (own.weight for group, own in self.projections.items() if group not in routed)
        self.dequantizing = not self.rounds and any(isinstance(w, QuantizedWeight) for w in dense)

    @property
    def nbytes(self) -> int:
        """The memory that the matrices take. A tied head counts once."""
        tables = (self.embedding, self.per_layer_table, self.head)
        ends = {table.data_ptr(): table.nbytes for table in tables if table is not None}
        return sum(ends.values()) + sum(p.weight.nbytes for p in self.projections.values())


@dataclass(frozen=True)
class ForwardPass:
    """What the blocks share during one step, and the operations that they are built from."""

    weights: Weights
    ops: Ops
    pool: Pool
    rows: Rows
    mode: Mode
    touched: int  # a bit for each of the pool's sites on which the step's adapters may act
    rotations: Tensor  # [tokens, 2 (cos, sin), frequencies]
    side: torch.cuda.Stream | None
    caches: Mapping[str, Tensor] = field(default_factory=dict)  # by the path of their block
    states: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)  # likewise
    per_layer: Tensor | None = None  # [tokens, layers * width]: each layer's own embeddings
    ahead: Tensor | None = None  # [tokens]: how many later tokens of its image each may see
    collectives: Collectives = field(default_factory=Collectives)
    _gains: dict[tuple[float, int], Tensor] = field(default_factory=dict)
    _latest: list[tuple[Tensor, Rounded]] = field(default_factory=list)  # at most one

    def rounding(
        self, like: Tensor, width: int, make: Callable[[Rounded | None], Tensor]
    ) -> Tensor:
        """Runs a kernel that can also leave its result in FP8, for the projections that follow."""
        if not self.weights.rounds:
            return make(None)
        rounded = _room_to_round(like, width)
        self._latest[:] = [(x := make(rounded), rounded)]
        return x

    def _product(self, projection: Projection, x: Tensor, exact: bool = False) -> Tensor:
        if exact or not projection.weight.rounds:
            return projection.product(x, exact)
        if (
            not self._latest or self._latest[0][0] is not x
        ):  # no program of its kernel saw a whole row
            self._latest[:] = [(x, _room_to_round(x, x.shape[1]))]
            self.ops.round_rows(*self._latest[0])
        return projection.product(x, rounded=self._latest[0][1])

    def query_gains(self, beta: float, length: int) -> Tensor:
        """Returns 1 + β · ln(1 + ⌊position / length⌋) as [tokens, 1, 1], computed once a step."""
        if (beta, length) not in self._gains:
            spans = (self.rows.positions // length).float()
            self._gains[beta, length] = (1 + beta * spans.log1p())[:, None, None]
        return self._gains[beta, length]

    def norm(self, path: str) -> Norm:
        return self.weights.norms[path][self.mode == Mode.EXTENDED]

    def add_norm(
        self,
        path: str,
        residual: Tensor,
        added: tuple[Tensor | None, Tensor | None] | None = None,
        gain: float = 1.0,
    ) -> Tensor:
        """Adds a block's output to `residual` in place, and returns the normalised sum."""
        x, delta = added or (None, None)
        return self.ops.add_norm(residual, x, delta, self.norm(path), self.rows, self.pool, gain)

    def summed(self, terms: Sum) -> Sum:
        """Adds up a block's output over the shards, the adapters' delta in the same all-reduce."""
        if self.collectives.shard.count == 1:
            return terms
        return self.collectives.all_reduce(total(terms)), None

    def norm_gains(self, squares: Tensor, eps: float, together: int) -> Tensor:
        """Returns what corrects RMS norms whose inputs lie on `together` neighbouring shards.

        `squares` is [tokens, norms]: the mean squares by which this shard alone would normalise.
        """
        shard = self.collectives.shard
        sums = squares.new_zeros((shard.count // together, *squares.shape))
        sums[shard.index // together] = squares / together
        whole = self.collectives.all_reduce(sums)[shard.index // together]
        return ((squares + eps) / (whole + eps)).sqrt()

    def site(self, path: str) -> int | None:
        """Returns a projection's place in the pool, or None if no adapter of the step is on it."""
        projection = self.weights.projections[path]
        if self.mode == Mode.BASE or projection.site is None:
            return None
        own = self.touched >> projection.site & (1 << len(projection.widths)) - 1
        return projection.site if own else None

    def project(self, path: str, x: Tensor, exact: bool = False) -> Sum:
        """Returns the base's product and the adapters' delta. `exact` keeps float32."""
        projection, ops, rows, pool = self.weights.projections[path], self.ops, self.rows, self.pool
        if (site := self.site(path)) is None:
            return self._product(projection, x, exact), None
        partials = ops.lora_partials(x, rows, pool, len(projection.widths))
        delta = x.new_empty((len(x), sum(projection.widths)))

        def lora() -> None:
            ops.shrink(x, partials, rows, pool, site)
            ops.expand(partials, delta, rows, pool, site, projection.widths)

        y = self._beside(lora, lambda: self._product(projection, x, exact))
        if self.mode == Mode.EXTENDED:
            ops.rescale(y, delta, rows, pool, site, projection.widths)
            return y, None
        return y, delta

    def gate(self, path: str, x: Tensor, activation: Activation = "silu") -> Tensor:
        """Returns activation(gate) · up.

        This delta is the widest of all, so for many tokens one kernel computes and adds it without
        writing it to memory.
        """
        ops, rows, pool = self.ops, self.rows, self.pool
        site, fused = self.site(path), len(self.weights.projections[path].widths) == 1
        if site is None or fused or self.mode == Mode.EXTENDED or len(x) <= FEW_TOKENS:
            y, delta = self.project(path, x)
            return self.rounding(y, y.shape[1] // 2, partial(ops.silu_mul, y, delta, activation))
        partials = ops.lora_partials(x, rows, pool, 2)
        y = self._beside(
            lambda: ops.shrink(x, partials, rows, pool, site),
            lambda: self._product(self.weights.projections[path], x),
        )
        return ops.expand_silu(partials, y, rows, pool, site, activation)

    def project_experts(self, path: str, x: Tensor, routes: Routes) -> Sum:
        """Like `project`, with a row for each pair of a token and one of its experts."""
        projection, ops = self.weights.projections[path], self.ops
        if (site := self.site(path)) is None:
            return projection.weight.apply_routed(x, routes, ops, projection.bias), None
        delta = x.new_empty((len(routes.order), projection.widths[0]))
        return self._beside(
            lambda: ops.expert_lora(x, delta, routes, self.rows, self.pool, site),
            lambda: projection.weight.apply_routed(x, routes, ops, projection.bias),
        ), delta

    def _beside(self, lora: Callable[[], None], product: Callable[[], Tensor]) -> Tensor:
        """Runs `lora` on the side stream while `product` runs on the main one.

        `lora` must allocate nothing, because torch's allocator ties memory to a stream.
        """
        # A second stream pays only inside a graph; outside, its events cost more than it hides.
        if self.side is None or not torch.cuda.is_current_stream_capturing():
            lora()
            return product()
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            lora()
        y = product()
        main.wait_stream(self.side)
        return y


def _room_to_round(like: Tensor, width: int) -> Rounded:
    codes = like.new_empty((len(like), width), dtype=torch.float8_e4m3fn)
    return Rounded(codes, like.new_empty(len(like), dtype=torch.float32))
