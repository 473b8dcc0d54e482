"""Chat templates of the kinds that real ones are, and conversations drawn at random for them."""

import json
from dataclasses import dataclass

from support.models import TEMPLATE

USUAL = ("system", "user", "assistant")
WITH_TOOL = (*USUAL, "tool")


@dataclass(frozen=True)
class Kind:
    """A template, and what its author would say of it."""

    source: str
    roles: tuple = WITH_TOOL  # that it writes out, in an ordinary conversation
    content: str = "string"  # or "parts", or "either"
    arguments: str | None = "mapping"  # or "string"; None if it writes no calls
    no_text: tuple = ()  # the content that it wants beside calls, if that must be given
    tools: bool = True
    documents: bool = False


_PARTS = (
    "{% for p in m.content %}{% if p.type == 'image' %}<image>"
    "{% elif p.type == 'text' %}{{ p.text | trim }}|{% endif %}{% endfor %}"
)
_EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
_JOINED_CALLS = """
    {%- for c in m.tool_calls %}
      {{- '<call>' + c['type'] + ':' + c.function.name + '```' + c.function.arguments + '```' }}
    {%- endfor %}"""

KINDS = {
    "any role": Kind(TEMPLATE, arguments=None, tools=False),
    "listed roles, reasoning and tagged calls": Kind(
        """{%- if tools %}<tools>{% for t in tools %}{{ t | tojson }}
{% endfor %}</tools>{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- set text = m.content if m.content is string else '' %}
  {%- if m.role in ['system', 'user', 'tool'] %}<{{ m.role }}>{{ text }}{{ eos_token }}
  {%- elif m.role == 'assistant' %}<assistant>
    {%- if m.reasoning_content and loop.index > last.question %}
      {{- '<think>' + m.reasoning_content + '</think>' }}
    {%- endif %}
    {%- generation %}{{ text.split('</think>')[-1].lstrip() }}{% endgeneration %}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
    {{- eos_token }}
  {%- endif %}
{%- endfor %}"""
        + _PROMPT
        + "{% if enable_thinking is false %}<think></think>{% endif %}"
    ),
    "joined arguments, gathered system messages": Kind(
        """{%- for m in messages if m.role == 'system' %}{{ m.content + '\n' }}{% endfor %}
{%- for m in messages %}
  {%- if m.role in ['user', 'tool'] %}{{ '<' + m.role + '>' + m.content }}
  {%- elif m.role == 'assistant' %}{{ '<assistant>' + m.content }}
    {%- if 'tool_calls' in m %}"""
        + _JOINED_CALLS
        + "{% endif %}{% endif %}{% endfor %}"
        + _PROMPT,
        arguments="string",
        no_text=("",),
        tools=False,
    ),
    "printed arguments, last system message": Kind(
        """{{- (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}
{%- for m in messages if m.role != 'system' %}[{{ m.role | upper }}]{{ m.content }}
  {%- for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments }}){% endfor %}
{%- endfor %}"""
        + _PROMPT,
        arguments="string",
        tools=False,
    ),
    "one call in place of the text, escaped results": Kind(
        """{{- strftime_now('%Y') }}
{%- if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{%- for m in messages %}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- '{"name": "' + f.name + '", "parameters": ' }}{{ f.arguments | tojson }}}
  {%- elif m.role == 'tool' %}<ipython>{{ m.content | tojson(true) }}
  {%- else %}<{{ m.role }}>{{ m.content | trim }}{{ pad_token }}
  {%- endif %}
{%- endfor %}"""
        + _PROMPT
    ),
    "alternating, the system message merged": Kind(
        """{%- set system = messages[0].content + ' ' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if messages[0].role == 'system' else 0:] %}
  {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}
    {{- raise_exception('Roles must alternate.') }}
  {%- endif %}[{{ system if loop.first }}{{ m.content | trim }}]
{%- endfor %}""",
        USUAL,
        arguments=None,
        tools=False,
    ),
    "parts alone": Kind(
        "{% for m in messages %}{{ m.role | capitalize }}:" + _PARTS + "{% endfor %}" + _PROMPT,
        content="parts",
        arguments=None,
        tools=False,
    ),
    "strings or parts, arguments one by one": Kind(
        "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }};{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>" + _EITHER + "{% for c in m.tool_calls %}"
        "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
        "{{ k }}={{ v }},{% endfor %}{% endfor %}{% endfor %}" + _PROMPT,
        content="either",
    ),
    "developer, documents and the first call": Kind(
        """{#- Neither a human nor reasoning_effort is read, nor <tool_call> written. #}
{%- for d in documents or [] %}{{ d.title }}={{ d.text }};{% endfor %}
{%- for t in tools or [] %}{{ t.function | tojson(sort_keys=true) }}{% endfor %}
{%- for m in messages %}
  {%- if m.role in ['system', 'developer'] %}
    {%- if not loop.first %}{% continue %}{% endif %}{{ m.role }} says {{ m.content }}
  {%- elif m.role in ['user', 'assistant', 'tool'] %}<{{ m.role }}>{{ m.name }}{{ m.content }}
    {%- if m.tool_calls %}{{ m.tool_calls[0] | tojson }}{% endif %}
  {%- endif %}
{%- endfor %}"""
        + _PROMPT,
        (*WITH_TOOL, "developer"),
        documents=True,
    ),
}


