"""What all syntaxes share: reading reasoning, content and raw strings, and their grammars."""

import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import ClassVar

from lorafleet.cluster.text.expected_output import ExpectedOutput
from lorafleet.cluster.text.formats.rules import Rules, literal
from lorafleet.cluster.text.formats.schema_rules import SchemaRules
from lorafleet.cluster.text.text_feed import Reading, TextFeed
from lorafleet.cluster.text.tool_formats import CallFormat, ReasoningFormat, Thinking

Emit = Callable[[str], None]

NAME = r"(?P<name>[\w.:-]+)"
_RAW_SIGN = re.compile(r"""[<}\n"'\\]""")  # those with which a raw string or a call can end
_MOST_REREADS = 4  # of one answer; after these, any call inside a string is taken to have cut it


class Syntax(ABC):
    """One way of writing calls. An instance reads one answer, and the class gives the grammar.

    The reading methods are generators that pause when they need more text, so each reads like a
    parser of a whole string. The work is linear in the length of the text.
    """

    head: re.Pattern[str]  # a call from its opener to its arguments, with the group `name`
    endings: ClassVar[tuple[str, ...]] = ()  # how a sound call that has raw strings ends
    json_arguments: ClassVar[bool] = True  # or else `arguments_rule` gives their grammar

    def __init__(self, expected: ExpectedOutput) -> None:
        self.expected, self.form, self.feed = expected, expected.form or CallFormat(""), TextFeed()
        self.calls = 0
        # What has been read and not yet passed on.
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.names: dict[int, str] = {}
        self.arguments: defaultdict[int, list[str]] = defaultdict(list)
        self._left_open = False  # the text has no further end of reasoning
        self._rereads = 0

    @classmethod
    @abstractmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        """Returns a Lark expression for a call of one of the tools, or for `many` calls.

        `tools` gives the expression of each one's arguments. With `free`, the answer may be any
        text, and calls may follow it.
        """

    @classmethod
    def arguments_rule(cls, schema: SchemaRules, form: CallFormat) -> str:
        """Returns a Lark expression for arguments that fit the schema."""
        return schema.as_json(schema.root)

    @classmethod
    def reasoning_rule(cls, rules: Rules, form: ReasoningFormat, thinking: Thinking) -> str:
        """Returns a Lark expression for what may come before the answer."""
        rest = f"{rules.text_until(form.closer)} SPACE?"
        if thinking == "begun":
            return rest
        label = literal(form.label + "\n") if form.label else ""
        return rf'("\n"? {rules.marker(form.opener)} {label} {rest})?'

    @classmethod
    def content_rule(cls, rules: Rules, content: str) -> str:
        """Returns a Lark expression for an answer whose content is the given expression."""
        return content

    @staticmethod
    def _opened(rules: Rules, opener: str, rest: str, free: bool, *others: str) -> str:
        """Returns the opener and `rest`. Free text holds none of the `others` that begin a call."""
        if not free:
            return f"{rules.marker(opener)} {rest}"
        text = rules.text_without(opener, *others)
        return f"{text} | {rules.ended(text, opener)} {rest}"

    def read(self) -> Reading[None]:
        """Reads the whole answer."""
        feed, thinking = self.feed, self.expected.thinking
        if thinking and (yield from feed.at(self.expected.reasoning.opener)):
            yield from self._opened_reasoning()
        elif thinking == "begun":
            yield from self._reasoning()
        if self.expected.calls:
            yield from self._content_and_calls()
        yield from self._content()

    @abstractmethod
    def _content_and_calls(self) -> Reading[None]:
        """Reads from the end of the reasoning to the end of the text."""

    def _calls_after(self, calls: Callable[[], Reading[bool]], *openers: str) -> Reading[None]:
        """Reads content, and `calls` at each opener. That returns False if it has read nothing."""
        while (space := (yield from self._content(*openers))) is not None:
            if (yield from calls()):
                yield from self.feed.skip()
            else:
                self.content += [space, self.feed.cut(1)]

    def _content(self, *markers: str) -> Reading[str | None]:
        """Does as `_copy` into the content, less any further reasoning."""
        form = self.expected.reasoning
        again = form.opener if form.repeats and self.expected.thinking else ""
        while (space := (yield from self._copy(self.content, again, *markers))) is not None:
            if not (yield from self.feed.starts(again)):
                break
            self.content.append(space)
            yield from self._opened_reasoning()
        return space

    def _opened_reasoning(self) -> Reading[None]:
        yield from self.feed.take(self.expected.reasoning.opener)
        yield from self.feed.take(self.expected.reasoning.label)
        yield from self._reasoning()

    def _reasoning(self) -> Reading[None]:
        """Reads reasoning to its end.

        A call within it is only a thought. But models forget to end their reasoning, so calls that
        end the whole text are real. Text is held back from the first call until that is known.
        """
        feed, form, closer = self.feed, self.form, self.expected.reasoning.closer
        opener = form.opener if form.closer else ""
        yield from feed.skip()
        while (space := (yield from self._copy(self.reasoning, closer, opener))) is not None:
            if (yield from feed.take(closer)):
                yield from feed.skip()
                return
            if not (yield from self._at_call()):
                self.reasoning += [space, feed.cut(1)]
                continue
            if self._left_open:
                return
            held: list[str] = []
            ended = (yield from self._copy(held, closer)) is None
            if ended and "".join(held).rstrip().endswith(form.closer):
                self._left_open = True
                feed.put_back("".join(held))
                return
            self.reasoning += [space, *held]

    def _at_call(self) -> Reading[re.Match[str] | None]:
        """Returns the head of the call that comes next, if it calls a tool that was offered."""
        if not (yield from self.feed.starts(self.form.opener)):
            return None
        head = yield from self.feed.match(self.head)
        return head if head and head["name"] in self.expected.tools else None

    def _at_border(self) -> Reading[re.Match[str] | None]:
        """Does as `_at_call`, inside an earlier call that may have been cut short here."""
        return self._at_call()

    def _begin(self, name: str) -> Emit:
        """Counts a new call, and returns the function that adds to its arguments."""
        index, self.calls = self.calls, self.calls + 1
        self.names[index], self.arguments[index] = name, []
        return lambda text: self.arguments[index].append(text)

    def _copy(self, into: list[str], *markers: str) -> Reading[str | None]:
        """Passes on the text before the next marker, and returns the white space that ends it.

        That space is not passed on. If no marker comes, all text is, and the result is None.
        """
        feed, space = self.feed, list[str]()
        firsts = "|".join(re.escape(marker[0]) for marker in markers if marker)
        while feed.window or (yield from feed.more()):
            if not firsts:
                into.append(feed.cut(len(feed.window)))
                continue
            if (yield from feed.starts(*markers)):
                return "".join(space)
            first = re.compile(firsts).search(feed.window, 1)
            text = feed.cut(first.start() if first else len(feed.window))
            if shown := text.rstrip():
                into += [*space, shown]
                space.clear()
            space.append(text[len(shown) :])
        into += space
        return None

    def _raw(
        self, emit: Emit, take_end: Callable[[], Reading[object]], escapes: bool = False
    ) -> Reading[bool]:
        """Passes on a string until `take_end` has taken its end, and says whether that came.

        From what looks like the next call, text is held back. It belongs to the string if that
        ends after whole calls. Otherwise the string was cut short there, and it is read again.
        """
        feed, held = self.feed, list[str]()
        depth = 0
        while feed.window or (yield from feed.more()):
            sign = _RAW_SIGN.search(feed.window)
            if length := sign.start() if sign else len(feed.window):
                pass
            elif depth and (ending := (yield from feed.starts(*self.endings))):
                length, depth = len(ending), depth - 1
            elif not depth and (yield from take_end()):
                emit("".join(held))
                return True
            elif head := (yield from self._at_border()):
                if not self.endings or self._rereads >= _MOST_REREADS:
                    break
                held.append(feed.cut(head.end()))
                depth += not (yield from feed.starts(self.form.closer))
                continue
            elif held and not depth and (yield from feed.starts(self.form.opener)):
                length = depth = 1
            else:
                pairs = ("\\\\", '\\"', "\\'") if escapes else ()
                length = len((yield from feed.starts(*pairs))) or 1
            (held.append if held else emit)(feed.cut(length))
        self._rereads += 1
        feed.put_back("".join(held))
        return False

    def _string(self, emit: Emit, take_end: Callable[[], Reading[object]]) -> Reading[bool]:
        """Passes on a raw string as JSON. One that was cut short lacks its closing quote."""
        emit('"')
        if whole := (yield from self._raw(lambda text: emit(quote(text)[1:-1]), take_end)):
            emit('"')
        return whole


def quote(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)
