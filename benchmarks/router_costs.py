"""Measures the CPU time that a router and a stage 0 spend on each other, with many pipelines.

python benchmarks/router_costs.py [PIPELINES]
"""

import asyncio
import sys
import time
import timeit
from types import SimpleNamespace

from lorafleet.cluster.dispatch import protocol
from lorafleet.cluster.dispatch.pipeline_client import PipelineClient
from lorafleet.replicas.counters import Counters, StageCounters
from lorafleet.replicas.messages import AdapterRef, Output

ROUNDS = 200
MESSAGES = {
    "a beat": protocol.PipelineUpdate(
        4096, 128, counters=Counters(lanes=256, stages=[StageCounters()])
    ),
    "one token": protocol.PipelineUpdate(4096, 128, [Output("0" * 32, 1000)]),
}


async def main(count):
    writers = []

    async def accept(reader, writer):
        await reader.readexactly(1)
        writers.append(writer)
        protocol.send(writer, MESSAGES["a beat"])

    async def address(pipeline_id):
        return protocol.Address(*server.sockets[0].getsockname(), b"x")

    server = await asyncio.start_server(accept, "127.0.0.1", 0, backlog=count)
    router = PipelineClient(SimpleNamespace(address=SimpleNamespace(remote=address)))
    router.meet(map(str, range(count)))
    while len(router.ready) < count:
        await asyncio.sleep(0.01)

    for name, update in MESSAGES.items():
        sending = receiving = 0.0
        for turn in range(ROUNDS):
            update.others = turn
            began = time.process_time()
            for writer in writers:
                protocol.send(writer, update)
            sent = time.process_time()
            while any(pipeline.load != update.others for pipeline in router.ready):
                await asyncio.sleep(0)
            sending, receiving = sending + sent - began, receiving + time.process_time() - sent
        each = 1e6 / (ROUNDS * count)
        print(f"{name}: {sending * each:.0f} µs to send, {receiving * each:.0f} µs to receive")

    cold = AdapterRef("cold", (1,))
    seconds = timeit.timeit(lambda: router.choose(cold), timer=time.process_time, number=ROUNDS)
    print(f"choosing among {count}: {1e6 * seconds / ROUNDS:.0f} µs")
    await router.close()
    for writer in writers:
        writer.close()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 256))
