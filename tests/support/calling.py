"""The `openai` package's four ways to call, and adapters that say what a test needs said."""

import asyncio
import contextlib

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import AddedToken

from support import oracle
from support.models import VOCAB, tokenizer

WAYS = ["sync", "sync-stream", "async", "async-stream"]

# Each holds the words by which its format is known, and little else.
_TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}"
_TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
_CALLS = "{% for c in m.tool_calls or [] %}CALL{% endfor %}{% endfor %}"
TEMPLATES = {
    "hermes": _TOOLS
    + _TURNS
    + _CALLS.replace("CALL", "<tool_call>{{ c.function | tojson }}</tool_call>")
    + "{% if enable_thinking is false %}<think></think>{% endif %}",
    "llama3": _TOOLS
    + _TURNS.replace("m.role", "'ipython' if m.role == 'tool' else m.role")
    + _CALLS.replace("CALL", "parameters={{ c.function.arguments | tojson }}"),
    "mistral": _TOOLS
    + _TURNS
    + "{{ m.tool_call_id }}"
    + _CALLS.replace("CALL", "[TOOL_CALLS]{{ c.id }}"),
    "mistral-named": _TOOLS
    + _TURNS
    + _CALLS.replace("CALL", "[TOOL_CALLS]{{ c.function.name }}[ARGS]"),
}


class Caller:
    """Gives the same objects whichever way it calls; a stream is summed by the package."""

    def __init__(self, cluster, way):
        self.streams, self._stack = way.endswith("stream"), contextlib.ExitStack()
        self.client, self._runner = cluster.openai, None
        if way.startswith("async"):
            self._runner = self._stack.enter_context(asyncio.Runner())
            self.client = openai.AsyncOpenAI(
                base_url=cluster.openai.base_url, api_key="none", max_retries=0
            )
            self._stack.callback(lambda: self._runner.run(self.client.close()))

    def close(self):
        self._stack.close()

    def wait(self, result):
        async def awaited():
            return await result

        return self._runner.run(awaited()) if self._runner else result

    def chunks(self, create, **options):
        async def gathered():
            return [chunk async for chunk in stream]

        stream = self.wait(create(stream=True, stream_options={"include_usage": True}, **options))
        return self._runner.run(gathered()) if self._runner else list(stream)

    def chat(self, model, messages=({"role": "user", "content": "the user asks"},), **options):
        create, options = self.client.chat.completions.create, options | {"messages": messages}
        if not self.streams:
            return self.wait(create(model=model, **options))
        state = ChatCompletionStreamState()
        for chunk in self.chunks(create, model=model, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def complete(self, model, prompt, **options):
        create = self.client.completions.create
        if not self.streams:
            return self.wait(create(model=model, prompt=prompt, **options))
        *chunks, whole = self.chunks(create, model=model, prompt=prompt, **options)
        choices = {}
        for choice in (choice for chunk in chunks for choice in chunk.choices):
            if (first := choices.setdefault(choice.index, choice)) is not choice:
                first.text, first.finish_reason = first.text + choice.text, choice.finish_reason
        whole.choices = [choices[index] for index in sorted(choices)]
        return whole


def save_scripted(base, folder, template, script, special=(), cues=()):
    """An adapter whose greedy answer is `script`, each piece an added token, and then its end.

    Its embeddings are so large that the layers hardly move them, and its head maps each to the
    next. Any token of the base leads to the first piece, so it may be talked to freely. An answer
    ends before a piece in `cues`, and a prompt that ends with that piece gets those after it.
    """
    own = tokenizer()
    for piece in script:
        own.add_tokens([AddedToken(piece, special=piece in special, normalized=False)])
    ids, ends = own.convert_tokens_to_ids(script), ["embed_tokens", "lm_head"]
    assert ids == list(range(VOCAB, len(own))), "a piece is in the vocabulary already"
    said = [own.eos_token_id if piece in cues else i for piece, i in zip(script, ids, strict=True)]
    oracle.save_adapter(base, folder, vocab=len(own), modules_to_save=ends)

    def write(tensors):
        for key, weight in tensors.items():
            if "original_module" in key:
                continue
            if "embed_tokens" in key:
                weight.zero_()[:VOCAB, 0] = 1000
                weight[ids, range(1, len(ids) + 1)] = 1000
            elif "lm_head" in key:
                weight.zero_()[[*said, own.eos_token_id], range(len(ids) + 1)] = 5

    own.chat_template = template + " "  # so that no prompt ends in one of the pieces
    own.save_pretrained(folder)
    return oracle.edit_tensors(folder, write)
