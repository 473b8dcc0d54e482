import uuid

import pytest

from support.cluster import Cluster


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


@pytest.fixture
def name():
    return f"team/{uuid.uuid4().hex[:8]}"
