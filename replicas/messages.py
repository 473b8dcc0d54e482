"""The messages that routers, the scheduler and the stages exchange. All are plain data."""

import enum
from typing import Literal

from msgspec import Struct

LATEST = -1  # in place of a token that was sampled on the device and has not come back yet
COLDEST = 1e-5  # below this temperature, sampling is greedy


class AdapterRef(Struct, frozen=True, array_like=True):
    """Names one stored adapter, with what a pipeline must know of it before it reads its files."""

    key: str  # tenant and digest
    counts: tuple[int, ...]  # the modules that the plan gives each stage
    wide: bool = False
    pinned: bool = False  # it keeps its slot while idle
    label: str = ""  # its name, version and tenant, for logs
    sizes: tuple[int, ...] = ()  # the most bytes that it takes in each stage's pool


class Task(enum.Enum):
    """What a request asks of a pipeline."""

    GENERATE = "generate"
    SCORE = "score"  # computes the prompt, for its log-probabilities, and gives no token
    # Runs in steps of its own, without cached pages, and returns its logits. Two probes differ
    # only by their adapters, and not by the rounding that batching brings.
    PROBE = "probe"
    CLASSIFY = "classify"  # returns the adapter's `score` of the last token
    EMBED = "embed"  # returns the sum of the final hidden states, from `Request.pool_from` on

    @property
    def pools(self) -> bool:
        return self in (Task.CLASSIFY, Task.EMBED)


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a request's tokens are chosen, when it stops, and which scores it gets back."""

    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # how many alternatives; None for no log-probabilities at all
    prompt_logprobs: int | None = None
    probe: bool = False  # the older way to ask for Task.PROBE, which only `task_of` reads
    grammar: str | None = None  # each token must reach the host before the next is sampled
    processed: bool = False  # `logprobs` are of the distribution that was sampled
    support: bool = False  # each token's score comes with its draw's support
    allowed: tuple[int, ...] = ()  # if any, the only tokens that may be chosen
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output may not have

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


# Time, height, width, and a fourth that is 0 for text. For a token that stands for an image it is
# 1, plus the number of that image's later tokens which it may see.
Coordinates = tuple[int, int, int, int]


def text_coordinates(start: int, count: int) -> list[Coordinates]:
    """Returns the RoPE coordinates of text tokens, which are the same on all three axes."""
    return [(i, i, i, 0) for i in range(start, start + count)]


class Image(Struct, array_like=True):
    """One image of a prompt, as the model's image processor left it."""

    digest: bytes
    positions: list[int]  # of the prompt's tokens that stand for it
    pixels: bytes  # float32, unless `normalization` is given
    shape: tuple[int, ...]
    mask: bytes = b""  # which pixels are not padding, where the tower asks
    grid: tuple[int, ...] = ()  # patches down and across, where positions follow them
    # A gain and a shift for each colour. With them, `pixels` has a byte for each value, and only
    # one of a patch's equal frames, which is up to 8 times smaller.
    normalization: tuple[tuple[float, float], ...] = ()


class Request(Struct, array_like=True):
    """One sequence for a pipeline to compute. Each choice of a call is a request of its own."""

    id: str
    tenant: str
    prompt: list[int]
    sampling: Sampling
    adapter: AdapterRef | None = None
    images: list[Image] = []
    coordinates: list[Coordinates] = []  # of the prompt, if it has images
    weight: float = 1.0  # the tenant's weight, by which a busy pipeline divides its tokens
    task: Task = Task.GENERATE
    cache_salt: str = ""  # only requests with the same one share cached prefixes
    active_from: int = 0  # the tokens before this one are computed by the base
    pool_from: int = -1  # as an index into the prompt
    prediction: list[int] = []  # what its answer is expected to resemble, to draft from


class Scored(Struct, array_like=True):
    """A token's log-probability, and the likeliest tokens at its position."""

    logprob: float
    top: list[tuple[int, float]]
    rank: int = 0  # of a prompt's token, from 1 for the likeliest
    support: bytes = b""  # see sampling/support.py


class Failure(Struct, frozen=True, array_like=True):
    """Why a request ended early: a stable code for programs, and a sentence for people."""

    code: str
    message: str


PIPELINE_DOWN = Failure("pipeline_down", "The pipeline stopped before the request was finished.")


class SlotChange(Struct, array_like=True):
    """How one adapter now stands in a pipeline's slots. Without `modules`, no slot has it ready."""

    key: str
    modules: list[int] | None = None
    pinned: bool = False


class Residency(Struct):
    """Which adapters a pipeline holds, and where. Routers send requests where they are held."""

    slots: dict[str, list[int]] = {}  # adapter key → the modules that each stage wrote
    host: set[str] = set()  # in stage 0's host cache
    pinned: list[str] = []

    def after(self, changes: list[SlotChange]) -> "Residency":
        """Returns a copy with these changes, since another thread may be reading this one."""
        slots, pinned = self.slots.copy(), dict.fromkeys(self.pinned)
        for change in changes:
            slots.pop(change.key, None)
            pinned.pop(change.key, None)
            if change.modules is not None:
                slots[change.key] = change.modules
            if change.pinned:
                pinned[change.key] = None
        return Residency(slots, self.host, [*pinned])


