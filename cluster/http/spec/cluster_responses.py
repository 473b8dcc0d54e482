"""The schemas of the operator's view of the cluster."""

from typing import Literal

from lorafleet.cluster.http.spec.responses import Answer, Listing, Notice, StageLayers


class Problem(Notice):
    """Something that is wrong, with what to do about it."""

    severity: Literal["error", "warning"]


class StageState(StageLayers):
    """One stage of a pipeline, with the adapters that it has loaded since it started."""

    shards: int
    loads_from_host: int
    loads_from_store: int
    failed_loads: int


class Resident(Answer):
    """An adapter in a slot."""

    tenant: str
    digest: str
    names: list[str] | None
    """Up to four NAME@VERSION with this content: none if deleted, null if Redis cannot tell."""
    pinned: bool
    modules: list[int]
    """What each stage wrote into the slot."""


class Pool(Answer):
    """A pipeline's slots. `hits` and `evictions` count from its start."""

    slots: int
    slots_in_use: int
    """By a request or a load."""
    bytes: int
    """For adapters, on a device of the stage whose pool is fullest."""
    bytes_filled: int
    bytes_in_use: int
    hits: int
    evictions: int
    in_host_cache: int
    adapters: list[Resident]


class Cache(Answer):
    """A pipeline's KV cache. Tokens and preemptions count from its start."""

    pages: int
    pages_held: int
    prompt_tokens: int
    cached_tokens: int
    preemptions: int


class PipelineState(Answer):
    """One pipeline, as of its last report. Rates are over the last 10 seconds."""

    id: str
    state: Literal["ready", "draining", "stalled", "silent"]
    stages: list[StageState]
    running: int
    waiting: int
    lanes: int
    prompt_tokens_per_second: float
    generated_tokens_per_second: float
    cache: Cache
    pool: Pool


class LostPipeline(Answer):
    """A pipeline that stopped answering without having drained."""

    id: str
    time: float


class Service(Answer):
    """Whether Redis or the store answers, and how soon."""

    reachable: bool
    seconds: float | None
    error: str | None


class RedisState(Service):
    """The state of Redis."""

    writable: bool


class StoreState(Service):
    """The state of the adapter store."""

    location: str
    free_bytes: int | None
    """Null for a bucket."""
    scratch_free_bytes: int | None = None
    """On the disk through which the answering router's uploads and downloads pass."""


class BarredVersion(Answer):
    """A stored version that today's flags bar."""

    tenant: str
    adapter: str
    version: int
    has_traffic: bool
    code: str


class Barred(Listing[BarredVersion]):
    """The first 100 barred versions, those with traffic first, and the counts of all."""

    count: int
    with_traffic: int
    unplanned: int
    """Versions of which it is not known yet."""


class Refused(Answer):
    """One tenant's errors of one code on one route. The last three fields are the latest's."""

    tenant: str
    route: str
    code: str
    count: int
    time: int
    adapter: str | None
    message: str | None
    """Null for a 400, whose message could quote a prompt."""


class Refusals(Listing[Refused]):
    """The latest 100 kinds of error in the last `minutes`, and the count of all."""

    minutes: int
    count: int


class Cluster(Answer):
    """The state of the cluster. `barred` and `refusals` are null while Redis cannot give them."""

    healthy: bool
    """Whether no problem is an error."""
    problems: list[Problem]
    time: float
    model: str
    pipelines_minimum: int
    pipelines_maximum: int
    pipelines: list[PipelineState]
    lost_pipelines: list[LostPipeline]
    """In the last 15 minutes."""
    redis: RedisState
    store: StoreState
    barred: Barred | None
    refusals: Refusals | None
