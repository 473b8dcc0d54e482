"""What the bodies of other chat APIs share: each is translated into a chat completion's."""

from typing import Any

from lorafleet.cluster.params.fields import CallBody

Json = dict[str, Any]


class Translated(CallBody):
    """These parameters mean what they do in a chat completion, which also checks their ranges."""

    model: str
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: Json | None = None
    cache_salt: str | None = None

    def chat(self) -> Json:
        """Returns the body of the chat completion that means the same. Null stands for absent."""
        names = Translated.model_fields.keys() - CallBody.model_fields.keys()
        shared = {name: getattr(self, name) for name in names}
        return shared | {"user": self.user, "prompt_cache_key": self.prompt_cache_key}


def function_tool(name: str, description: str | None, schema: Json | None, strict: bool) -> Json:
    given = {
        "name": name,
        "description": description,
        "parameters": schema,
        "strict": strict or None,
    }
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: list[Json]) -> str | list[Json]:
    """Gives a lone text as a string, which is what templates were mostly trained with."""
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""


def schema_format(schema: Json | None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
