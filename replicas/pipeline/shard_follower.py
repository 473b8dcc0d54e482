"""The loop of each shard after a stage's first."""

import time

from lorafleet.replicas.messages import Fetch, Forget, Load, Logits, Pages, Step, Stop
from lorafleet.replicas.pipeline.worker import Worker


class ShardFollower(Worker):
    """It computes its part of whatever the first shard computes, and answers only loads."""

    def _work(self) -> None:
        stage, shards = self.stage, self.shards
        assert shards is not None
        for delivery in self._deliveries():
            match message := delivery.message:
                case Step():
                    stage.run(message, None)
                case Logits():
                    assert stage.split_head is not None
                    stage.split_head.follow(message.slots)
                case Load() | Fetch() | Forget():
                    self._obey(message, shards.send)
                case Pages():
                    stage.prepare(message.count)
                    self._beat = time.monotonic()
                    self._ready.set_result(None)
                case Stop():
                    return
