"""Completions and chat through the `openai` client, against a real cluster."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support import oracle
from support.cluster import BASE
from support.many import assert_mixed_equal_peft, save_mixed
from support.models import VOCAB, prompt, tokenizer

CHAT = [{"role": "user", "content": "the user asks"}]
GREEDY = {"temperature": 0, "max_tokens": 24, "extra_body": {"return_token_ids": True}}


def test_twelve_adapters_and_the_base_through_four_slots_equal_peft(cluster, base, tmp_path):
    prompts = [prompt(20 + 9 * i, i) for i in range(13)]
    assert (
        assert_mixed_equal_peft(cluster, base, save_mixed(base, tmp_path), prompts)
        < oracle.TOLERANCE
    )


def test_chat_streamed_or_not_is_what_peft_generates(cluster, base, adapter, name):
    cluster.add(name, folder := adapter(base))
    ids = tokenizer().apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    made = oracle.load_oracle(base, folder).generate(**ids, max_new_tokens=24, do_sample=False)
    expected = made[0, ids.input_ids.shape[1] :].tolist()
    create = cluster.openai.chat.completions.create
    whole = create(model=name, messages=CHAT, logprobs=True, top_logprobs=3, **GREEDY)
    assert whole.choices[0].token_ids == expected
    assert whole.choices[0].message.content == tokenizer().decode(
        expected, skip_special_tokens=True
    )
    assert all(
        e.logprob == e.top_logprobs[0].logprob > e.top_logprobs[2].logprob
        for e in whole.choices[0].logprobs.content
    )
    *chunks, last = create(
        model=name, messages=CHAT, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert (
        "".join(chunk.choices[0].delta.content for chunk in chunks)
        == whole.choices[0].message.content
    )
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        whole.choices[0].finish_reason,
    )
    assert (last.choices, last.usage.total_tokens) == ([], made.shape[1])


@pytest.mark.parametrize("stream", [False, True])
def test_stop_string_ends_the_text_before_it(cluster, stream):
    letters = {str(tokenizer().convert_tokens_to_ids(letter)): 30 for letter in "abcdefgh"}
    options = {"model": BASE, "prompt": "the", "max_tokens": 40, "seed": 1, "logit_bias": letters}
    text = cluster.openai.completions.create(**options).choices[0].text
    reply = cluster.openai.completions.create(**options, stop=["zz", text[20:24]], stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text[: text.index(text[20:24])]
    assert choices[-1].finish_reason == "stop"


def test_seeds_repeat_and_choices_differ(cluster):
    def texts(seed):
        reply = cluster.openai.completions.create(
            model=BASE, prompt=["the", "user"], n=2, seed=seed
        )
        return [choice.text for choice in reply.choices]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(50)}) == 8


def test_echo_with_no_new_tokens_scores_the_prompt_raw(cluster, base):
    text = "the assistant answers é"
    reply = cluster.openai.completions.create(
        model=BASE,
        prompt=text,
        max_tokens=0,
        echo=True,
        logprobs=2,
        temperature=3,
        frequency_penalty=2,
    )
    (choice,), expected = (
        reply.choices,
        oracle.scores(oracle.load_oracle(base), tokenizer().encode(text)),
    )
    assert (choice.text, choice.logprobs.token_logprobs[0], reply.usage.completion_tokens) == (
        text,
        None,
        0,
    )
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(
        expected.tolist(), abs=oracle.TOLERANCE
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"suffix": "x"}, "suffix"),
        ({"lora_path": "x", "model": "y"}, "lora_path"),
        ({"best_of": 2}, "best_of"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"temperature": -1}, "temperature"),
        ({"prompt": [VOCAB]}, f"token {VOCAB}"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "\ud800"}, "JSON"),
        ({"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        ({"prompt": [5] * 500, "max_tokens": 13}, "512 tokens. The prompt has 500, and 13"),
    ],
)
def test_parameter_that_cannot_be_honoured_is_400(cluster, body, words):
    response = cluster.call("POST", "/v1/completions", json={"model": BASE, "prompt": "a"} | body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_adapters_template_tokens_and_stop_are_its_own_and_no_one_elses(
    cluster, base, adapter, name
):
    folder = adapter(base, vocab=VOCAB + 2, modules_to_save=["embed_tokens", "lm_head"])
    own = tokenizer()
    own.add_tokens(["<ask>"])
    own.add_special_tokens({"eos_token": "<done>"})
    own.chat_template = "{% for m in messages %}<ask>{{ m.content }}{{ eos_token }}{% endfor %}"
    own.save_pretrained(folder)
    cluster.add(name, folder)
    ids = own.apply_chat_template(CHAT, return_dict=False)
    assert (ids[0], ids[-1]) == (VOCAB, VOCAB + 1)

    def chat(**options):
        return cluster.openai.chat.completions.create(
            model=name, messages=CHAT, **GREEDY | options
        ).choices[0]

    expected = (
        oracle.logprobs(oracle.load_oracle(base, folder, vocab=VOCAB + 2), ids)[-1].max().item()
    )
    assert chat(logprobs=True).logprobs.content[0].logprob == pytest.approx(
        expected, abs=oracle.TOLERANCE
    )
    assert chat(logit_bias={VOCAB: 100}, max_tokens=2).message.content == "<ask><ask>"
    stopped = chat(logit_bias={VOCAB + 1: 100})
    assert (stopped.finish_reason, stopped.token_ids, stopped.message.content) == (
        "stop",
        [VOCAB + 1],
        "",
    )

    def hot(model):  # nearly uniform, so 3200 draws reach every token that can be reached
        reply = cluster.complete(
            model, [5], temperature=100, seed=1, n=16, max_tokens=200, ignore_eos=True
        )
        return max(token for choice in reply.json()["choices"] for token in choice["token_ids"])

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(hot, [name, BASE])) == [VOCAB + 1, VOCAB - 1]
    assert cluster.complete(BASE, [VOCAB]).status_code == 400


def test_stop_tokens_of_an_adapters_generation_config(cluster, base, adapter, name):
    folder = adapter(base)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 10]}))
    cluster.add(name, folder)
    finishes = [
        cluster.complete(m, [5], logit_bias={10: 100}).json()["choices"][0]["finish_reason"]
        for m in (name, BASE)
    ]
    assert finishes == ["stop", "length"]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "more than 2 s",
        ),
        ("{{ (messages[0].content * 999999999) | length }}", "memory"),
        ("{{ raise_exception('no such role') }}", "no such role"),
    ],
)
def test_runaway_template_fails_its_own_request_and_holds_up_no_other(
    cluster, base, adapter, name, template, words
):
    folder = adapter(base)
    (folder / "chat_template.jinja").write_text(template)
    cluster.add(name, folder)
    create = cluster.openai.chat.completions.create
    with ThreadPoolExecutor(1) as threads:
        runaway, began = threads.submit(create, model=name, messages=CHAT), time.monotonic()
        create(model=BASE, messages=CHAT, max_tokens=1)
        assert time.monotonic() - began < 1.5
        with pytest.raises(openai.BadRequestError, match=words):
            runaway.result()
