"""The schemas of answers, for the OpenAPI document.

Routes build their answers as plain data, and a test holds real answers to these schemas.
"""

from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

_Item = TypeVar("_Item")


class Answer(BaseModel):
    """The base of every answer's schema. The text under a field is its description."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    def as_sent(self) -> dict[str, Any]:
        """Returns the JSON that it was read from."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class Listing(Answer, Generic[_Item]):
    """A whole list."""

    data: list[_Item]


class Page(Listing[_Item], Generic[_Item]):
    """One page of a list."""

    has_more: bool
    """If so, ask again with the last entry's name or id as `after`."""


class Notice(Answer):
    """A code for programs, with a message for people."""

    code: str
    message: str


class StageCount(Answer):
    """How many of an adapter's modules apply in one pipeline stage."""

    stage: int
    wrapped_modules: int


class Skipped(Answer):
    """A module of the adapter that does not apply, and why."""

    module: str
    reason: str


class Renamed(Answer):
    """A module that the adapter names otherwise than the base does."""

    old: str = Field(alias="from")
    to: str


class MapDetails(Answer):
    """The ranks and forms that occur in one row of the layer map."""

    ranks: list[int]
    forms: list[str]


class MapRow(MapDetails):
    """One kind of module, across all layers."""

    module: str
    cells: str
    """One for each layer: `#` applied, `x` skipped, `.` not in the adapter, a space if the layer
    has no such module."""
    part: str = ""
    """Where in the model it is: `input`, `attention`, `recurrent`, `mlp`, `experts`, `norms` or
    `output`. In a vision tower it is `layers`, or `outside` them with a cell for each module."""
    experts: int = 0
    """How many experts' weights one cell stands for."""


class MapVision(MapDetails):
    """How many of the adapter's modules in the vision tower apply."""

    applied: int
    skipped: int
    rows: list[MapRow] = []
    """By the tower's own layers. Empty if the adapter has nothing there."""


class MapStage(Answer):
    """Where a pipeline stage begins, and how many of the adapter's bytes it holds."""

    first_layer: int
    bytes: int


class LayerMap(Answer):
    """Where an adapter applies, by module and layer."""

    layers: int
    stages: list[MapStage]
    rows: list[MapRow]
    vision: MapVision | None
    dtype: str
    saved_module_slot: bool


class Report(Answer):
    """What an adapter does in this deployment."""

    name: str | None
    version: int | None
    """Null if it is not stored."""
    digest: str | None
    active: bool
    """Whether this version has traffic, and is not barred."""
    task: Literal["generate", "classify", "embed"] = "generate"
    coverage: Literal["full", "partial", "none"]
    wrapped_modules: int
    """Modules that apply, counted as PEFT names them."""
    stages: list[StageCount]
    skipped: list[Skipped]
    renamed: list[Renamed]
    warnings: list[Notice]
    rank: int
    forms: list[str]
    labels: list[str] = []
    """Of a classifier, in the order of its logits."""
    trigger: list[int] = []
    """Of an activated LoRA: the tokens that each prompt must hold."""
    mix: dict[str, float] = {}
    """Of a mix: the weight of each version that it was made of."""
    slot_bytes: int
    map: LayerMap | None
    refused: Notice | None = None
    """Why today's flags bar this stored version, if they do."""


class Cause(Answer):
    """What went wrong. Programs should go by `code`."""

    message: str
    type: str
    param: str | None
    code: str
    report: Report | None = None
    """With a verdict on an adapter."""


class Error(Answer):
    """An error, in OpenAI's format."""

    error: Cause


class Version(Answer):
    """One stored version of an adapter."""

    version: int
    digest: str
    created: int
    bytes: int
    planned: bool = True
    """False while it is not known whether today's flags bar it, as just after they changed."""
    refused: Notice | None = None
    """Why today's flags bar it, if they do."""
    metadata: dict[str, str] = {}


class Percentiles(Answer):
    """Seconds, to within 3%. They are null if no call had that time."""

    p50: float | None
    p95: float | None


class VersionStats(Answer):
    """How one version has served lately."""

    version: int
    requests: int
    errors: int
    """Calls that ended in any error, a refusal too. A caller that left is none."""
    first_token_seconds: Percentiles
    seconds_per_token: Percentiles


