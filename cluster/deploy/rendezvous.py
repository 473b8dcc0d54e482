"""Lets a pipeline's stages exchange addresses, through a torch.distributed store in Redis.

torch's own TCPStore asks the name server about its peer, even on loopback.
"""

import time
from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Store

from lorafleet.registry.storage.redis_client import connect_blocking
from lorafleet.replicas.pipeline.links import JOIN_TIMEOUT


class RedisRendezvous(Store):
    """The methods of torch's Store that gloo and NCCL call. Its Redis keys expire by themselves."""

    def __init__(self, url: str, prefix: str) -> None:
        super().__init__()
        self._redis, self._prefix = connect_blocking(url), prefix

    def set(self, key: str, value: str | bytes) -> None:
        self._redis.set(self._prefix + key, value, ex=JOIN_TIMEOUT)

    def get(self, key: str) -> bytes:
        self.wait([key])
        value = self._redis.get(self._prefix + key)
        assert isinstance(value, bytes)
        return value

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._redis.exists(self._prefix + key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta = JOIN_TIMEOUT) -> None:
        deadline = time.monotonic() + timeout.total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError("Another stage of the pipeline has not joined.")
            time.sleep(0.05)

    def clone(self) -> "RedisRendezvous":
        return self
