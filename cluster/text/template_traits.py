"""Learns what a chat template reads, by rendering small conversations and looking at the result.

Templates disagree on how content and a call's arguments are given, and most pass over what they do
not know without a word. Their source is no guide, since a word in it may be a comment.
"""

import itertools
import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, get_args

from lorafleet.cluster.text.tool_formats import SIGNS, THINK, THOUGHT
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.chat_template import render

Json = dict[str, Any]
CallField = Literal["name", "arguments", "id"]
ReasoningPlace = Literal["reasoning_content", "reasoning", "thinking", "part"]  # keys, or a part

# Digits, which no filter changes. Nine of them are also an id that Mistral's templates take.
_FIRST, _SECOND, _UNREAD, _ID = "731000001", "731000002", "731000003", "731000004"
_CALLED, _OFFERED = "f731000005", "f731000006"
_ARGUMENTS = {"city": _SECOND}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city."}},
    "required": ["city"],
}
_TOOLS = [
    {"type": "function", "function": {"name": _OFFERED, "description": "A.", "parameters": _SCHEMA}}
]


@dataclass(frozen=True)
class ContentForms:
    """The forms in which a template reads the content of one role's messages."""

    string: bool = False
    one_part: bool = False
    many_parts: bool = False  # some read the first part and no other

    def __bool__(self) -> bool:
        return self.string or self.one_part

    def of_text(self, text: str) -> str | list[Json]:
        return [_part(text)] if self.one_part and not self.string else text


@dataclass(frozen=True)
class CallForms:
    """The form in which a template reads an assistant's past tool calls."""

    no_text: tuple[Json, ...] = ({},)  # the ways to say that no content goes with them, best first
    string_arguments: bool = False
    written: CallField = "name"  # a field by which a call can be found in the prompt


@dataclass(frozen=True)
class ReasoningForms:
    """The place in which a template reads an assistant's past reasoning."""

    place: ReasoningPlace | None = None
    beside_text: bool = True  # whether a turn with calls may have both reasoning and content

    def placed(self, message: Json, reasoning: str) -> Json:
        """Returns the message with its reasoning where the template reads it."""
        content = message.get("content")
        if self.place == "part":
            parts = content if isinstance(content, list) else [_part(content)] if content else []
            return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
        return {self.place: reasoning} | message if self.place else message


@dataclass(frozen=True)
class Traits:
    """All that the trials of one template have shown."""

    roles: dict[str, ContentForms]  # of the usual roles, those that it reads
    calls: CallForms
    shows_tools: bool
    efforts: frozenset[str]  # the usual values of `reasoning_effort` that it takes, if it reads it
    thinking_switch: str | None  # the variable that turns reasoning on and off
    signs: str  # the markers of reasoning and of tool calls that it writes
    reasoning: ReasoningForms
    needs_descriptions: bool  # whether it fails on a tool that has none

    def content(self, role: str) -> ContentForms:
        return self.roles.get(role) or self.roles.get("user") or ContentForms(string=True)


@lru_cache(128)  # as many as transformers keeps compiled
def learn(template: str, special: tuple[tuple[str, str], ...]) -> Traits:
    """Tries out a template, once in each process. `special` holds its tokenizer's named tokens."""
    trials = _Trials(template, dict(special))
    ask, user = trials.ask, trials.user
    roles = {
        "system": trials.content_forms("system", [], [ask]),
        "user": user,
        "assistant": trials.content_forms("assistant", [ask], [ask]),
    }
    if trials.knows_developer(roles["system"] or user):
        roles["developer"] = trials.content_forms("developer", [], [ask])
    calls = trials.call_forms(roles["assistant"] or user)
    called = _call_message(calls.no_text[0], calls.string_arguments)
    roles["tool"] = trials.content_forms("tool", [ask, called], [])
    shows_tools = _OFFERED in trials.prompt([ask], tools=_TOOLS)
    undescribed = [{"type": "function", "function": {"name": _OFFERED, "parameters": _SCHEMA}}]
    needs_descriptions = shows_tools and not trials.prompt([ask], tools=undescribed)
    switches = [
        name
        for name in ("enable_thinking", "thinking")
        if trials.prompt([ask], **{name: True}) != trials.prompt([ask], **{name: False})
    ]
    reasoning = trials.reasoning_forms(called, roles["assistant"] or user)
    efforts = trials.efforts()
    trials.try_reasoning(roles["assistant"] or user)
    return Traits(
        {role: forms for role, forms in roles.items() if forms},
        calls,
        shows_tools,
        efforts,
        switches[0] if switches else None,
        " ".join(sorted(trials.signs)),
        reasoning,
        needs_descriptions,
    )


