"""DeepSeek's calls: a name and JSON arguments, between special tokens."""

import re
from collections.abc import Mapping

from lorafleet.cluster.text.formats.json_calls import JsonArguments
from lorafleet.cluster.text.formats.rules import Rules, either, literal
from lorafleet.cluster.text.formats.syntax import NAME
from lorafleet.cluster.text.text_feed import Reading
from lorafleet.cluster.text.tool_formats import (
    CALL_BEGIN,
    CALL_END,
    DEEPSEEK_V3,
    TOOL_SEP,
    CallFormat,
)


class DeepSeek(JsonArguments):
    """V3 and R1 write `function`, a separator, the name and a fenced block of JSON.

    V3.1 writes the name, the separator and the JSON. Either is read, whichever was expected.
    """

    head = re.compile(
        rf"(?:{DEEPSEEK_V3.opener}\s*)?{CALL_BEGIN}\s*(?:function{TOOL_SEP})?{NAME}\s*"
        rf"(?:{TOOL_SEP}|```(?:json)?)?\s*(?=\{{|{CALL_END})"
    )

    @classmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        def one(name: str, arguments: str) -> str:
            if form.name_first:
                return f"{literal(name)} {separator} {arguments}"
            return rf'"function" {separator} {literal(name)} "\n```json\n" {arguments} "\n```"'

        begin, separator, end = map(rules.marker, (CALL_BEGIN, TOOL_SEP, CALL_END))
        call = rules.rule(f"{begin} {either(map(one, tools, tools.values()))} {end}")
        between = "" if form.name_first else r'"\n"'
        rest = f"{call} ({between} {call})*" if many else call
        rest += f" {rules.marker(form.closer)}"
        return cls._opened(rules, form.opener, rest, free, CALL_BEGIN)

    @property
    def _borders(self) -> tuple[str, ...]:
        return self.form.opener, self.form.closer, CALL_BEGIN, CALL_END

    def _content_and_calls(self) -> Reading[None]:
        yield from self._calls_after(self._call, self.form.opener, CALL_BEGIN)

    def _call(self) -> Reading[bool]:
        feed = self.feed
        if not (head := (yield from feed.match(self.head))):
            return False
        feed.cut(head.end())
        emit = self._begin(head["name"])
        if (yield from feed.starts("{")):
            yield from self._object(emit, in_row=False)
        else:
            emit("{}")
        yield from feed.skip("}`")
        yield from feed.take(CALL_END)
        yield from feed.take(self.form.closer)
        return True
