"""OpenAI's `prediction`, under --speculative-tokens."""

import pytest

from lorafleet.cluster.config.blueprint import describe
from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import SetupError
from support.cluster import BASE, eventually
from support.local_router import local_router
from support.loop import tenant_on
from support.tenants import ADMIN_KEY

TEXT = "the user asks the assistant about adapters and the assistant answers with tokens"
CHAT = {
    "model": BASE,
    "messages": [{"role": "user", "content": "Hi"}],
    "temperature": 0,
    "max_tokens": 100,
    # Every other token is a character, so the answer's text has the same tokens again.
    "extra_body": {"guided_regex": "([0-9][A-Z]){20}"},
}


@pytest.fixture(scope="module")
def local(model, tmp_path_factory):
    state, drafts = tmp_path_factory.mktemp("state"), {"speculative_tokens": 4}
    with local_router(model("llama"), state, drafts, **drafts) as running:
        yield running


def test_usage_counts_the_drafts_of_a_prediction_whole_or_streamed(local, monkeypatch):
    monkeypatch.setattr("lorafleet.replicas.sampling.grammar_masks.PATIENCE", 5.0)
    create = tenant_on(local).openai.chat.completions.create
    plain = create(**CHAT)
    text = plain.choices[0].message.content
    assert plain.usage.completion_tokens_details is None

    right = create(prediction={"type": "content", "content": text}, **CHAT)
    details = right.usage.completion_tokens_details
    assert right.choices[0].message.content == text
    assert details.accepted_prediction_tokens >= 30 and details.rejected_prediction_tokens == 0
    assert right.usage.completion_tokens == plain.usage.completion_tokens

    parts = [{"type": "text", "text": part} for part in (text[:12], "?" * 9, text[12:])]
    edited = {"prediction": {"type": "content", "content": parts}, "stop": text[30:34]}
    *chunks, last = create(stream=True, stream_options={"include_usage": True}, **edited, **CHAT)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == text.partition(text[30:34])[0]

    def counted():
        lines = local.line.call(ADMIN_KEY, "GET", "/metrics").text.splitlines()
        name = "lorafleet_engine_accepted_draft_tokens_total"
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name)) >= 30

    assert eventually(counted) and last.usage.completion_tokens_details.accepted_prediction_tokens


def test_a_prediction_of_any_length_is_taken(local):
    create = tenant_on(local).openai.chat.completions.create
    assert create(prediction={"type": "content", "content": TEXT * 50_000}, **CHAT).choices


def test_a_recurrent_model_does_not_start_with_drafts(model):
    settings = Settings(model=str(model("qwen3_5-text")), speculative_tokens=2)
    with pytest.raises(SetupError, match="recurrent layers"):
        describe(settings, False)
