"""This module reads what an adapter changes about text: template, tokens and sampling defaults."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import TemplateSyntaxError

from lorafleet.registry import limits
from lorafleet.registry.adapter.generation_config import (
    GENERATION_CONFIG,
    parse_generation,
    unapplied_generation,
)
from lorafleet.registry.adapter.generation_config import GenerationConfig as GenerationConfig
from lorafleet.registry.adapter.pooling import Pooling
from lorafleet.registry.adapter.tokenizer_rules import compare_rules
from lorafleet.registry.documents import read_object, read_text
from lorafleet.registry.errors import Refusal, brief
from lorafleet.registry.models.chat_template import check_syntax
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import (
    SPECIAL_NAMES,
    AddedToken,
    BaseTokenizer,
    base_tokenizer,
    with_tokens,
)

TEXT = "text.json"
TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tool_use.jinja",  # beside the others, or where transformers saves it
)
_NAMING_FILES = ("tokenizer_config.json", "special_tokens_map.json")
# Names of classes, the parts for audio and video, and a switch that whole processors turn on.
_NOT_OF_IMAGES = re.compile(r"_(type|class)$|^(audio_|video_|feature_extractor|do_convert_rgb)")


class TextSettings(msgspec.Struct):
    """These are the text settings in which an adapter differs from the base.

    Most adapters carry a copy of the base's tokenizer, or none, and so need no tokenizer of their
    own.
    """

    template: str | None = None
    special: dict[str, str] = {}
    added: tuple[AddedToken, ...] = ()
    generation: GenerationConfig = GenerationConfig()
    unapplied: tuple[str, ...] = ()  # settings that its owner is told of
    tool_template: str | None = None  # for requests with tools
    prefix: tuple[int, ...] | None = None  # the tokens that add_special_tokens puts first
    pooling: Pooling = Pooling()


def read_text_files(upload: Path, deployment: Deployment, generates: bool = True) -> TextSettings:
    """Compares the upload's tokenizer files with the base's, and returns what differs."""
    present = [name for name in TEXT_FILES if (upload / name).exists()]
    if not present:
        return TextSettings()
    files = {
        name: read_object(upload / name, limits.TOKENIZER_BYTES)
        for name in present
        if name.endswith(".json")
    }
    base, document = base_tokenizer(deployment), files.get(GENERATION_CONFIG, {})
    try:
        generation = parse_generation(document)
    except msgspec.ValidationError as error:
        message = f"{GENERATION_CONFIG} has a wrong value: {brief(str(error))}. Correct it."
        raise Refusal("invalid_adapter", message) from error
    try:
        template, tool_template = _templates(upload, files, base)
        text = TextSettings(
            template,
            _special(files, base),
            _added(files, base),
            generation,
            (
                *unapplied_generation(document, deployment.spec.rope.max_positions),
                *_image_settings(files, deployment.tokenizer_folder),
            ),
            tool_template,
        )
        # A Struct checks its types only when it is decoded.
        text = msgspec.json.decode(msgspec.json.encode(text), type=TextSettings)
    except (msgspec.MsgspecError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(
            "invalid_adapter",
            f"One of {', '.join(n for n in present if n != GENERATION_CONFIG)} is not as "
            f"transformers writes it ({brief(str(error))}). "
            "Save the tokenizer again, or leave its files out.",
        ) from error
    _check_usable(text, base)
    rules = compare_rules(files, text.added, deployment)
    text.added, text.prefix = rules.added, rules.prefix
    fits = len(rules.suffix) <= limits.PREFIX_TOKENS
    text.pooling = Pooling(suffix=rules.suffix if fits else ())
    # In training a suffix ended an example. After a prompt it would end the answer.
    if rules.suffix and (generates or not fits):
        own = with_tokens(base.tokenizer, text.added) if text.added else base.tokenizer
        ending = brief(own.decode(list(rules.suffix), skip_special_tokens=False), 40)
        rules.unapplied.insert(0, f"the tokenizer's {ending} at the end of every text")
    text.unapplied = (*rules.unapplied, *text.unapplied)
    special = (text.special | rules.special).items()
    text.special = {name: token for name, token in special if token != base.special.get(name, "")}
    return text


def pad_token(upload: Path, text: TextSettings, deployment: Deployment) -> int | None:
    """Returns the token that a classifier's batches were padded with, unless config.json says.

    Trainers take it from the tokenizer that they save. Without one, transformers uses the base's.
    """
    base = base_tokenizer(deployment)
    saved = any((upload / name).exists() for name in _NAMING_FILES)
    if saved and (pad := (base.special | text.special).get("pad_token")):
        added = (token.id for token in text.added if token.content == pad)
        return next(added, base.tokenizer.token_to_id(pad))
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(deployment.files.folder(), trust_remote_code=False)
    return getattr(config.get_text_config(), "pad_token_id", None)


def check_tokens_fit(text: TextSettings, vocab: int) -> None:
    """Refuses an added token or a stop token for which the weights have no row."""
    named = [(brief(token.content), token.id) for token in text.added]
    for name, token in named + [("eos_token_id", i) for i in text.generation.stop_ids]:
        if token >= vocab:
            raise Refusal(
                "shape_mismatch",
                f"The token {name} has id {token}, but the weights have rows for {vocab} tokens. "
                "Save with save_embedding_layers=True; or, if that token was never trained, "
                "leave the tokenizer's files out.",
            )


def _templates(
    upload: Path, files: dict[str, Any], base: BaseTokenizer
) -> tuple[str | None, str | None]:
    """Returns the chat template and the template for tools, each None if the base's serves."""
    holder = files.get("chat_template.json") or files.get("tokenizer_config.json", {})
    given = holder.get("chat_template")
    if (path := upload / "chat_template.jinja").exists():
        given = read_text(path, limits.TEMPLATE_BYTES)
    named = {e["name"]: e["template"] for e in given} if isinstance(given, list) else {}
    default, for_tools = named["default"] if named else given, named.get("tool_use")
    if (path := upload / "tool_use.jinja").exists():
        for_tools = read_text(path, limits.TEMPLATE_BYTES)
    if max(len(default or ""), len(for_tools or "")) > limits.TEMPLATE_BYTES:
        raise Refusal("too_large", f"The chat template is over {limits.TEMPLATE_BYTES} bytes.")
    if default and default != base.templates.get("default"):
        return default, for_tools
    if "tool_use" in base.templates:  # transformers would not turn to the base's
        for_tools = for_tools or default
    return None, None if for_tools == base.templates.get("tool_use") else for_tools


