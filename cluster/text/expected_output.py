"""What an answer is expected to hold, which decides its parser, its grammar and its stop tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorafleet.cluster.text.tool_formats import THINK_TAGS, CallFormat, ReasoningFormat, Thinking


@dataclass(frozen=True)
class ExpectedOutput:
    """Says what an answer may hold beside its content: reasoning, and calls of which tools."""

    thinking: Thinking | None = None
    calls: CallFormat | None = None
    tools: frozenset[str] = frozenset()
    parallel: bool = True
    named: bool = False  # the request named the one tool to call
    reasoning: ReasoningFormat = THINK_TAGS
    # The tools' `parameters`, for formats that write a number and a string alike.
    schemas: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def form(self) -> CallFormat | None:
        """The format in which the answer is read. Some frame it even if it can hold no call."""
        return self.reasoning.frame or self.calls

    @property
    def markers(self) -> list[str]:
        """The strings that open or close reasoning and calls in such an answer."""
        markers = [self.reasoning.opener, self.reasoning.closer] if self.thinking else []
        if form := self.form:
            markers += [form.opener, form.closer, *form.inner]
        return [marker for marker in markers if marker]

    @property
    def ends(self) -> tuple[str, ...]:
        """The tokens that end such an answer, beside the model's own stop tokens."""
        return self.reasoning.ends + (self.form.ends if self.form else ())