class _Trials:
    """Renders conversations with one template, and notes the markers that it writes."""

    def __init__(self, template: str, special: dict[str, str]) -> None:
        self.signs: set[str] = set()
        self._template = template
        # Some templates render nothing unless they are given tools, or a system message.
        for tools, system in itertools.product([None, _TOOLS], [None, "Help.", [_part("Help.")]]):
            self._variables = special | {"tools": tools, "add_generation_prompt": True}
            self._opening = [{"role": "system", "content": system}] if system else []
            self.user = self.content_forms("user", [], [])
            if self.user:
                break
        self.ask = {"role": "user", "content": self.user.of_text("Hello.")}

    def prompt(self, messages: list[Json], **variables: object) -> str:
        """Returns the prompt, or nothing if the template fails, which is a finding too."""
        if messages[0]["role"] in ("user", "assistant"):
            messages = self._opening + messages
        try:
            text = render(self._template, self._variables | variables | {"messages": messages})
        except Refusal:
            return ""
        self.signs.update(sign for sign in SIGNS if sign in text)
        return text

    def content_forms(self, role: str, before: list[Json], after: list[Json]) -> ContentForms:
        """A list that is only printed, as Python or as JSON, gives itself away by an unread key."""

        def reads(content: object, *words: str) -> bool:
            message = {"role": role, "content": content}
            message |= {"tool_call_id": _ID, "name": _CALLED} if role == "tool" else {}
            text = self.prompt([*before, message, *after])
            return all(word in text for word in words) and _UNREAD not in text

        first = _part(_FIRST) | {"unread": _UNREAD}
        many = reads([first, _part(_SECOND + "0")], _FIRST, _SECOND + "0")
        return ContentForms(reads(_FIRST, _FIRST), many or reads([first], _FIRST), many)

    def knows_developer(self, forms: ContentForms) -> bool:
        """Says whether the template does more with that role than with any unknown one."""
        known, unknown = (
            self.prompt([{"role": role, "content": forms.of_text(_FIRST)}, self.ask])
            .lower()
            .replace("stranger", "developer")
            for role in ("developer", "stranger")
        )
        return known != unknown

    def call_forms(self, assistant: ContentForms) -> CallForms:
        """Arguments are a mapping, as transformers documents them, unless only a string works."""
        shown: dict[bool, list[tuple[Json, str]]] = {}
        answer = {"role": "tool", "content": assistant.of_text("Done.")}
        for as_string in (False, True):
            shown[as_string] = []
            for no_text in ({}, {"content": assistant.of_text("")}, {"content": None}):
                messages = [self.ask, _call_message(no_text, as_string)]
                text = self.prompt(messages) or self.prompt([*messages, answer])
                if _CALLED in text or _SECOND in text or _ID in text:
                    shown[as_string].append((no_text, text))
        as_string = any(json.dumps(_ARGUMENTS) in text for _, text in shown[True]) and not any(
            _SECOND in text and repr(_ARGUMENTS) not in text for _, text in shown[False]
        )
        if not (working := shown[as_string]):
            return CallForms(({"content": assistant.of_text("")},))
        text = working[0][1]
        written: CallField = "name" if _CALLED in text else "arguments" if _SECOND in text else "id"
        return CallForms(tuple(no_text for no_text, _ in working), as_string, written)

    def efforts(self) -> frozenset[str]:
        prompts = {
            (effort, bool(switch)): self.prompt([self.ask], reasoning_effort=effort, **switch)
            for effort in ("none", "low", "medium", "high")
            for switch in ({}, {"enable_thinking": True})
        }
        if len({(switched, text) for (_, switched), text in prompts.items()}) == 2:
            return frozenset()
        return frozenset(effort for (effort, _), text in prompts.items() if text)

    def reasoning_forms(self, called: Json, assistant: ContentForms) -> ReasoningForms:
        """Tries each place on a turn with a call, whose reasoning most templates keep."""
        for place in get_args(ReasoningPlace):
            forms = ReasoningForms(place)
            alone, beside = (
                self.prompt([self.ask, forms.placed(called | text, _FIRST)])
                for text in ({}, {"content": assistant.of_text("Wait.")})
            )
            printed = place == "part" and ('"thinking"' in alone or "'thinking'" in alone)
            if _FIRST in alone and not printed:
                return ReasoningForms(place, _FIRST in beside)
        return ReasoningForms()

    def try_reasoning(self, assistant: ContentForms) -> None:
        """Notes the marker of a template that writes an answer's reasoning, or takes it out."""
        said = {"role": "assistant", "content": assistant.of_text(_SECOND)}
        self.prompt([self.ask, said | {"reasoning_content": _FIRST}], add_generation_prompt=False)
        signs = set(self.signs)  # the next prompt may only repeat the marker that it is given
        reasoned = said | {"content": assistant.of_text(f"{THINK}{_FIRST}{THOUGHT}{_SECOND}")}
        text = self.prompt([self.ask, reasoned, self.ask, said, self.ask])
        self.signs = signs | ({THOUGHT} if _SECOND in text and _FIRST not in text else set())


def _part(text: str) -> Json:
    return {"type": "text", "text": text}


def _call_message(no_text: Json, string_arguments: bool) -> Json:
    arguments = json.dumps(_ARGUMENTS) if string_arguments else _ARGUMENTS
    call = {"id": _ID, "type": "function", "function": {"name": _CALLED, "arguments": arguments}}
    return {"role": "assistant", **no_text, "tool_calls": [call]}