def _special(files: dict[str, Any], base: BaseTokenizer) -> dict[str, str]:
    """Returns the special tokens, such as eos_token, that are not the base's."""
    given = files.get("special_tokens_map.json", {}) | files.get("tokenizer_config.json", {})
    named = {name: given[name] for name in SPECIAL_NAMES if given.get(name)}
    named = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
    return {name: token for name, token in named.items() if token != base.special.get(name)}


def _added(files: dict[str, Any], base: BaseTokenizer) -> tuple[AddedToken, ...]:
    """Returns the added tokens that the base lacks, and refuses any other change of vocabulary."""
    listed = [{"id": i, "content": text} for text, i in files.get("added_tokens.json", {}).items()]
    decoder = files.get("tokenizer_config.json", {}).get("added_tokens_decoder", {})
    listed += [{**token, "id": int(i)} for i, token in decoder.items()]
    listed += files.get("tokenizer.json", {}).get("added_tokens", [])
    tokens = {token.id: token for token in msgspec.convert(listed, list[AddedToken])}
    if not all(0 <= i < 1 << 31 for i in tokens):
        raise ValueError("a token's id is out of range")
    known = base.tokenizer.get_added_tokens_decoder()
    if "tokenizer.json" in files:
        vocab = files["tokenizer.json"]["model"]["vocab"]
        pairs = (
            vocab.items() if isinstance(vocab, dict) else ((v[0], i) for i, v in enumerate(vocab))
        )
        for text, i in pairs:
            if i not in tokens and base.tokenizer.token_to_id(text) != i:
                raise Refusal(
                    "unsupported",
                    f"tokenizer.json is another tokenizer than the base's: {brief(text)} has id "
                    f"{brief(i)} there. Only added tokens may differ. Check the base model.",
                )
    return tuple(
        token
        for i, token in sorted(tokens.items())
        if i not in known or known[i].content != token.content
    )


def _image_settings(files: dict[str, Any], base_folder: Path) -> list[str]:
    """Names the image processor's settings that differ from the base's, whose processor is used."""
    own: dict[str, Any] = {}
    base: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        own |= files.get(name, {})
        if (base_folder / name).exists():
            base |= json.loads((base_folder / name).read_bytes())
    own, base = ((each | each.pop("image_processor", {})) for each in (own, base))
    size = base.get("size")
    if isinstance(size, dict) and "shortest_edge" in size:  # Qwen's has two names for each
        base = {"min_pixels": size["shortest_edge"], "max_pixels": size.get("longest_edge")} | base
    return [
        f"the image processor's {key}"
        for key, value in base.items()
        if own.get(key) not in (None, value) and not _NOT_OF_IMAGES.search(key)
    ]


def _check_usable(text: TextSettings, base: BaseTokenizer) -> None:
    """Refuses at registration a template or a token that would fail every request."""
    for token in text.added:
        if len(token.content) > (most := limits.ADDED_TOKEN_LENGTH):
            raise Refusal(
                "too_large", f"The added token {brief(token.content)} is over {most} characters."
            )
    try:
        for template in (text.template, text.tool_template):
            check_syntax(template or "")
    except (TemplateSyntaxError, RecursionError) as error:
        raise Refusal(
            "invalid_adapter",
            f"The chat template does not compile: {brief(str(error))}. Correct it.",
        ) from error
    try:
        tokenizer = with_tokens(base.tokenizer, text.added) if text.added else base.tokenizer
    except Exception as error:  # the tokenizers library raises plain Exception
        raise Refusal(
            "unsupported",
            f"The added tokens do not fit the base's tokenizer: {brief(str(error))}. Add tokens "
            "with add_tokens, and change no others.",
        ) from error
    if (eos := text.special.get("eos_token")) and tokenizer.token_to_id(eos) is None:
        raise Refusal(
            "invalid_adapter",
            f"The eos_token {brief(eos)} is in no vocabulary. Send tokenizer.json too.",
        )
