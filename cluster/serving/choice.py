"""This module turns the engine's outputs for one choice into pieces of text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from lorafleet.cluster.common.turns import pause
from lorafleet.cluster.params.generation import Options
from lorafleet.cluster.text.detokenizer import Detokenizer, StopStrings
from lorafleet.cluster.text.images import Prompt
from lorafleet.cluster.text.tokenization import Dialect
from lorafleet.replicas.messages import Output, Scored


@dataclass
class Piece:
    """A piece is what one choice has added since its last piece: text, tokens and scores."""

    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: list[Scored | None] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token, in the choice's whole text
    finish: str | None = None
    stop_reason: str | int | None = None
    prompt_scores: list[Scored] | None = None  # for `prompt_logprobs`, from the second token on
    cached_tokens: int = 0  # of the prompt, in the piece that has the first token

    @property
    def scored_tokens(self) -> list[tuple[int, Scored]]:
        return [(token, own) for token, own in zip(self.tokens, self.scores, strict=True) if own]

    def extend(self, other: "Piece") -> None:
        self.text += other.text
        self.tokens += other.tokens
        self.scores += other.scores
        self.offsets += other.offsets
        self.finish, self.stop_reason = other.finish, other.stop_reason
        self.cached_tokens += other.cached_tokens
        if other.prompt_scores is not None:
            self.prompt_scores = other.prompt_scores


class Choice:
    """A choice turns the outputs of one engine request into text, and ends it at a stop string."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        dialect: Dialect,
        options: Options,
        markers: dict[int, str],
    ) -> None:
        self.index, self.prompt = index, prompt
        self.generated = self._length = 0
        self.finished, self.owes_echo = False, options.echoes
        self._dialect, self._options, self._markers = dialect, options, markers
        self._detokenizer = Detokenizer(
            dialect.tokenizer, prompt.tokens, options.skip_special_tokens
        )
        self._stops = StopStrings(options.stops, options.include_stop_str_in_output)

    async def echo(self, scores: list[Scored], size: int) -> Iterator[Piece]:
        """Returns the prompt as pieces of `size` tokens. `scores` start at its second token."""
        prompt, self.owes_echo = self.prompt, False
        if prompt.text is None:
            await _write_out(prompt, self._dialect.tokenizer)
        text, starts, count = prompt.text or "", prompt.starts, len(prompt.tokens)
        self._length = len(text)
        return (
            Piece(
                self.index,
                text[starts[at] : starts[at + size] if at + size < count else None],
                prompt.tokens[at : at + size],
                [*scores[at - 1 : at + size - 1]] if at else [None, *scores[: size - 1]],
                starts[at : at + size],
            )
            for at in range(0, count, size)
        )

    def take(self, output: Output, piece: Piece) -> None:
        """Adds one output of the engine to `piece`."""
        text = ""
        piece.cached_tokens += output.cached_tokens
        if self._options.prompt_logprobs is not None and output.waits:
            piece.prompt_scores = output.prompt_scores
        if (token := output.token) is not None:
            self.generated += 1
            piece.tokens.append(token)
            piece.scores.append(output.scored)
            piece.offsets.append(self._length)
            if token in self._markers:  # the output parser needs it, even if it is a special token
                text = self._detokenizer.flush() + self._markers[token]
            elif output.finish != "stop" or self._options.include_stop_str_in_output:
                text = self._detokenizer.add(token)
            if output.finish == "stop" and token not in self._dialect.stop_ids:
                piece.stop_reason = token
        unseen = "" if text or token is None else self._unseen(token, output.finish == "stop")
        if output.finish or unseen:
            text += self._detokenizer.flush()
        self._length += len(text)
        if self.generated <= self._options.min_tokens:
            piece.text += text
        else:
            piece.text += self._stops.add(text)
            if unseen and self._stops.found is None:
                piece.text += self._stops.add(unseen, hidden=True)
        if self._stops.found is not None:
            piece.finish, piece.stop_reason = "stop", self._stops.found
        elif output.finish:
            piece.finish = output.finish
            piece.text += self._stops.flush()
        self.finished = piece.finish is not None

    def _unseen(self, token: int, ends: bool) -> str:
        """Returns a special token's text, if the answer leaves it out and a stop string has it."""
        if self._options.stops and (ends or self._options.skip_special_tokens):
            tokenizer = self._dialect.tokenizer
            text: str = tokenizer.id_to_token(token) or ""
            if self._stops.names(text) and not tokenizer.decode([token], True):
                return text if tokenizer.decode([token], False) else ""
        return ""


async def _write_out(prompt: Prompt, tokenizer: Tokenizer) -> None:
    """Gives a prompt that was sent as token ids its text, once for all of its choices."""
    detokenizer, texts, length = Detokenizer(tokenizer, [], skip_special=False), [], 0
    for token in prompt.tokens:
        prompt.starts.append(length)
        texts.append(detokenizer.add(token))
        length += len(texts[-1])
        await pause()
    prompt.text = "".join(texts) + detokenizer.flush()
