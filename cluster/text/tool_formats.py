"""The ways in which models mark their reasoning and tool calls, and which way a model uses.

A format is a row of plain data. The classes in `formats/` read it, and give its grammar.
"""

import hashlib
import re
import secrets
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

THINK, THOUGHT = "<think>", "</think>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
FUNCTION = "<function="
ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END = (
    f"<{slash}arg_{part}>" for part in ("key", "value") for slash in ("", "/")
)
QUOTE = '<|"|>'
CALL_BEGIN, CALL_END, TOOL_SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"  # noqa: RUF001
START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = (
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")
)

# An answer may begin with reasoning, or its prompt has begun it. Reasoning that is "unasked" is
# split out if the model writes it all the same, but a grammar does not allow it.
Thinking = Literal["may", "begun", "unasked"]
_Format = TypeVar("_Format")


@dataclass(frozen=True)
class CallFormat:
    """One family of models' way of writing tool calls, shared by the parser and the grammar."""

    opener: str
    closer: str = ""
    key: str = "arguments"
    bare: bool = False  # a call needs no opener, and then stands at the start of the answer
    listed: bool = False  # one opener, then a JSON list of calls
    name_first: bool = False  # NAME[ARGS]{…} in place of one JSON object
    short_ids: bool = False  # the template insists on nine letters and digits
    syntax: str = "json"  # its class in formats/table.py
    inner: tuple[str, ...] = ()  # further markers, which may be special tokens
    ends: tuple[str, ...] = ()  # tokens that end a turn, whatever generation_config.json says

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"

    def fitting_id(self, given: str) -> str:
        """Returns a call's id in a form that the template takes. Equal ids stay equal."""
        if not self.short_ids or re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]


@dataclass(frozen=True)
class ReasoningFormat:
    """One family of models' way of setting reasoning apart from the answer."""

    opener: str
    closer: str
    label: str = ""  # a word after the opener
    switch: str = ""  # what a prompt holds if it asks for reasoning
    repeats: bool = False  # reasoning may also come later in an answer
    frame: CallFormat | None = None  # a format in which the whole answer is, calls or not
    ends: tuple[str, ...] = ()  # as in CallFormat


HERMES = CallFormat("<tool_call>", "</tool_call>")
LLAMA3 = CallFormat("<|python_tag|>", key="parameters", bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True, short_ids=True, inner=(ARGS, CALL_ID))
MISTRAL_NAMED = replace(MISTRAL, listed=False, name_first=True)
PLAIN = replace(LLAMA3, key="arguments")  # for calls that are forced on a model with no format
GRANITE = CallFormat("<|tool_call|>", listed=True)
NEMOTRON_JSON = CallFormat("<TOOLCALL>", "</TOOLCALL>", listed=True)
QWEN_XML = replace(HERMES, syntax="qwen_xml")
GLM = replace(
    HERMES,
    syntax="glm",
    inner=(ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END),
    ends=("<|observation|>",),
)
GEMMA4 = CallFormat(
    "<|tool_call>", "<tool_call|>", syntax="gemma4", inner=(QUOTE,), ends=("<|tool_response>",)
)
DEEPSEEK_V3 = CallFormat(
    "<｜tool▁calls▁begin｜>",  # noqa: RUF001
    "<｜tool▁calls▁end｜>",  # noqa: RUF001
    syntax="deepseek",
    inner=(CALL_BEGIN, CALL_END, TOOL_SEP),
)
DEEPSEEK_V31 = replace(DEEPSEEK_V3, name_first=True)
HARMONY = CallFormat(
    CHANNEL, CALL, syntax="harmony", inner=(START, CONSTRAIN, MESSAGE, END), ends=(CALL, RETURN)
)
OLMO3 = CallFormat("<function_calls>", "</function_calls>", syntax="pythonic")

THINK_TAGS = ReasoningFormat(THINK, THOUGHT)
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA4_THOUGHT = ReasoningFormat(
    "<|channel>", "<channel|>", "thought", "<|think|>", repeats=True, ends=("<turn|>",)
)
HARMONY_ANALYSIS = ReasoningFormat(CHANNEL, END, "analysis", frame=HARMONY)

