"""The class of each syntax, by the name that a CallFormat gives."""

from lorafleet.cluster.text.formats.deepseek import DeepSeek
from lorafleet.cluster.text.formats.harmony import Harmony
from lorafleet.cluster.text.formats.json_calls import JsonCalls
from lorafleet.cluster.text.formats.literals import Gemma4, Pythonic
from lorafleet.cluster.text.formats.syntax import Syntax
from lorafleet.cluster.text.formats.tagged import Glm, QwenXml
from lorafleet.cluster.text.tool_formats import CallFormat

SYNTAXES: dict[str, type[Syntax]] = {
    "json": JsonCalls,
    "deepseek": DeepSeek,
    "harmony": Harmony,
    "qwen_xml": QwenXml,
    "glm": Glm,
    "gemma4": Gemma4,
    "pythonic": Pythonic,
}


def syntax_of(form: CallFormat | None) -> type[Syntax]:
    return SYNTAXES[form.syntax if form else "json"]
