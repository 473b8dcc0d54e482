"""Plans of adapters, by the same steps as a registration but in this process."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

from lorafleet.cluster.text.tokenization import Dialects
from lorafleet.registry.adapter.tokenizer_files import read_text_files
from lorafleet.registry.errors import Refusal
from lorafleet.registry.management.intake import refused_plan
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.uploads.scratch import scratch
from lorafleet.registry.uploads.sources import fetch, resolve


def plan_of(source, deployment, roots=None):
    with tempfile.TemporaryDirectory() as root, scratch(Path(root), floor=0) as space:
        try:
            fetch(resolve(str(source), roots), space)
        except Refusal as refusal:
            return refused_plan(refusal)
        return make_plan(space.folder("upload"), deployment, space.folder("packed"))


def assert_refused(plan, code, *words):
    assert plan.refused and plan.refused.code == code, plan.refused
    for word in words:
        assert word in plan.refused.message


def warnings_of(plan):
    assert plan.refused is None, plan.refused
    return {notice.code: notice.message for notice in plan.warnings}


def packed(folder, deployment):
    """The bytes that a slot would hold."""
    with tempfile.TemporaryDirectory() as output:
        plan = make_plan(folder, deployment, Path(output))
        assert plan.is_full, plan.refused
        return Path(output, "weights.bin").read_bytes()


def dialect_of(folder, deployment):
    """What a router would tokenize and sample this adapter's requests by."""
    with contextlib.closing(Dialects(deployment, None)) as dialects:
        vocab = deployment.spec.vocab + deployment.extra_vocab
        return dialects.of_adapter(read_text_files(folder, deployment), vocab)


def served_tokens(folder, deployment, texts, add_special_tokens):
    dialect = dialect_of(folder, deployment)
    return [asyncio.run(dialect.encode(text, add_special_tokens)) for text in texts]
