"""The shapes of answers, for the OpenAPI document. Routes build their answers as plain data."""

from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

_Item = TypeVar("_Item")


class Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Listing(Answer, Generic[_Item]):
    data: list[_Item]


class Page(Listing[_Item], Generic[_Item]):
    has_more: bool
    """If so, ask again with the last entry's name or id as `after`."""


class Notice(Answer):
    code: str
    message: str


class StageCount(Answer):
    stage: int
    wrapped_modules: int


class Skipped(Answer):
    module: str
    reason: str


class Renamed(Answer):
    old: str = Field(alias="from")
    to: str


class MapDetails(Answer):
    ranks: list[int]
    forms: list[str]


class MapRow(MapDetails):
    module: str
    cells: str
    """One for each layer: `#` applied, `x` skipped, `.` not in the adapter, a space if the layer
    has no such module."""


class MapVision(MapDetails):
    applied: int
    skipped: int


class MapStage(Answer):
    first_layer: int
    bytes: int


class LayerMap(Answer):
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
    """Whether this version has traffic."""
    coverage: Literal["full", "partial", "none"]
    wrapped_modules: int
    """Modules that apply, counted as PEFT names them."""
    stages: list[StageCount]
    skipped: list[Skipped]
    renamed: list[Renamed]
    warnings: list[Notice]
    rank: int
    forms: list[str]
    slot_bytes: int
    map: LayerMap | None


class Cause(Answer):
    message: str
    type: str
    param: str | None
    code: str
    report: Report | None = None
    """With a verdict on an adapter."""


class Error(Answer):
    error: Cause


class Version(Answer):
    version: int
    digest: str
    created: int
    bytes: int


class Entry(Answer):
    name: str
    version: int
    digest: str
    active: bool
    versions: list[Version]
    traffic: dict[str, int]
    """Each serving version's weight."""
    pinned: bool
    keep_versions: int | None


class Residence(Answer):
    pipeline: str
    where: Literal["slot", "host"]


class Adapter(Entry, Report):  # type: ignore[misc]
    refused: Notice | None
    """Why today's flags bar this version, if they do."""
    resident: list[Residence]


class Verified(Answer):
    applied: bool
    max_logit_difference: float


class StageLayers(Answer):
    stage: int
    first_layer: int
    last_layer: int


class Deployment(Answer):
    model: str
    family: str
    dtype: str
    stages: list[StageLayers]
    pipelines: int
    max_model_len: int | None
    max_loras: int
    max_lora_rank: int
    saved_module_slots: int
    lora_extra_vocab_size: int
    lora_strict_loading: bool
    lora_target_modules: list[str]
    modules: list[str]
    """Every module that an adapter may change."""
    adapter_files: list[str]
    """The files of a folder that are read. Others need not be sent."""
    tenant: str
    scope: Literal["generate", "manage"]


class SglangResult(Answer):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]
    """Each served name, with the NAME@VERSION that has most of its traffic."""


class Key(Answer):
    id: str
    scope: Literal["generate", "manage"]
    label: str
    created: int


class Secret(Answer):
    api_key: str
    """Shown only this once."""


class KeyWithSecret(Key, Secret):
    pass


class Holdings(Answer):
    storage: dict[Literal["adapters", "bytes"], int]
    quota: dict[str, int]
    """Only the limits that are set."""


class Tenant(Holdings):
    name: str
    created: int
    generation: int
    """How many tenants have had this name."""
    weight: float
    keys: list[Key]


class TenantWithSecret(Tenant, Secret):
    pass


class Counts(Answer):
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    total_tokens: int


class DayOfUse(Counts):
    day: str
    adapter: str | None
    """Null for the base."""
    version: int | None


class Usage(Counts, Holdings):
    tenant: str
    data: list[DayOfUse]


class Change(Answer):
    """Further fields, by action, say what changed."""

    model_config = ConfigDict(extra="allow")

    id: str
    time: float
    actor: str
    action: str


class Health(Answer):
    status: Literal["ok"]


class Ready(Answer):
    pipelines: int