# A template shows the first format of whose signs it writes all.
_CALL_SIGNS: dict[tuple[str, ...], CallFormat] = {
    (HERMES.opener, FUNCTION): QWEN_XML,
    (HERMES.opener, ARG_KEY): GLM,
    (HERMES.opener,): HERMES,
    (MISTRAL.opener,): MISTRAL,
    (GEMMA4.opener,): GEMMA4,
    (CHANNEL, "to=functions."): HARMONY,
    (CALL_BEGIN, f"function{TOOL_SEP}"): DEEPSEEK_V3,
    (CALL_BEGIN, TOOL_SEP): DEEPSEEK_V31,
    (GRANITE.opener,): GRANITE,
    (NEMOTRON_JSON.opener,): NEMOTRON_JSON,
    (OLMO3.opener, "<functions>"): OLMO3,
    ("ipython", "parameters"): LLAMA3,
}
_REASONING_SIGNS: dict[tuple[str, ...], ReasoningFormat] = {
    (f"{CHANNEL}final{MESSAGE}",): HARMONY_ANALYSIS,
    (GEMMA4_THOUGHT.closer,): GEMMA4_THOUGHT,
    (GEMMA4_THOUGHT.switch, GEMMA4.opener): GEMMA4_THOUGHT,
    (MISTRAL_THINK.closer,): MISTRAL_THINK,
    (THOUGHT,): THINK_TAGS,
}
# All that this module looks for in what a template writes.
SIGNS = (ARGS, *sorted({sign for signs in (*_CALL_SIGNS, *_REASONING_SIGNS) for sign in signs}))

# The values of --tool-call-parser and --reasoning-parser, which are vLLM's and SGLang's.
CALL_PARSERS = {
    **dict.fromkeys(["hermes", "qwen", "qwen25", "granite4"], HERMES),
    **dict.fromkeys(["llama3_json", "llama3"], LLAMA3),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml"], QWEN_XML),
    **dict.fromkeys(["openai", "gpt-oss"], HARMONY),
    **dict.fromkeys(["glm", "glm45", "glm47"], GLM),
    **dict.fromkeys(["deepseek_v3", "deepseekv3"], DEEPSEEK_V3),
    **dict.fromkeys(["deepseek_v31", "deepseekv31"], DEEPSEEK_V31),
    "mistral": MISTRAL,
    "gemma4": GEMMA4,
    "granite": GRANITE,
    "nemotron_json": NEMOTRON_JSON,
    "olmo3": OLMO3,
}
_ALWAYS_BEGUN = ("deepseek_r1", "deepseek-r1", "qwen3-thinking")
REASONING_PARSERS = {
    **dict.fromkeys([*_ALWAYS_BEGUN, "qwen3", "deepseek_v3", "deepseek-v3", "olmo3"], THINK_TAGS),
    **dict.fromkeys(["glm45", "glm47", "nemotron_v3", "nemotron_3"], THINK_TAGS),
    **dict.fromkeys(["openai_gptoss", "gpt-oss"], HARMONY_ANALYSIS),
    "gemma4": GEMMA4_THOUGHT,
    "mistral": MISTRAL_THINK,
}


def call_format(template: str, flag: str, own: bool) -> CallFormat | None:
    """Returns the format that --tool-call-parser names or the template shows, if there is one.

    `template` is text that the template writes. The flag describes the operator's template, so an
    adapter's `own` template overrules it.
    """
    if flag == "none":
        return None
    shown = _shown(_CALL_SIGNS, template) if own or flag == "auto" else None
    chosen = shown or CALL_PARSERS.get(flag)
    return MISTRAL_NAMED if chosen is MISTRAL and ARGS in template else chosen


def reasoning_format(
    template: str, flag: str = "auto", own: bool = False
) -> ReasoningFormat | None:
    """Returns the format that --reasoning-parser names or the template shows, as `call_format`.

    The flag "none" does not hide the format, since an answer may be framed in it.
    """
    named = REASONING_PARSERS.get(flag)
    return (_shown(_REASONING_SIGNS, template) if own or not named else None) or named


def _shown(formats: dict[tuple[str, ...], _Format], template: str) -> _Format | None:
    return next(
        (form for signs, form in formats.items() if all(s in template for s in signs)), None
    )


def thinking(template: str, flag: str, prompt: str, own: bool = False) -> Thinking | None:
    """Says whether the answer may begin with reasoning, or the prompt has begun it already.

    `template` is text that the template writes. None means that there is no reasoning to split out.
    """
    if flag == "none":
        return None
    known = reasoning_format(template, flag, own)
    form, end = known or THINK_TAGS, prompt[-64:].rstrip()
    if form.frame:
        return "may"
    if end.endswith(form.closer):
        return "unasked" if form.switch else None
    if end.endswith(form.opener + form.label) or (flag in _ALWAYS_BEGUN and form is THINK_TAGS):
        return "begun"
    if not known:
        return None
    return "may" if form.switch in prompt else "unasked"
