"""Joins a pipeline's processes, and tries every link at full size before the model is loaded.

NCCL connects only when it is first used. A wrong interface or a small /dev/shm would otherwise fail
a user's request, and do so again after each restart.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NoReturn

import msgspec
import psutil
import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d  # groups apart from the global one

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.cuts import Shard
from lorafleet.replicas.collectives import Collectives

log = logging.getLogger(__name__)

JOIN_TIMEOUT = timedelta(minutes=30)  # another stage may still be downloading its weights
PROOF_SECONDS = 120.0  # for one link, from when all its ends are there
_FAILURE = "failure"
_NCCL_ADVICE = (
    "Check that /dev/shm has room, and that NCCL_SOCKET_IFNAME ({}) names an interface on which "
    "the nodes reach each other. NCCL_DEBUG=INFO says more, and --stage-transport gloo does "
    "without NCCL."
)


class _Member(msgspec.Struct):
    node: str
    host: str
    card: str  # empty on a CPU


class Links:
    """One process's place in its pipeline, and the links that it makes to the others.

    A place counts through the shards of stage 0, then those of stage 1, and so on. Joining a link
    blocks, so all processes must open theirs in one order.
    """

    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        stages: int,
        host: str,
        device: torch.device,
        *,
        shards: int = 1,
        transport: str = "auto",
        step_bytes: int = 1 << 16,
        node: str = "",
    ) -> None:
        """Returns once all have come. `step_bytes` is the size of a full step's hidden states."""
        self._store, self._host, self._device = store, host, device
        self._transport, self._step_bytes = transport, step_bytes
        card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        own = _Member(node or host, host, card)
        members = self._meet("member", rank, range(stages * shards), own)
        ranks = _by_node([member.node for member in members], shards)
        self._members, self.place = [members[i] for i in ranks], ranks.index(rank)
        self.stage, self.shard = self.place // shards, Shard(self.place % shards, shards)
        self.leaders = range(0, stages * shards, shards)
        self._configured = False

    def uses_nccl(self, places: Sequence[int]) -> bool:
        """Whether tensors go over NCCL among these. Two stages on one card do better without."""
        cards = [self._members[place].card for place in places]
        if self._transport != "auto":
            return self._transport == "nccl"
        one_stage = len({place // self.shard.count for place in places}) == 1
        return all(cards) and (one_stage or len(set(cards)) == len(cards))

    def one_way(self, source: int, target: int, nccl: bool = False) -> Any:
        """Returns a group in which `source` has rank 0 and sends, and `target` has rank 1."""

        def prove(group: Any, pattern: Tensor) -> None:
            if self.place == source:
                group.send([pattern], 1, 0).wait()
            else:
                group.recv([found := torch.zeros_like(pattern)], 0, 0).wait()
                _compare(found, pattern)

        name = f"from {self._name(source)} to {self._name(target)}"
        return self._open(f"{source}>{target}", name, (source, target), nccl, prove)

    def among_shards(self) -> Collectives:
        """Returns the collectives of this process's stage."""
        shard, first = self.shard, self.leaders[self.stage]
        places = range(first, first + shard.count)

        def prove(group: Any, pattern: Tensor) -> None:
            own = Collectives(shard, **{"nccl" if pattern.is_cuda else "gloo": group})
            for sent in (pattern[:16], pattern):  # NCCL has other paths for small ones
                _compare(own.all_reduce(sent.clone()), sent * shard.count)
                _compare(own.broadcast(sent + shard.index), sent)
                for index, found in enumerate(own.gather(sent + shard.index)):
                    _compare(found, sent + index)

        key, name = f"stage{self.stage}", f"among the shards of stage {self.stage} ({self._host})"
        gloo = self._open(key, name, places, False, prove)
        nccl = self._open(key, name, places, True, prove) if self.uses_nccl(places) else None
        return Collectives(shard, gloo, nccl)

    def _name(self, place: int) -> str:
        stage, shard = divmod(place, self.shard.count)
        within = f"shard {shard} of " if self.shard.count > 1 else ""
        return f"{within}stage {stage} ({self._members[place].host})"

    def _open(
        self,
        key: str,
        name: str,
        places: Sequence[int],
        nccl: bool,
        prove: Callable[[Any, Tensor], None],
    ) -> Any:
        """Joins a group and proves it, on a thread, since neither library can be interrupted."""
        library, opened = "NCCL" if nccl else "gloo", Future[Any]()
        store, rank = c10d.PrefixStore(f"{library}/{key}", self._store), places.index(self.place)
        self._meet(f"at/{library}/{key}", self.place, places, self._members[self.place])

        def join() -> None:
            try:
                group = (self._nccl if nccl else self._gloo)(store, rank, len(places))
                device = self._device if nccl else torch.device("cpu")
                prove(group, (torch.arange(self._step_bytes // 4, device=device) % 251).float())
                if nccl:
                    torch.cuda.synchronize(device)
                opened.set_result(group)
            except Exception as error:  # noqa: BLE001 (the waiting thread raises it)
                opened.set_exception(error)

        threading.Thread(target=join, name="link", daemon=True).start()
        if not self._wait(opened.done, PROOF_SECONDS):
            cause = f"{self._step_bytes} bytes did not cross it in {PROOF_SECONDS:g} s"
        elif error := opened.exception():
            cause = " ".join(str(error).split()).rstrip(".") or repr(error)
        else:
            if rank == 0 and nccl:
                log.info("The link %s works over NCCL.", name)
            return opened.result()
        advice = f" {_NCCL_ADVICE.format(os.environ.get('NCCL_SOCKET_IFNAME'))}" if nccl else ""
        self._fail(f"The link {name} does not work over {library}: {cause}.{advice}")

    def _meet(self, where: str, own: int, everyone: Sequence[int], me: _Member) -> list[_Member]:
        """Waits for some processes, so that no link is blamed for the delay of an earlier one."""
        keys = [f"{where}/{each}" for each in everyone]
        self._store.set(f"{where}/{own}", msgspec.json.encode(me).decode())
        if not self._wait(lambda: self._store.check(keys), JOIN_TIMEOUT.total_seconds()):
            missing = sum(not self._store.check([key]) for key in keys)
            self._fail(f"{missing} of the pipeline's processes have not come in {JOIN_TIMEOUT}.")
        return [msgspec.json.decode(self._store.get(key), type=_Member) for key in keys]

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        """Waits for a condition. It raises another process's failure, as that is the cause."""
        began = time.monotonic()
        while not done():
            if self._store.check([_FAILURE]):
                raise SetupError(self._store.get(_FAILURE).decode())
            if (waited := time.monotonic() - began) > seconds:
                return False
            time.sleep(min(0.05, 0.001 + waited / 8))
        return True

    def _fail(self, message: str) -> NoReturn:
        if not self._store.check([_FAILURE]):
            self._store.set(_FAILURE, message)
        raise SetupError(self._store.get(_FAILURE).decode())

    def _gloo(self, store: c10d.Store, rank: int, size: int) -> Any:
        group: Any = c10d.ProcessGroupGloo
        options = group._Options()  # the only way to name the address that it binds
        options._devices = [group.create_device(hostname=self._host)]
        options._timeout, options._threads = JOIN_TIMEOUT, 1
        return group(store, rank, size, options)

    def _nccl(self, store: c10d.Store, rank: int, size: int) -> Any:
        if not self._configured:  # NCCL reads its variables once
            os.environ.update(self.nccl_variables() | dict(os.environ))
            self._configured = True
        nccl = c10d.ProcessGroupNCCL
        return nccl(store, rank, size, nccl.Options())

    def nccl_variables(self) -> dict[str, str]:
        """Returns what this process sets for NCCL, where the operator has not."""
        variables = {
            "NCCL_SOCKET_IFNAME": f"={_interface(self._host)}",  # or it may choose cni0 or a VPN
            "NCCL_RAS_ENABLE": "0",  # it would listen on a port of its own
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # torch would poll the store for good
        }
        count, leaders = self.shard.count, self.leaders
        groups = [range(first, first + count) for first in leaders]
        groups += [leaders[i : i + 2] for i in range(len(leaders) - 1)]
        if any(
            self.uses_nccl(places) and len({self._members[p].card for p in places}) < len(places)
            for places in groups
        ):
            log.warning("Processes share a card, so NCCL goes through sockets, which is slow.")
            # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
            own = f"{self._members[self.place].node}-{self.place}"
            variables |= {"NCCL_HOSTID": own, "NCCL_IB_DISABLE": "1"}
        return variables


def _by_node(nodes: list[str], shards: int) -> list[int]:
    """Returns the ranks in the order of their places, which keeps each stage on one node."""
    if shards == 1:
        return list(range(len(nodes)))
    if any(count % shards for count in Counter(nodes).values()):
        counts = " and ".join(map(str, Counter(nodes).values()))
        raise SetupError(
            f"The {shards} shards of a stage must be on one node, but the nodes that Ray chose "
            f"have {counts} of the pipeline's processes. Give each node a multiple of {shards} "
            "free GPUs, or lower --tensor-parallel-size and add stages."
        )
    return sorted(range(len(nodes)), key=lambda rank: nodes.index(nodes[rank]))


def _interface(host: str) -> str:
    """Returns the network interface that has this address, which is the one that gloo uses."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == host for each in addresses):
            return name
    raise OSError(f"no network interface has the address {host}")


def _compare(found: Tensor, expected: Tensor) -> None:
    if not torch.equal(found, expected):
        raise OSError("other values arrived than were sent")
