"""Deploying onto a Ray and a Redis that were there before, and leaving them running."""

import pytest

from support import oracle
from support.cluster import eventually
from support.models import prompt
from support.own_ray import OwnRay
from support.tenants import OwnRedis

pytestmark = pytest.mark.long


def test_a_killed_node_is_given_up_in_time_for_its_replicas_to_be_replaced():
    with OwnRay() as ray:
        node = ray.add_node()
        eventually(lambda: ray.count_nodes() == 2, 120)
        ray.kill(node)
        eventually(lambda: ray.count_nodes() == 1, 30)


def test_two_deployments_with_other_targets_share_one_redis_and_store(base, adapter, tmp_path):
    folder = adapter(base)
    with OwnRedis() as redis, OwnRay() as ray:

        def start(name, *flags):
            shared = ["--redis-url", redis.url, "--store", tmp_path / "store"]
            return ray.serve(base, tmp_path / name, *shared, *flags)

        with start("old", "--pipeline-parallel-size", 2) as old:
            with start("new", "--lora-target-modules", "qkv_proj") as new:
                old.add("a", folder)
                for cluster in (old, new):
                    oracle.assert_equals_oracle(
                        oracle.load_oracle(base, folder),
                        prompt(20),
                        *cluster.score("a", prompt(20)),
                    )
            assert old.complete("a", [5]).ok
        assert ray.count_nodes() == 1
        eventually(lambda: not ray.replicas("Router") and not ray.replicas("StageReplica"))
