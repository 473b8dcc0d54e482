"""What a pipeline has done since it started, and what it holds now."""

import bisect

from msgspec import Struct, field

from lorafleet.replicas.messages import Loaded

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Durations(Struct):
    """A histogram of seconds.

    `counts[i]` lie above BOUNDS[i - 1] and up to BOUNDS[i]. The last count has the rest.
    """

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


class StageCounters(Struct):
    """The adapter loads of one stage, by where the adapter came from."""

    host_loads: Durations = field(default_factory=Durations)  # hits of the host cache
    store_loads: Durations = field(default_factory=Durations)
    failed_loads: int = 0

    def count(self, loaded: Loaded) -> None:
        if loaded.failure:
            self.failed_loads += 1
        else:
            (self.host_loads if loaded.from_host else self.store_loads).add(loaded.seconds)


class Counters(Struct):
    """A pipeline's gauges and totals, which stage 0 reports to the routers.

    Stage 0 decides slots and pages for every stage, so only loads differ by stage.
    """

    running: int = 0
    waiting: int = 0
    lanes: int = 0
    slots: int = 0
    slots_filled: int = 0
    slots_leased: int = 0
    slots_pinned: int = 0
    leases: int = 0
    pages: int = 0  # of the fuller pool, where sliding layers have one of their own
    pages_held: int = 0  # by requests; a page that only caches a prefix is free

    steps: int = 0
    prompt_tokens: int = 0  # of admitted requests, the cached ones too
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    slot_hits: int = 0  # requests whose adapter was in a slot, or on its way to one
    slot_loads: int = 0
    evictions: int = 0
    refusals: int = 0  # for a full queue
    queue_wait: Durations = field(default_factory=Durations)  # from arrival to the first step
    slot_wait: Durations = field(default_factory=Durations)  # from arrival to a loaded slot
    stages: list[StageCounters] = []
    draft_tokens: int = 0
    accepted_drafts: int = 0

    pools: tuple[int, ...] = ()  # each stage's bytes for adapters, or each of its shards'
    pool_bytes: int = 0  # of the stage whose pool is fullest
    pool_filled: int = 0
    pool_leased: int = 0