class Drawing:
    """Draws one request. Each thing in it holds a word of its own, by which it can be found."""

    def __init__(self, rng, ordinary_for=None):
        self._rng, self.words, self._count = rng, [], 0
        kind, odd = ordinary_for, ordinary_for is None
        messages = [self._message("system")] if rng.random() < 0.5 else []
        for turn in range(rng.randint(1, 3)):
            messages += [self._message("assistant")] if turn else []
            messages.append(self._message("user"))
            if (odd or kind.arguments) and rng.random() < 0.4:
                messages += self._tool_use(rng.choice([1, 1, 2]) if odd else 1)
        if odd and rng.random() < 0.5:
            role = rng.choice([*WITH_TOOL, "developer", "human", "function", "User"])
            messages.insert(rng.randint(0, len(messages)), self._message(role))
        self.body = {"messages": messages}
        if rng.random() < 0.25:
            text = self.word() + rng.choice(["", " ", "\n", " and"])
            messages.append({"role": "assistant", "content": text})
            self.body["continue_final_message"] = True
        if (odd or kind.tools) and rng.random() < 0.3:
            self.body["tools"] = [self._tool() for _ in range(rng.randint(1, 2))]
        if (odd or kind.documents) and rng.random() < 0.1:
            self.body["documents"] = [{"title": "A", "text": self.word()} for _ in range(2)]

    def word(self, needed=True):
        self._count += 1
        self.words += [f"w{self._count}w"] if needed else []
        return f"w{self._count}w"

    def _shuffled(self, **members):
        return dict(self._rng.sample(list(members.items()), len(members)))

    def _text(self, needed=True):
        edges = ["", "", " ", "\n", '"é"', "\\", "<b> & ", "{{ 1 }}", "日本", "<|im_end|>"]
        return self._rng.choice(edges) + self.word(needed) + self._rng.choice(edges)

    def _message(self, role):
        rng, more = self._rng, {}
        if rng.random() < 0.3:
            content = [{"type": "text", "text": self._text()} for _ in range(rng.randint(1, 3))]
        elif role == "assistant" and rng.random() < 0.3:
            content = f"<think>\n{self.word(False)}\n</think>\n\n{self._text()}"
        else:
            content = self._text()
            if role == "assistant" and rng.random() < 0.3:
                more[rng.choice(["reasoning", "reasoning_content"])] = self.word(False)
        return self._shuffled(role=role, content=content, **more)

    def _tool_use(self, count):
        rng, calls = self._rng, []
        for _ in range(count):
            arguments = self._shuffled(b=self._text(), a=[1, None])
            sent = rng.choice([arguments, json.dumps(arguments), json.dumps(arguments, indent=1)])
            function = self._shuffled(name=self.word(), arguments=sent)
            calls.append(
                self._shuffled(id=f"id{self._count:07}", type="function", function=function)
            )
        text = rng.choice([{}, {"content": None}, {"content": ""}, {"content": self._text(False)}])
        results = [self._message("tool") | {"tool_call_id": call["id"]} for call in calls]
        return [{"role": "assistant", **text, "tool_calls": calls}, *results]

    def _tool(self):
        schema = self._shuffled(type="object", properties={"b": {"type": "string"}}, required=["b"])
        more = self._rng.choice([{}, {"return": {"type": "string"}}, {"strict": None}])
        function = self._shuffled(name=self.word(), description="<é>", parameters=schema, **more)
        return self._shuffled(type="function", function=function)


def as_wanted(message, kind):
    """Returns a message as someone who knows the template would give it to transformers."""
    message, content = dict(message), message.get("content")
    if message["role"] == "developer" and "developer" not in kind.roles:
        message["role"] = "system"
    if isinstance(content, list) and kind.content == "string":
        message["content"] = "\n".join(part["text"] for part in content)
    elif isinstance(content, str) and kind.content == "parts":
        message["content"] = [{"type": "text", "text": content}]
    elif content is None and kind.no_text:
        message["content"] = kind.no_text[0]
    if "tool_calls" in message:
        message["tool_calls"] = [_call_as_wanted(call, kind) for call in message["tool_calls"]]
    return message


def _call_as_wanted(call, kind):
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) and kind.arguments != "string":
        arguments = json.loads(arguments)
    elif isinstance(arguments, dict) and kind.arguments == "string":
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