class Output(Struct, omit_defaults=True):
    """What one step produced for one request. Its last output has `finish` or `failure`."""

    id: str
    token: int | None = None
    scored: Scored | None = None
    prompt_scores: list[Scored] = []  # of the next prompt tokens, starting from the second
    finish: Literal["stop", "length", "abort"] | None = None
    failure: Failure | None = None
    cached_tokens: int = 0
    logits: bytes | None = None  # float32, for a probe
    # With the first token: the seconds that it waited for its adapter, and then for a lane.
    waits: tuple[float, float] | None = None
    pooled: bytes | None = None  # float32, for a task that pools
    predicted: tuple[int, int] | None = None  # drafts from its prediction: accepted, and not


class Sample(Struct, array_like=True):
    """Asks for the token that follows a chunk."""

    sampling: Sampling
    index: int  # how many tokens the request has been given before
    history: tuple[list[int], list[int]] | None  # prompt and output, when a lane starts anew
    task: Task = Task.GENERATE
    barred: tuple[int, ...] = ()  # tokens that would complete a banned run
    drafted: tuple[int, ...] = ()  # the drafts that come before it in the same step


def task_of(asked: Request | Sample) -> Task:
    """Returns the task, which may also have been given as `Sampling(probe=True)`."""
    return Task.PROBE if asked.sampling.probe else asked.task


class Chunk(Struct, array_like=True):
    """Consecutive tokens of one request within a step."""

    lane: int
    slot: int
    start: int
    tokens: list[int]
    first_page: int = 0
    pages: list[int] = []  # new entries of the lane's page table, from `first_page` on
    sample: Sample | None = None
    score_from: int = 0  # rows from this one on are scored against `targets`, or pooled
    targets: list[int] = []
    alternatives: int = 0
    coordinates: list[Coordinates] = []  # if the request has images
    # On a recurrent model: the snapshot that its lane starts from, and the one that it leaves.
    restore: int = 0
    save: int = 0
    repeat: bool = False  # its one token has been through the state, and is only to be sampled
    # As `first_page` and `pages`, where sliding layers have a page table of their own.
    first_window_page: int = 0
    window_pages: list[int] = []
    pool: Task | None = None
    drafts: int = 0  # so many of its last tokens are guesses, and `sample` is for the one before


class Step(Struct, tag=True, array_like=True):
    """What stage 0 decided, and every stage follows. Chunks are sorted by slot."""

    chunks: list[Chunk]


class ChunkResult(Struct, array_like=True):
    """What the last stage made of one chunk. A chunk inside a prompt has no token."""

    finite: bool = True
    token: int | None = None
    scored: Scored | None = None
    prompt_scores: list[Scored] = []
    logits: bytes | None = None
    failure: Failure | None = None  # ends this request alone
    hidden_finite: bool = False  # every row's last hidden state was checked, and is finite
    pooled: bytes | None = None  # float32, of this chunk's rows alone
    more: list[tuple[int, Scored | None]] = []  # after `token`, one for each accepted draft


class StepResult(Struct, tag=True, array_like=True):
    """The results of a step's chunks, in their order. The last stage sends it to stage 0."""

    chunks: list[ChunkResult]


class Load(Struct, tag=True, array_like=True):
    """Tells every stage to put its share of an adapter into a slot."""

    slot: int
    adapter: AdapterRef
    beside_steps: bool = False  # steps are running, so it must spare the GIL and the CUDA driver
    ticket: int | None = None  # comes back in Loaded, to tell this load from the slot's others
    emptied: tuple[int, ...] = ()  # slots whose bytes are free again, in a pool by bytes


class Loaded(Struct, tag=True, array_like=True):
    """One stage's answer to a Load. The slot can be used once every stage has answered."""

    slot: int
    stage: int
    modules: int  # counted while the slot was filled
    failure: Failure | None = None
    from_host: bool = False
    seconds: float = 0.0
    ticket: int | None = None


def load_timeout(stage: int, seconds: float) -> Failure:
    return Failure(
        "adapter_unavailable",
        f"The adapter could not be loaded: stage {stage} timed out after {seconds:g} s.",
    )


class Fetch(Struct, tag=True, array_like=True):
    """Tells every stage to read an adapter into its host cache, ahead of its load."""

    key: str


class Forget(Struct, tag=True, array_like=True):
    """Tells every stage to drop an adapter from its host cache, and to give up reading it."""

    key: str


class Pages(Struct, tag=True, array_like=True):
    """A count of KV pages. It goes round twice at start: to find the least, then announce it."""

    count: int
    lanes: int = 0  # likewise, since a stage with large recurrent states may have fewer
    pools: tuple[int, ...] = ()  # the bytes for adapters of each stage that it has passed


class Logits(Struct, tag=True, array_like=True):
    """Tells a stage's other shards to compute their columns of the head, for a row in each slot."""

    slots: list[int]


class Stop(Struct, tag=True, array_like=True):
    """Tells every stage to end, once it has passed this on."""


Message = Step | StepResult | Load | Loaded | Fetch | Forget | Pages | Logits | Stop