class Entry(Answer):
    """An adapter's name, with its versions and their traffic."""

    name: str
    version: int
    digest: str
    active: bool
    """Whether `version` has traffic, and is not barred."""
    refused: Notice | None = None
    """Why today's flags bar `version`, if they do."""
    versions: list[Version]
    traffic: dict[str, int]
    """Each serving version's weight."""
    rolls_back_to: int | None = None
    """The version that a rollback would go to."""
    pinned: bool
    keep_versions: int | None


class Residence(Answer):
    """Where a pipeline holds a version: in a GPU slot, or in host memory."""

    pipeline: str
    where: Literal["slot", "host"]


class Adapter(Entry, Report):  # type: ignore[misc]
    """An adapter's name, with the report of one of its versions."""

    refused: Notice | None
    """Why today's flags bar this version, if they do."""
    resident: list[Residence]


class Verified(Answer):
    """Whether the adapter changed the last logits of a prompt, and by how much."""

    applied: bool
    max_logit_difference: float


class StageLayers(Answer):
    """The layers of one pipeline stage. Both ends are included."""

    stage: int
    first_layer: int
    last_layer: int


class Deployment(Answer):
    """What is served, what an adapter may change, and who is asking."""

    model: str
    family: str
    dtype: str
    quantization: str | None = None
    """The form in which the base's weights are served, unless that is 16 or 32 bits."""
    kv_cache_dtype: str = "auto"
    stages: list[StageLayers]
    shards: int = 1
    """In each stage."""
    pipelines: int
    max_model_len: int | None
    max_loras: int
    lora_pool_bytes: list[int] = []
    """For adapters, on a device of each stage. It is empty while no pipeline runs."""
    max_lora_rank: int
    saved_module_slots: int
    lora_extra_vocab_size: int
    lora_strict_loading: bool
    lora_target_modules: list[str]
    modules: list[str]
    """Every module that an adapter may change."""
    adapter_files: list[str]
    """The files of a folder that are read. Others need not be sent."""
    adapter_files_in_subfolders: list[str] = []
    adapter_file_patterns: dict[str, str] = {}
    """Regular expressions for whole paths in that folder. A `shard` of the weights is read too.
    A file that matches `reported`, in any case, gets a warning, and may be sent empty."""
    tenant: str
    scope: Literal["generate", "manage"]
    role: Literal["tenant", "admin", "anonymous"] = "tenant"
    """On a server without keys every caller is `anonymous`."""
    concurrent_requests: int | None = None
    """The tenant's quota, if it has one."""
    has_chat_template: bool = True
    """Of the base. An adapter may bring its own."""


class SglangResult(Answer):
    """The outcome of a load or unload, in SGLang's format."""

    success: bool
    error_message: str
    loaded_adapters: dict[str, str]
    """Each served name, with the NAME@VERSION that has most of its traffic."""


class Key(Answer):
    """An API key, without its secret."""

    id: str
    scope: Literal["generate", "manage"]
    label: str
    created: int


class Secret(Answer):
    """The secret of a new API key."""

    api_key: str
    """Shown only this once."""


class KeyWithSecret(Key, Secret):
    """A new API key, with its secret."""


class Holdings(Answer):
    """What a tenant stores, and its limits."""

    storage: dict[Literal["adapters", "bytes"], int]
    quota: dict[str, int]
    """Only the limits that are set."""


class Tenant(Holdings):
    """A tenant, with its API keys."""

    name: str
    created: int
    generation: int
    """How many tenants have had this name."""
    weight: float
    keys: list[Key]


class TenantWithSecret(Tenant, Secret):
    """A new tenant, with the secret of its first API key."""


class Counts(Answer):
    """Numbers of requests and tokens."""

    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    total_tokens: int


class DayOfUse(Counts):
    """What one version, or the base, served on one day in UTC."""

    day: str
    adapter: str | None
    """Null for the base."""
    version: int | None


class Usage(Counts, Holdings):
    """A tenant's totals for the period, and the rows that they add up."""

    tenant: str
    data: list[DayOfUse]


class Change(Answer):
    """An entry of the audit trail. Further fields, by action, say what changed."""

    model_config = ConfigDict(extra="allow")

    id: str
    time: float
    actor: str
    action: str


class Health(Answer):
    """The answer of a router that is alive."""

    status: Literal["ok"]


class Ready(Answer):
    """How many pipelines can serve."""

    pipelines: int
