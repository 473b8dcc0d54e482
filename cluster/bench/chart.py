"""Draws the engine level's tokens per second, beside vLLM's where the targets have them."""

import re
from pathlib import Path

from lorafleet.cluster.bench.figures import read_figures
from lorafleet.registry.errors import SetupError

_SERIES = {
    "lorafleet, base model": "#9db4d0",
    "lorafleet, adapters": "#1f5fa8",
    "vLLM, adapters": "#d08a3c",
}


def draw(source: Path, target: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    setup, values, targets = read_figures(source)
    most: dict[int, tuple[int, str]] = {}
    for name in values:
        if found := re.fullmatch(r"engine, batch (\d+), adapters (\d+), tokens/s", name):
            most[int(found[1])] = max(most.get(int(found[1]), (0, "")), (int(found[2]), name))
    if not most:
        raise SetupError(f"{source} has no figures of the level `engine` to draw.")
    figure = Figure((8, 3), layout="constrained")
    panels = figure.subplots(1, len(most), squeeze=False)[0]
    for panel, (batch, (count, name)) in zip(panels, sorted(most.items()), strict=True):
        heights = (
            values[f"engine, batch {batch}, no LoRA, tokens/s"],
            values[name],
            targets[name].vllm,
        )
        for (label, colour), height in zip(_SERIES.items(), heights, strict=True):
            if height:
                panel.bar_label(panel.bar(label, height, color=colour, label=label), fmt="{:,.0f}")
        panel.set(xticks=[], yticks=[], xlabel=f"Batch {batch}, {count} adapter{'s' * (count > 1)}")
        panel.spines[["left", "top", "right"]].set_visible(False)
    figure.suptitle(f"Tokens a second: {setup['model']} on {setup['device']}", parse_math=False)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lorafleet"}):
        figure.savefig(target, metadata={"Date": None} if target.suffix == ".svg" else None)
