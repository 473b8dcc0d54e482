"""The base class and the field types that the bodies of all calls share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

Token = Annotated[int, Field(ge=0, lt=1 << 31, strict=True)]

# Parameters of OpenAI, vLLM and SGLang that are not served, with the values that ask for nothing.
# Clients send those. An empty list asks for nothing either, whatever its name.
_IDLE: dict[str, tuple[object, ...]] = {
    "function_call": ("none", "auto"),
    "verbosity": ("medium",),
    "suffix": ("",),
    "stream": (False,),
    "speed": ("standard", "fast"),
    "truncation_side": ("left",),
    "routed_experts_prompt_start": (0,),
    "return_mm_kwargs": (True, False),
    **dict.fromkeys(["early_stopping", "watermarking", "return_hidden_states"], (False,)),
    **dict.fromkeys(["return_prompt_text", "return_token_offsets"], (False,)),
    **dict.fromkeys(["mm_processor_kwargs", "media_io_kwargs", "vllm_xargs"], ({},)),
    **dict.fromkeys(["kv_transfer_params", "ec_transfer_params", "custom_params"], ({},)),
}


class Body(BaseModel):
    """A JSON object in a request. An unknown field is refused, and null counts as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


class CallBody(Body):
    """The body of a call to a model. An unknown field that asks for nothing is accepted."""

    priority: Literal[0] = 0  # clients send it at its default, and no other value is served
    # These name the caller or the call, or hint at caching and speed. Gateways add them to every
    # call, whatever its route. Those of `session` keep a caller on one version of a canary.
    user: str | None = None
    safety_identifier: str | None = None
    request_id: str | None = None
    rid: str | list[str] | None = None
    session_id: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False
    service_tier: str = "auto"
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None

    @property
    def session(self) -> str | None:
        return self.prompt_cache_key or self.user

    @model_validator(mode="before")
    @classmethod
    def _idle_is_absent(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        served = cls.model_fields
        return {
            name: value
            for name, value in given.items()
            if name in served or not (value == [] or value in _IDLE.get(name, ()))
        }
