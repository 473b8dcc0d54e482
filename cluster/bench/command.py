"""`lorafleet bench` reads its arguments and runs the chosen levels.

A level is a module of this package with a function `measure(rig)`.
"""

import argparse
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lorafleet.cluster.bench.workloads import WORKLOADS
from lorafleet.cluster.config.flags import command_parser
from lorafleet.registry.errors import SetupError

_LEVELS = {
    "kernels": "kernels",
    "engine": "engine",
    "http": "http",
    "race": "race",
    "loading": "loading",
    "push": "push",
    "pool": "pool",
    "drafts": "drafts",
    "tasks": "tasks",
    "floor": "floor",
    "shard": "shard",
    "experts": "experts",
    "modules": "target_modules",
    "flag": "target_flag",
    "peft": "against_peft",
}
_USUAL = ["kernels", "engine", "http"]


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "bench",
        "Checks a model's outputs with random adapters, then times it.",
        "Exits with 0 if the outputs are right and the targets in MODEL/targets.yaml are met, "
        "with 1 if not, and with 2 on a wrong call.",
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="A hub id, or a config's folder")
    parser.add_argument(
        "--levels",
        nargs="+",
        choices=_LEVELS,
        default=_USUAL,
        help=f"(default: {' '.join(_USUAL)})",
    )
    parser.add_argument(
        "--load-format",
        choices=("dummy", "auto"),
        default="dummy",
        help="dummy is seeded random weights (default: dummy)",
    )
    parser.add_argument(
        "--shards", type=int, metavar="N", help="The level shard runs one of N (default: 4)"
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=(),
        metavar="NAME",
        help=f"Those that the level race runs, by default all: {', '.join(map(repr, WORKLOADS))}",
    )
    parser.add_argument("--quick", action="store_true", help="Tiny loads, to try the benchmark out")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Written, or added to")
    parser.add_argument(
        "--chart",
        type=Path,
        metavar="FILE",
        help="Drawn from --json, which is enough without MODEL",
    )
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if not (arguments.model or arguments.chart):
        parser.error("name a MODEL")
    if arguments.chart and not arguments.json:
        parser.error("--chart needs --json")
    if arguments.shards is not None and (arguments.shards < 1 or "shard" not in arguments.levels):
        parser.error("--shards must be at least 1, and needs the level shard")
    if arguments.workloads and "race" not in arguments.levels:
        parser.error("--workloads needs the level race")
    for package, wanted in (("matplotlib", arguments.chart), ("peft", "peft" in arguments.levels)):
        if wanted and not importlib.util.find_spec(package):
            raise SetupError(f"This needs {package}: install lorafleet[bench].")
    passed = _run(arguments) if arguments.model else True
    if arguments.chart:
        from lorafleet.cluster.bench.chart import draw

        draw(arguments.json, arguments.chart)
    return 0 if passed else 1


def _run(arguments: argparse.Namespace) -> bool:
    """Runs the levels, and returns whether the outputs were right and the targets met."""
    import torch
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    from lorafleet.cluster.bench.figures import Figures, read_targets
    from lorafleet.cluster.bench.reference import WrongOutput
    from lorafleet.cluster.bench.rig import QUICK, Method, Rig
    from lorafleet.registry.models.deployment import Deployment
    from lorafleet.registry.models.spec import read_spec
    from lorafleet.registry.models.weights import ModelFiles

    on_gpu, files = torch.cuda.is_available(), ModelFiles.find(arguments.model)
    spec = read_spec(files.folder())
    dtype, random = "bfloat16" if on_gpu else "float32", arguments.load_format == "dummy"
    deployment = Deployment(files, spec, dtype, random_weights=random)
    torch.set_num_threads(1 if on_gpu else len(os.sched_getaffinity(0)))  # as a stage does
    setup = {
        "model": Path(files.name).name,
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "torch": torch.__version__,
        "method": "quick" if arguments.quick else "full",
    }
    targets = {} if arguments.quick else read_targets(files.folder(), setup["device"])
    console = Console(stderr=True)
    figures = Figures(setup, targets, arguments.json, console)
    device, method = (
        torch.device("cuda:0" if on_gpu else "cpu"),
        QUICK if arguments.quick else Method(),
    )
    columns = SpinnerColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("")

        def doing(what: str) -> None:
            progress.update(task, description=what)
            if not console.is_terminal:
                console.print(f"[{progress.tasks[0].elapsed:.0f} s] {what}", markup=False)

        for level in progress.track(arguments.levels, task_id=task):
            module = importlib.import_module(f"lorafleet.cluster.bench.{_LEVELS[level]}")
            with tempfile.TemporaryDirectory(prefix="lorafleet-bench-") as work:
                chosen = arguments.shards or Rig.shards, arguments.workloads
                rig = Rig(deployment, device, method, Path(work), figures, doing, *chosen)
                try:
                    module.measure(rig)
                except WrongOutput as error:
                    print(f"lorafleet: wrong output at the level {level}. {error}", file=sys.stderr)
                    return False
    Console().print(figures.table())
    return not figures.missed
