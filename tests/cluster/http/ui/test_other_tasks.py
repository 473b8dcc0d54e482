"""Mixes, classifiers, embedders and activated LoRA in the console, checked against the API."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from lorafleet.cluster.client import Client
from support.browser import MARKUP, agree, drop, press, region, run_example, sign_in
from support.cluster import BASE
from support.jobs import CLASSIFIER, EMBEDDER, TRIGGER

pytestmark = pytest.mark.long


def test_a_mix_is_the_one_that_the_api_makes_of_the_same_weights(page, owner):
    tenant = owner("a", "a", "b")
    sign_in(page, tenant.url, tenant.key, "adapters/a@1")
    page.get_by_role("link", name="Use in a mix").click()
    page.get_by_label("Weight of part 1").fill("0.7")
    page.get_by_label("Part 2", exact=True).fill("a@1")
    page.get_by_label("Name", exact=True).fill("blend")
    press(page, "Register")
    expect(page.get_by_role("alert")).to_contain_text("a@1 is in the mix twice")
    page.get_by_label("Part 2", exact=True).fill("absent")
    press(page, "Register")
    expect(page.get_by_role("alert")).to_have_text("There is no adapter 'absent'.")
    page.get_by_label("Part 2", exact=True).fill("b")
    page.get_by_label("Weight of part 2").fill("-0.3")
    press(page, "Check only")
    expect(region(page, "Verdict")).to_contain_text("rank 8")
    assert tenant.call("GET", "/v1/adapters/blend").status_code == 404
    press(page, "Register")
    expect(region(page, "Verdict on version 1")).to_contain_text(
        "0.7 \N{MULTIPLICATION SIGN} a@1 \N{MINUS SIGN} 0.3 \N{MULTIPLICATION SIGN} b@1"
    )
    same = tenant.call("PUT", "/v1/adapters/same", json={"mix": {"a@1": 0.7, "b": -0.3}}).json()
    assert tenant.show("blend")["digest"] == same["digest"]

    page.get_by_role("link", name="Use in a mix").click()
    page.get_by_label("Name", exact=True).fill("b")
    press(page, "Register")
    agree(page, "Cancel", "Its calls now go to version 1.")
    assert tenant.numbers("b") == [1]


def test_classifiers_show_their_own_labels_and_a_reward_model_its_score(page, site, owner, adapter):
    tenant, labels = owner(), ["safe", "unsafe", MARKUP]
    tenant.add("guard", adapter(site.base, **CLASSIFIER))
    named = adapter(site.base, seed=1, **CLASSIFIER)
    config = json.loads((site.base / "config.json").read_text())
    (named / "config.json").write_text(json.dumps(config | {"id2label": dict(enumerate(labels))}))
    tenant.add("guard", named)
    tenant.add("reward", adapter(site.base, labels=1, **CLASSIFIER))

    def classified(model):
        return tenant.call("POST", "/classify", json={"model": model, "input": "Hi"}).json()[
            "data"
        ][0]

    sign_in(page, tenant.url, tenant.key, "adapters/reward")
    page.get_by_label("Prompt").fill("Hi")
    press(page, "Classify")
    expect(page.locator(".answer:visible")).to_have_text(
        f"Score {classified('reward')['logits'][0]:.4f}"
    )
    page.get_by_role("link", name="guard v2").click()
    expect(page.get_by_label("Left model")).to_have_value("guard@1")
    press(page, "Classify")
    expect(page.locator(".lead")).to_have_text([classified(f"guard@{n}")["label"] for n in (1, 2)])
    cells = page.get_by_label("Right answer").locator(".bars > span").all_inner_texts()
    shown = {
        name: float(share[:-1]) / 100 for name, share in zip(cells[::3], cells[2::3], strict=True)
    }
    assert shown == pytest.approx(
        dict(zip(labels, classified("guard")["probs"], strict=True)), abs=1e-3
    )
    assert run_example(page, LORAFLEET_API_KEY=tenant.key)["data"][0]["label"] in labels


def test_a_dropped_embedder_keeps_its_pooling_and_shows_similarities(
    page, site, owner, adapter, tmp_path
):
    tenant, folder, texts = (
        owner(),
        adapter(site.base, strength=0.3, **EMBEDDER),
        ["the user", "asks", "Z"],
    )
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (pooling := tmp_path / "1_Pooling").mkdir()
    mean = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    (pooling / "config.json").write_text(json.dumps(mean))
    sign_in(page, tenant.url, tenant.key)
    expect(page.get_by_role("heading", level=1)).to_have_text("Add your first adapter")
    drop(page, folder)
    expect(page.locator(".chosen code")).to_have_count(3)
    drop(page, pooling)  # which joins the selection
    expect(page.locator(".chosen code")).to_have_count(4)
    page.get_by_label("Name", exact=True).fill("joined")
    press(page, "Register")
    expect(page.get_by_role("heading", level=1)).to_have_text("joined")
    pooling.rename(folder / "1_Pooling")
    drop(page, folder)
    expect(page.locator(".chosen code")).to_have_count(4)
    page.get_by_label("Name", exact=True).fill("whole")
    press(page, "Register")
    expect(page.get_by_role("heading", level=1)).to_have_text("whole")
    with Client(tenant.url, tenant.key) as client:
        pushed = client.push("pushed", folder).digest
    assert tenant.show("joined")["digest"] == tenant.show("whole")["digest"] == pushed

    page.get_by_label("Prompt").fill("\n".join(texts))
    press(page, "Embed")
    expect(page.get_by_text("two embeddings have a cosine similarity")).to_be_visible()
    for side, model in (("Left", BASE), ("Right", "whole")):
        data = tenant.call("POST", "/v1/embeddings", json={"model": model, "input": texts}).json()[
            "data"
        ]
        first, *others = (one["embedding"] / np.linalg.norm(one["embedding"]) for one in data)
        cells = page.get_by_label(f"{side} answer").locator(".bars > span").all_inner_texts()
        assert cells[::3] == texts[1:]
        assert [*map(float, cells[2::3])] == pytest.approx(
            [first @ one for one in others], abs=1e-3
        )
    assert len(run_example(page, LORAFLEET_API_KEY=tenant.key)["data"][0]["embedding"]) == 64


def test_the_command_for_an_activated_lora_holds_its_trigger(page, site, owner, adapter):
    tenant = owner()
    tenant.add("a", adapter(site.base, alora_invocation_tokens=TRIGGER))
    sign_in(page, tenant.url, tenant.key, "adapters/a")
    expect(page.get_by_text("a prompt must hold the tokens 11, 12, 13.")).to_be_visible()
    assert run_example(page, LORAFLEET_API_KEY=tenant.key)["system_fingerprint"].startswith("a@1+")
