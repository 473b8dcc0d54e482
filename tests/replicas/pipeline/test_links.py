"""Joining a pipeline: where each process stands, and what a link that does not work is told as."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from lorafleet.registry.errors import SetupError
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.pipeline import links
from lorafleet.replicas.pipeline.assembly import Place
from lorafleet.replicas.pipeline.links import Links
from support.models import deploy

HOST, CPU = "127.0.0.1", torch.device("cpu")


def together(count, join):
    """Returns each process's result, or the message of its SetupError."""

    def attempt(rank):
        try:
            return join(store, rank)
        except SetupError as error:
            return str(error)

    store = dist.HashStore()
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(attempt, range(count)))


@pytest.fixture
def join(model):
    """Joins two stages of two shards, and returns the failures."""
    deployment, options = deploy(model("llama"), stages=2), EngineOptions(tensor_parallel_size=2)

    def run():
        found = together(4, lambda s, rank: Place(s, rank, deployment, options, HOST, CPU))
        return [each for each in found if isinstance(each, str)]

    return run


def test_a_link_that_carries_only_small_tensors_fails_the_start_of_all(join, monkeypatch):
    gloo, never = Links._gloo, threading.Event()

    def narrow(own, store, rank, size):
        group = gloo(own, store, rank, size)

        def receive(tensors, *rest):
            never.wait(10 * (tensors[0].nbytes > 1 << 16))
            return group.recv(tensors, *rest)

        return SimpleNamespace(recv=receive) if (own.place, rank) == (2, 1) else group

    monkeypatch.setattr(Links, "_gloo", narrow)
    monkeypatch.setattr(links, "PROOF_SECONDS", 1.0)
    failures = join()
    never.set()
    assert failures == 4 * [
        "The link from shard 0 of stage 0 (127.0.0.1) to shard 0 of stage 1 (127.0.0.1) does not "
        f"work over gloo: {512 * 64 * 4} bytes did not cross it in 1 s."
    ]


def test_collectives_that_give_wrong_sums_name_their_stage(join, monkeypatch):
    all_reduce = links.Collectives.all_reduce
    monkeypatch.setattr(links.Collectives, "all_reduce", lambda own, x: all_reduce(own, x) / 2)
    (failure,) = set(join())
    assert failure.startswith("The link among the shards of stage ")
    assert failure.endswith("does not work over gloo: other values arrived than were sent.")


def test_the_librarys_own_error_is_given_as_the_cause(join, monkeypatch):
    def refuse(own, store, rank, size):
        raise RuntimeError("system error.\nLast error:\nNo space left on device")

    monkeypatch.setattr(Links, "_gloo", refuse)
    (failure,) = set(join())
    assert failure.endswith("gloo: system error. Last error: No space left on device.")


@pytest.mark.parametrize(
    ("nodes", "places"), [("aaaa", [0, 1, 2, 3]), ("abab", [0, 2, 1, 3]), ("abba", [0, 2, 3, 1])]
)
def test_the_shards_of_a_stage_are_those_on_one_node(nodes, places):
    found = together(4, lambda s, i: Links(s, i, 2, HOST, CPU, shards=2, node=nodes[i]))
    assert [each.place for each in found] == places


def test_a_gang_whose_nodes_would_part_a_stage_does_not_start():
    (failure,) = set(together(4, lambda s, i: Links(s, i, 2, HOST, CPU, shards=2, node="aaab"[i])))
    assert "must be on one node" in failure and "have 3 and 1 of" in failure


def on_cards(monkeypatch, cards, stages, transport="auto"):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index)
    )
    options = {"shards": len(cards) // stages, "transport": transport}
    return together(
        len(cards),
        lambda s, i: Links(s, i, stages, HOST, torch.device("cuda", cards[i]), **options),
    )


@pytest.mark.parametrize(
    ("cards", "stages", "transport", "nccl", "as_hosts"),
    [
        ([0, 1], 2, "auto", True, False),
        ([0, 0], 2, "auto", False, False),
        ([0, 0], 2, "nccl", True, True),
        ([0, 1], 1, "auto", True, False),
        ([0, 0], 1, "auto", True, True),
        ([0, 1], 1, "gloo", False, False),
    ],
)
def test_the_transport_and_what_nccl_is_told(monkeypatch, cards, stages, transport, nccl, as_hosts):
    both = on_cards(monkeypatch, cards, stages, transport)
    assert [each.uses_nccl([0, 1]) for each in both] == [nccl] * 2
    told = [each.nccl_variables() for each in both]
    always = {"NCCL_RAS_ENABLE": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    assert told[0].items() >= (always | {"NCCL_SOCKET_IFNAME": "=lo"}).items()
    assert len({each.get("NCCL_HOSTID") for each in told} - {None}) == 2 * as_hosts


def test_the_operators_variables_win_and_are_named_when_nccl_fails(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no socket interface found")

    refuse.Options = dict
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "eth7"})
    monkeypatch.setattr(links.c10d, "ProcessGroupNCCL", refuse, raising=False)
    both = on_cards(monkeypatch, [0, 1], 2)
    (failure,) = set(together(2, lambda _, rank: both[rank].one_way(0, 1, nccl=True)))
    assert failure.startswith(
        "The link from stage 0 (127.0.0.1) to stage 1 (127.0.0.1) does not work over NCCL: no "
        "socket interface found. Check that /dev/shm has room, and that NCCL_SOCKET_IFNAME (eth7)"
    )
    assert os.environ["NCCL_RAS_ENABLE"] == "0"
