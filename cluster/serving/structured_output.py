"""Turns a request's output format and tools into the grammar that the last stage follows."""

import msgspec

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import current_call, in_thread
from lorafleet.cluster.params.generation import ChatBody, Options
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.text.grammars import GRAMMAR_BYTES, Outliner
from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.replicas.sampling.grammar_matcher import GrammarSpec

ALL_GRAMMARS_BYTES = 16 << 20  # of one call, where each choice carries its own copy


async def grammar_for(
    fleet: FleetContext, target: Target, options: Options, expected: ExpectedOutput, choices: int
) -> str | None:
    """Returns the encoded grammar for `Sampling.grammar`, or None if any answer will do."""
    quick = current_call().is_small
    formats = await in_thread(options.formats, quick=quick)
    if not formats and not expected.calls:
        return None
    if len(formats) > 1:
        message = f"{' and '.join(sorted(formats))} each ask for a format. Give one."
        raise ApiError(400, "invalid_request", message, min(formats))
    dialect, param = target.dialect, next(iter(formats), "tools")
    outliner = Outliner(dialect.single_tokens(expected.markers), expected.reasoning)
    answers = []
    if expected.calls and isinstance(options, ChatBody):
        auto = options.tool_choice == "auto"
        if auto and not formats and not any(function.strict for function in options.offered):
            return None
        if not auto:  # the answer is a call, and has no content to give a format
            formats, param = {}, "tools"
        tools = await in_thread(
            lambda: {tool.name: tool.arguments_format() for tool in options.offered}, quick=quick
        )
        answers.append(
            outliner.calls(expected.calls, tools, expected.parallel, auto and not formats)
        )
    answers += map(outliner.formatted, formats.values())
    if options.ignore_eos or options.min_tokens:
        name = "ignore_eos" if options.ignore_eos else "min_tokens"
        message = f"{name} cannot go with {param}, whose grammar decides where the answer ends."
        raise ApiError(400, "invalid_request", message, name)
    if not dialect.stop_ids and not options.stop_token_ids:
        message = f"This model has no stop token to end {param} with. Give stop_token_ids."
        raise ApiError(400, "invalid_request", message, param)

    outline = outliner.outline(expected.thinking, answers)
    size = sum(len(each.source.encode()) + len(str(each.options)) for each in outline.shapes)
    if size > GRAMMAR_BYTES:
        message = f"A grammar may have {GRAMMAR_BYTES} bytes; that of {param} has {size}."
        raise ApiError(400, "invalid_grammar", message, param)
    grammar = await fleet.dialects.compile(target.tenant, outline, param)
    stops = dialect.stop_ids
    added = {t.id: "" if t.special or t.id in stops else t.content for t in dialect.added}
    encoded = msgspec.json.encode(GrammarSpec(target.tenant, grammar, added))
    if len(encoded) * choices > ALL_GRAMMARS_BYTES:
        message = (
            f"The grammar's {len(encoded)} bytes times {choices} choices is over "
            f"{ALL_GRAMMARS_BYTES}. Ask for fewer choices at once."
        )
        raise ApiError(400, "too_many_choices", message, "n")
    return encoded.decode()
