"""An adapter's tokenizer files and chat template."""

import json

import pytest

from lorafleet.registry.adapter.tokenizer_files import TextSettings, read_text_files
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.chat_template import render
from lorafleet.registry.models.tokenizer import AddedToken, base_tokenizer, with_tokens
from support.models import VOCAB, deploy, tokenizer
from support.plans import assert_refused, plan_of


def test_copied_tokenizer_changes_nothing(deployment, plain):
    tokenizer().save_pretrained(plain)
    (plain / "added_tokens.json").write_text(json.dumps({"<|im_end|>": 2}))
    assert read_text_files(plain, deployment) == TextSettings()
    assert plan_of(plain, deployment).is_full


def test_added_token_needs_its_rows(deployment, plain):
    (plain / "added_tokens.json").write_text(json.dumps({"<new>": VOCAB}))
    assert_refused(plan_of(plain, deployment), "shape_mismatch", "<new>", "save_embedding_layers")


def test_another_tokenizer_is_unsupported(deployment, plain):
    tokenizer().save_pretrained(plain)
    document = json.loads((plain / "tokenizer.json").read_text())
    vocab = document["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (plain / "tokenizer.json").write_text(json.dumps(document))
    assert_refused(plan_of(plain, deployment), "unsupported", "another tokenizer")


def test_tokens_take_exactly_their_ids_be_they_new_or_reserved(deployment):
    base = base_tokenizer(deployment).tokenizer
    own = with_tokens(base, [AddedToken(0, "<renamed>"), AddedToken(VOCAB + 3, "<new>")])
    assert own.encode("<new><renamed>the").ids == [VOCAB + 3, 0, *base.encode("the").ids]
    assert base.token_to_id("<new>") is None


def test_template_that_does_not_compile_is_refused_at_registration(deployment, plain):
    (plain / "chat_template.jinja").write_text("{% for m in messages %}")
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "does not compile")


def test_template_renders_as_in_transformers():
    template = (
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
    )
    messages = [{"role": "user", "content": "<é> & 'x'"}] * 3
    expected = tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False)
    assert render(template, {"messages": messages, "eos_token": "<|im_end|>"}) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ messages.append(1) }}",
        "{% include 'pyproject.toml' %}",
        "{% for i in range(100000) %}{{ 'x' * 100 }}{% endfor %}",
    ],
)
def test_template_cannot_reach_out_or_write_without_end(template):
    with pytest.raises(Refusal, match="chat template"):
        render(template, {"messages": []})


def test_owner_is_told_of_settings_that_are_not_applied(model, adapter):
    base = model("qwen3_vl")
    folder, processor = adapter(base), json.loads((base / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    generation = {"top_p": 0.9, "pad_token_id": 1, "transformers_version": "5"}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    assert plan_of(folder, deploy(base)).warnings == []
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"size": {}}}))
    (folder / "generation_config.json").write_text(json.dumps(generation | {"num_beams": 4}))
    (notice,) = plan_of(folder, deploy(base)).warnings
    assert notice.code == "settings_not_applied"
    assert "'num_beams'" in notice.message and "image processor's size" in notice.message


def test_image_size_under_its_other_name_is_compared(model, adapter):
    base = model("qwen3_vl")
    folder, processor = adapter(base), json.loads((base / "preprocessor_config.json").read_text())
    most = processor["size"]["longest_edge"]
    for pixels, warned in ((most, False), (most // 2, True)):
        (folder / "preprocessor_config.json").write_text(json.dumps({"max_pixels": pixels}))
        assert ("max_pixels" in str(plan_of(folder, deploy(base)).warnings)) == warned
