"""The loop of each stage after the first."""

import time

from torch import Tensor

from lorafleet.replicas.messages import Fetch, Forget, Load, Pages, Step, Stop
from lorafleet.replicas.pipeline.worker import Worker


class Follower(Worker):
    """The worker of a later stage. It decides nothing: it obeys each message and passes it on."""

    def _work(self) -> None:
        stage, ring, counted = self.stage, self.ring, False
        assert ring is not None
        last = stage.index == stage.deployment.stages - 1
        for delivery in self._deliveries():
            match message := delivery.message:
                case Step():
                    hidden = ring.hidden_of(
                        delivery, stage.deployment.spec.stream, stage.deployment.dtype
                    )
                    result = stage.run(message, hidden)
                    if isinstance(result, Tensor):
                        ring.send_step(message, result)
                    else:
                        ring.send_result(result)
                case Load() | Fetch() | Forget():
                    self._obey(message, ring.send)
                    if not last:
                        ring.send(message)
                case Pages() if not counted:
                    counted = True
                    lanes = min(message.lanes, stage.options.max_num_seqs)
                    pools = (*message.pools, stage.pool.nbytes)
                    ring.send(Pages(min(message.count, stage.most_pages), lanes, pools))
                case Pages():
                    stage.prepare(message.count)
                    ring.send(message)
                    self._beat = time.monotonic()
                    self._ready.set_result(None)
                case Stop():
                    return ring.send(message)
                case _:
                    ring.send(message)
