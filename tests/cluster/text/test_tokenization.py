"""What a router does with a tenant's grammar and named templates."""

import asyncio
import json
import time

import pytest

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.text import tokenization
from lorafleet.cluster.text.grammars import Outline, OutputFormat
from lorafleet.registry.adapter.tokenizer_files import read_text_files
from lorafleet.registry.errors import Refusal
from support.models import TEMPLATE, VOCAB, deploy


@pytest.fixture
def made(model):
    yield (made := tokenization.Dialects(deploy(model("llama")), None))
    made.close()


def test_slow_grammar_is_refused_and_holds_up_neither_router_nor_other_tenants(made, monkeypatch):
    monkeypatch.setattr(tokenization, "GRAMMAR_SECONDS", 0.5)
    schema = {
        "oneOf": [{"enum": [f"{i}-{j}" for j in range(3)]} for i in range(9000)]
    }  # each pair is compared
    slow = Outline("start: @s0", [OutputFormat("json", json.dumps(schema))])

    async def race():
        for _ in range(6):  # more than there are sandboxes, from clients that hang up
            left = asyncio.create_task(made.compile("a", slow, "p"))
            await asyncio.sleep(0.01)
            left.cancel()
        refused = asyncio.create_task(made.compile("a", slow, "p"))
        assert "x" in await made.compile("b", Outline('start: "x"', []), "p")
        assert not refused.done()
        while not refused.done():
            began = time.thread_time()
            await asyncio.sleep(0.01)
            assert time.thread_time() - began < 0.1
        with pytest.raises(ApiError, match="Compiling it took more than"):
            await refused

    asyncio.run(race())


def test_added_token_cannot_make_every_reply_huge(model, tmp_path):
    (tmp_path / "added_tokens.json").write_text(json.dumps({"x" * 257: VOCAB}))
    with pytest.raises(Refusal, match="over 256 characters"):
        read_text_files(tmp_path, deploy(model("llama")))


def test_adapters_template_for_tools_is_kept_and_not_trusted(made, model, tmp_path):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "own"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    dialect = made.of_adapter(read_text_files(tmp_path, deploy(model("llama"))), VOCAB)
    assert (dialect.template, dialect.tool_template, dialect.trusted) == (TEMPLATE, "own", False)
