import functools
import uuid

import pytest

from support import oracle
from support.cluster import Cluster
from support.tenants import ADMIN_KEY, OwnRedis, lines_to_each, variant


@pytest.fixture(scope="session")
def base(model):
    return model("qwen2")


@pytest.fixture(scope="session")
def cluster(base, tmp_path_factory):
    """Two stages of four slots, shared by every test that leaves it running."""
    flags = [
        "--pipeline-parallel-size",
        2,
        "--max-loras",
        4,
        "--max-num-batched-tokens",
        64,
        "--device",
        "cpu",
    ]
    with Cluster(base, tmp_path_factory.mktemp("state"), *flags) as running:
        yield running


@pytest.fixture(scope="session")
def root(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    oracle.save_adapter(base, root / "default" / "a")
    return root


@pytest.fixture(scope="session")
def guarded(base, s3, root, tmp_path_factory):
    """As an operator would open it: keys, roots, its own Redis, S3, two routers and pipelines."""
    with OwnRedis() as redis:
        flags = [
            *("--api-key", "secret", "--metrics-key", "watcher", "--admin-key", ADMIN_KEY),
            *("--redis-url", redis.url, "--store", "s3://bucket/store", "--device", "cpu"),
            *("--adapter-root", root / "{tenant}", "s3://bucket/open", "s3://bucket/store"),
            *("--lora-modules", f"first={root / 'default' / 'a'}", "--max-loras", 3),
            *("--routers", 2, "--pipelines", 2, "--log-format", "json"),
            *("--lora-target-modules", "qkv_proj", "o_proj", "gate_up_proj"),
        ]
        with Cluster(base, tmp_path_factory.mktemp("state"), *flags, key="secret") as running:
            running.redis = redis
            yield running


@pytest.fixture
def lines(guarded):
    """One to each of its routers."""
    with lines_to_each(guarded) as found:
        yield found


@pytest.fixture
def files(root):
    """The files of a different adapter for each number."""
    return functools.partial(variant, root / "default" / "a")


@pytest.fixture
def name():
    return f"team/{uuid.uuid4().hex[:8]}"
