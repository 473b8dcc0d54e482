"""The whole cluster on one GPU in bfloat16: Ray, Redis, HTTP, stages, shards and CUDA graphs."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import oracle
from support.cluster import BASE, Cluster
from support.forms import FORMS
from support.gangs import assert_survives_killing, failed_start
from support.models import VOCAB, prompt, save_model

SIZES = {"hidden_size": 512, "intermediate_size": 1408, "head_dim": 128}
FIXED_SLOTS = ["--max-loras", 16, "--saved-module-slots", 8]


def errors_by_form(tmp_path, name, *flags, then=lambda cluster: None):
    """Each form's error against PEFT in float32, and PEFT's own in bfloat16, on the same tokens."""
    base, forms = save_model(name, tmp_path / "base", **SIZES), FORMS[name]
    folders = {
        form: oracle.save_adapter(base, tmp_path / form, strength=0.02, **options)
        for form, options in forms.items()
    }
    names, tokens = [*folders, BASE], prompt(160, vocab=VOCAB - 8)
    flags = ["--dtype", "bfloat16", "--pipeline-parallel-size", 2, "--max-num-seqs", 32, *flags]
    flags += ["--max-num-batched-tokens", 512]
    with Cluster(base, tmp_path / "state", *flags) as cluster:
        for form, folder in folders.items():
            cluster.add(form, folder)
        with ThreadPoolExecutor(len(names)) as threads:
            answers = list(threads.map(lambda model: cluster.score(model, tokens, 96), names))
        log = cluster.log.read_text()
        then(cluster)
    errors = {}
    for form, (generated, found) in zip(names, answers, strict=True):
        vocab = forms.get(form, {}).get("vocab")
        exact, rounded = (
            oracle.load_oracle(base, folders.get(form), dtype, vocab)
            for dtype in (torch.float32, torch.bfloat16)
        )
        if form != BASE:
            oracle.assert_has_effect(exact, oracle.load_oracle(base), tokens)
        expected = oracle.scores(exact, tokens + generated)
        rounded = rounded.to("cuda" if torch.cuda.is_available() else "cpu")
        errors[form] = [
            (x - expected).abs()
            for x in (torch.tensor(found), oracle.scores(rounded, tokens + generated))
        ]
    return errors, log


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "pool"),
    [*((name, FIXED_SLOTS) for name in FORMS), pytest.param("llama", [], id="default pool")],
)
def test_mixed_batch_errs_at_most_twice_as_much_as_peft_in_bfloat16(tmp_path, name, pool):
    errors, log = errors_by_form(tmp_path, name, "--gpu-memory-utilization", 0.2, *pool)
    assert_within_twice_peft(name, errors, log)


# By what is divided: the flags, the link that NCCL carries, and the process to kill.
OVER_NCCL = {
    "stages": (["--pipeline-parallel-size", 2], "from stage 0", "Stage 1"),
    "shards": (
        ["--pipeline-parallel-size", 1, "--tensor-parallel-size", 2],
        "among the shards of stage 0",
        "Shard 1 of stage 0",
    ),
}
NCCL = ["--stage-transport", "nccl", "--gpu-memory-utilization", 0.2]


@pytest.mark.gpu
@pytest.mark.parametrize("divided", OVER_NCCL)
def test_over_nccl_it_errs_as_little_and_survives_a_kill(tmp_path, divided):
    flags, link, victim = OVER_NCCL[divided]

    def kill(cluster):
        assert_survives_killing(cluster, victim, "dora", prompt(12))

    flags = [*NCCL, *FIXED_SLOTS, *flags, "--log-format", "json"]
    errors, log = errors_by_form(tmp_path, "llama", *flags, then=kill)
    assert re.search(f"The link {link} .* works over NCCL", log)
    assert_within_twice_peft(divided, errors, log)


@pytest.mark.gpu
@pytest.mark.parametrize("divided", OVER_NCCL)
def test_over_nccl_a_wrong_interface_fails_the_start(model, tmp_path, divided):
    flags, link, _ = OVER_NCCL[divided]
    said = failed_start(model("llama"), tmp_path, *NCCL, *flags, NCCL_SOCKET_IFNAME="=missing0")
    assert re.search(f"The link {link} .* does not work over NCCL: .*=missing0", said), said


def assert_within_twice_peft(name, errors, log):
    assert log.count("on cuda:0, with CUDA graphs") == 2
    for form, (ours, peft) in errors.items():
        print(
            f"{name} {form}: max {ours.max():.4f} / {peft.max():.4f}, "
            f"mean {ours.mean():.4f} / {peft.mean():.4f}"
        )
    for form, (ours, peft) in errors.items():
        assert ours.max() <= 2 * peft.max(), form
        assert ours.mean() <= 2 * peft.mean(), form
