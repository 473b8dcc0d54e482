"""What lies beside an adapter is applied or reported, from the commands and the console alike."""

import shutil

import pytest
from playwright.sync_api import expect
from tokenizers import processors

from support.browser import chromium, drop
from support.client import command, new_tenant
from support.models import tokenizer

pytestmark = pytest.mark.long
TRAINED = ("non_lora_trainables.bin", "vision_tower/model.safetensors")


def test_push_import_and_a_dropped_folder_warn_alike_and_bos_and_do_sample_apply(
    guarded, base, adapter, tmp_path, capsys, monkeypatch
):
    tenant, folder = new_tenant(guarded), shutil.copytree(adapter(base), tmp_path / "imported")
    for name in (*TRAINED, "optimizer.pt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("not sent")
    own = tokenizer()
    own.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    own.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"do_sample": false}')

    monkeypatch.setenv("LORAFLEET_API_KEY", tenant.key)
    for arguments in (["push", "pushed", folder], ["import", tmp_path]):
        done = command(capsys, "adapters", *arguments, "--url", tenant.url, "--json")
        assert done.status == 0 and all(name in done.out for name in TRAINED)
        assert "optimizer" not in done.out
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{tenant.url}/ui#/add")
        page.get_by_label("API key").fill(tenant.key)
        page.keyboard.press("Enter")
        page.get_by_label("Name", exact=True).wait_for()
        drop(page, shutil.copytree(folder, tmp_path / "dropped"))
        expect(page.get_by_label("Name", exact=True)).to_have_value("dropped", timeout=60_000)
        page.keyboard.press("Enter")
        expect(page.get_by_text(", ".join(map(repr, TRAINED)))).to_be_visible(timeout=60_000)

    def answer(**options):
        body = {"model": "pushed", "prompt": "the user", "return_token_ids": True} | options
        return tenant.call("POST", "/v1/completions", json=body).json()["choices"][0]

    assert answer()["prompt_token_ids"] == own.encode("the user")
    assert answer()["token_ids"] == answer(temperature=0)["token_ids"]
    assert answer()["token_ids"] != answer(temperature=1, seed=0)["token_ids"]
    assert answer(echo=True, max_tokens=0, logprobs=0)["text"] == "the user"
