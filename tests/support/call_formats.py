"""For each format of calls and reasoning, a small template that writes it as the real ones do."""

import json
from dataclasses import dataclass

from llguidance import LLMatcher
from tokenizers import AddedToken
from transformers.utils.chat_template_utils import render_jinja_template

from lorafleet.cluster.text import tool_formats as formats
from lorafleet.cluster.text.grammars import Outliner, OutputFormat, assemble
from lorafleet.cluster.text.output_parser import ExpectedOutput, OutputParser
from support.models import tokenizer

_TAGS = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_EACH = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
_GEMMA_VALUE = """{% macro value(v) %}
{%- if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}
  {%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


@dataclass(frozen=True)
class Family:
    """`turn` writes the assistant's message `m`, from the end of the prompt to the stop token."""

    calls: formats.CallFormat
    reasoning: formats.ReasoningFormat | None
    turn: str
    before: str = ""
    string_arguments: bool = False

    @property
    def template(self):
        return (
            self.before + "{% if tools %}<functions>{{ tools | tojson }}</functions>{% endif %}"
            "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
            + self.turn
            + "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
            "{% if add_generation_prompt %}<assistant>{% endif %}"
        )

    def write(self, calls, content="", reasoning=""):
        """Returns the text of an answer, as the template writes it."""
        given = json.dumps if self.string_arguments else dict
        made = [{"function": {"name": name, "arguments": given(each)}} for name, each in calls]
        message = {"content": content, "tool_calls": made}
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
        source = self.before + "{% set m = messages[0] %}" + self.turn
        return render_jinja_template([[message]], chat_template=source)[0][0]

    def expected(self, schemas, thinking="may"):
        reasoning = self.reasoning or formats.THINK_TAGS
        return ExpectedOutput(
            thinking, self.calls, frozenset(schemas), True, False, reasoning, schemas
        )


def _deepseek(call, between):
    begin, end = formats.DEEPSEEK_V3.opener, formats.DEEPSEEK_V3.closer
    return (
        f"{_TAGS}{{{{ m.content }}}}{_EACH}{{{{ '{begin}' if loop.first else '{between}' }}}}"
        f"{formats.CALL_BEGIN}{call}{formats.CALL_END}{{{{ '{end}' if loop.last }}}}{{% endfor %}}"
    )


def _listed(opener, closer):
    return (
        "{{ m.content }}" + _EACH + f"{{{{ '{opener}[' if loop.first else ', ' }}}}"
        f"{{{{ f | tojson }}}}{{{{ ']{closer}' if loop.last }}}}{{% endfor %}}"
    )


FAMILIES = {
    "qwen-xml": Family(
        formats.QWEN_XML,
        formats.THINK_TAGS,
        _TAGS + "{{ m.content }}" + _EACH + "{{ '\n' if m.content or not loop.first }}"
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
        "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}",
    ),
    "glm": Family(
        formats.GLM,
        formats.THINK_TAGS,
        _TAGS + "{{ m.content }}" + _EACH + "<tool_call>{{ f.name }}"
        "{% for k, v in f.arguments | items %}<arg_key>{{ k }}</arg_key>"
        "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}"
        "</tool_call>{% endfor %}",
    ),
    "gemma4": Family(
        formats.GEMMA4,
        formats.GEMMA4_THOUGHT,
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
        "{% endif %}{{ m.content }}" + _EACH + "<|tool_call>call:{{ f.name }}"
        "{{ value(f.arguments) }}<tool_call|>{% endfor %}",
        _GEMMA_VALUE + "{{ '<|think|>' if enable_thinking }}",
    ),
    "harmony": Family(
        formats.HARMONY,
        formats.HARMONY_ANALYSIS,
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% endif %}{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}"
        "{% elif m.content %}<|channel|>commentary<|message|>{{ m.content }}<|end|>"
        "<|start|>assistant{% endif %}"
        + _EACH
        + "{{ '<|call|><|start|>assistant' if not loop.first }}"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
        "{% endfor %}",
    ),
    "deepseek-v3": Family(
        formats.DEEPSEEK_V3,
        formats.THINK_TAGS,
        _deepseek(
            "function" + formats.TOOL_SEP + "{{ f.name }}\n```json\n{{ f.arguments + '' }}\n```",
            "\n",
        ),
        string_arguments=True,
    ),
    "deepseek-v3.1": Family(
        formats.DEEPSEEK_V31,
        formats.THINK_TAGS,
        _deepseek("{{ f.name }}" + formats.TOOL_SEP + "{{ f.arguments + '' }}", ""),
        string_arguments=True,
    ),
    "mistral": Family(
        formats.MISTRAL_NAMED,
        formats.MISTRAL_THINK,
        "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
        "{{ m.content }}" + _EACH + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
        "{% endfor %}",
    ),
    "olmo3": Family(
        formats.OLMO3,
        None,
        "{{ m.content }}" + _EACH + "{{ '<function_calls>' if loop.first else '\n' }}{{ f.name }}("
        "{% for k, v in f.arguments | items %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}"
        "{% endfor %}){{ '</function_calls>' if loop.last }}{% endfor %}",
    ),
    "granite": Family(formats.GRANITE, None, _listed("<|tool_call|>", "")),
    "nemotron-json": Family(formats.NEMOTRON_JSON, None, _listed("<TOOLCALL>", "</TOOLCALL>")),
}


def read(expected, pieces):
    """Returns the reasoning, content and calls of an answer that arrives in these pieces."""
    parser, reasoning, content, calls = OutputParser(expected), [], [], []
    for i, piece in enumerate(pieces):
        parsed = parser.add(piece, i == len(pieces) - 1)
        reasoning.append(parsed.reasoning)
        content.append(parsed.content)
        for call in parsed.calls:
            calls += [] if call.name is None else [(call.name, [])]
            calls[call.index][1].append(call.arguments)
    return "".join(reasoning), "".join(content), [(name, "".join(each)) for name, each in calls]


def with_markers(special=True):
    """Returns the tiny tokenizer, with a token for each marker and for each end of a turn."""
    own = tokenizer()
    answers = [family.expected({}) for family in FAMILIES.values()]
    markers = dict.fromkeys(marker for each in answers for marker in (*each.markers, *each.ends))
    own.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in markers])
    return own


def matcher(table, expected, ids, free=False, **options):
    """Returns a matcher of the grammar that forces calls of the expected tools."""
    tools = {
        name: OutputFormat("json", json.dumps({"type": "object"} | schema), options)
        for name, schema in expected.schemas.items()
    }
    outliner = Outliner(ids, expected.reasoning)
    calls = outliner.calls(expected.calls, tools, expected.parallel, free)
    return LLMatcher(table, assemble(outliner.outline(expected.thinking, [calls])), log_level=0)
