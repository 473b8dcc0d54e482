"""Shards through Ray and HTTP, over gloo. test_gpu.py has the same over NCCL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import oracle
from support.cluster import BASE, Cluster
from support.forms import FORMS
from support.gangs import assert_survives_killing, failed_start
from support.models import VOCAB, prompt

pytestmark = pytest.mark.long

FLAGS = ["--device", "cpu", "--log-format", "json", "--kv-cache-tokens", 4096]
NAMES = ("plain", "dora", "lora-bias", "both-ends", "tokens-apart", "grown-saved")
TOKENS = prompt(40, vocab=VOCAB)


@pytest.fixture(scope="module")
def registered(model, tmp_path_factory):
    """A state folder whose adapters were registered without shards."""
    base, state = model("llama"), tmp_path_factory.mktemp("state")
    folders = {
        name: oracle.save_adapter(base, tmp_path_factory.mktemp(name), **FORMS["llama"][name])
        for name in NAMES
    }
    with Cluster(base, state, *FLAGS) as cluster:
        reports = {name: cluster.add(name, folder) for name, folder in folders.items()}
        return state, folders, reports, cluster.stored()


@pytest.mark.parametrize(
    ("shards", "stages", "victims"),
    [
        (2, 1, [("Shard 1 of stage 0", False), ("Shard 1 of stage 0", True)]),  # if only frozen
        (4, 1, []),
        (2, 2, [("Shard 1 of stage 1", False), ("Stage 1", False)]),
    ],
)
def test_it_equals_peft_on_the_same_stored_files_and_survives_a_kill(
    model, registered, shards, stages, victims
):
    base, (state, folders, reports, stored) = model("llama"), registered
    layout = "--tensor-parallel-size", shards, "--pipeline-parallel-size", stages
    with Cluster(base, state, *FLAGS, *layout) as cluster:
        assert len(cluster.replicas("StageReplica")) == shards * stages
        assert cluster.call("GET", "/get_world_size").json()["world_size"] == shards * stages
        with ThreadPoolExecutor(len(NAMES) + 1) as threads:
            answers = list(threads.map(lambda n: cluster.score(n, TOKENS), [*NAMES, BASE]))
        errors = []
        for name, answer in zip([*NAMES, BASE], answers, strict=True):
            vocab = FORMS["llama"].get(name, {}).get("vocab")
            peft = oracle.load_oracle(base, folders.get(name), vocab=vocab)
            errors.append(oracle.assert_equals_oracle(peft, TOKENS, *answer))
        print(f"{shards} shards, {stages} stages: largest error {max(errors):.1e}")
        assert cluster.stored() == stored
        if stages == 1:
            again = cluster.add(f"again-{shards}", folders["dora"])
            same = "coverage", "digest", "wrapped_modules", "stages", "slot_bytes", "warnings"
            assert [again[key] for key in same] == [reports["dora"][key] for key in same]
        for victim, frozen in victims:
            assert_survives_killing(cluster, victim, "dora", TOKENS, frozen)
    assert victims or "Traceback" not in cluster.log.read_text()


@pytest.mark.parametrize(
    ("flag", "link"),
    [
        ("--tensor-parallel-size", "among the shards of stage 0 (127.0.0.1)"),
        ("--pipeline-parallel-size", "from stage 0 (127.0.0.1) to stage 1 (127.0.0.1)"),
    ],
)
def test_a_broken_link_fails_the_start(model, tmp_path, flag, link):
    flags = "--device", "cpu", flag, 2
    said = failed_start(model("llama"), tmp_path, *flags, GLOO_DEVICE_TRANSPORT="none")
    print(said)
    assert f"The link {link} does not work over gloo: " in said and "unsupported gloo" in said
