"""The verdict's map for experts, recurrent layers, vision towers, and 90 layers."""

import json

import pytest
from playwright.sync_api import expect

from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.planning.report import report
from support import oracle
from support.browser import sign_in
from support.local_router import local_router
from support.models import deploy, save_model
from support.operated import files_of, store
from support.tenants import ADMIN_KEY

MARKS = {"cell applied": "#", "cell skipped": "x", "cell absent": ".", "cell none": " "}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def test_rows_name_their_part_of_the_model_and_a_tower_has_layers_of_its_own(model, tmp_path):
    base = model("qwen3_5_moe")
    targets = ["in_proj_qkv", "q_proj", "blocks.1.attn.qkv", "merger.linear_fc1"]
    oracle.save_adapter(base, tmp_path, target_modules=targets, target_parameters=EXPERTS)
    deployment = deploy(base)
    drawn = report(make_plan(tmp_path, deployment, None), deployment, "a")["map"]
    used = {r["module"]: (r["part"], r["cells"], r["experts"]) for r in drawn["rows"] if r["ranks"]}
    count = json.loads((base / "config.json").read_text())["text_config"]["num_experts"]
    assert used == {
        **{f"in_proj_{rows}": ("recurrent", "## #", 0) for rows in "qkv"},
        "q_proj": ("attention", "  # ", 0),
        "experts.gate_up_proj": ("experts", "####", count),
        "experts.down_proj": ("experts", "####", count),
    }
    tower = {r["module"]: (r["part"], r["cells"]) for r in drawn["vision"]["rows"] if r["ranks"]}
    assert tower == {"attn.qkv": ("layers", ".#"), "visual.merger.linear_fc1": ("outside", "#")}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("qwen3_5_moe", ["Attention", "Recurrent", "Experts"]),
        ("nemotron-h-moe", ["Attention", "Recurrent", "Experts"]),
        ("gemma4-moe", ["Attention", "Feed-forward", "Experts"]),
        ("90 layers", ["Attention", "Feed-forward"]),
    ],
)
def test_the_map_is_drawn_as_the_api_has_it_and_fits_the_page(page, model, tmp_path, family, parts):
    options, flags = {"target_modules": "all-linear"}, {}
    if family == "90 layers":
        base = save_model("llama", tmp_path / "base", num_hidden_layers=90)
        options["layers_to_transform"] = [*range(10, 90)]
        options["target_modules"] = ["q_proj", "v_proj", "down_proj"]
        flags = {"pipeline_parallel_size": 4, "lora_target_modules": ["qkv_proj"]}
    else:
        base = model(family)
        options["target_modules"] = (
            r".*\.(q_proj|in_proj|in_proj_qkv|qkv|linear_fc1|v_proj\.linear)"
        )
        if family == "gemma4-moe":
            options["target_modules"] = r".*(language_model.*q_proj|v_proj\.linear)"
        options["target_parameters"] = ["experts.down_proj"]
    folder = oracle.save_adapter(base, tmp_path / "adapter", **options)
    with local_router(base, tmp_path / "state", flags) as site:
        store(site, "default", [("a", files_of(folder))])
        drawn = site.line.call(ADMIN_KEY, "GET", "/v1/adapters/a").json()["map"]
        sign_in(page, site.url, ADMIN_KEY, "adapters/a")
        expect(page.locator(".map .part")).to_have_text(parts)
        tower = [
            row for row in (drawn["vision"] or {"rows": []})["rows"] if row["part"] == "layers"
        ]
        assert bool(tower) == bool(drawn["vision"])
        shown = page.locator(".map tbody tr:not(.part)").evaluate_all(
            """rows => rows.map(row => [row.cells[0].textContent,
                [...row.querySelectorAll(".cell")].map(cell => cell.className)])"""
        )
        assert sorted((name, "".join(MARKS[c] for c in cells)) for name, cells in shown) == sorted(
            (row["module"], row["cells"]) for row in drawn["rows"] + tower
        )
        maps = page.locator(".verdict .scroll")
        for width in (1200, 390):
            page.set_viewport_size({"width": width, "height": 900})
            page.locator(".verdict").screenshot(path=tmp_path / f"map-{width}.png")
            assert maps.evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
        page.goto("about:blank")
