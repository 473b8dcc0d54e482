import functools
import shutil

import pytest

from support import shelf
from support.models import deploy
from support.oracle import save_adapter
from support.tenants import OwnRedis, variant


@pytest.fixture(scope="session")
def base(model):
    return model("llama")


@pytest.fixture(scope="session")
def deployment(base):
    return deploy(base)


@pytest.fixture(scope="session")
def _plain(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def plain(_plain, tmp_path):
    """A rank-4 adapter on q_proj and v_proj, which the test may change."""
    return shutil.copytree(_plain, tmp_path / "plain")


@pytest.fixture
def files(_plain):
    """The files of a different adapter for each number."""
    return functools.partial(variant, _plain)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis():
    with OwnRedis() as server:
        yield server


@pytest.fixture
async def registry(deployment, redis, tmp_path, one_sandbox):
    """With three slots."""
    async with shelf.opened(deployment, redis.url, tmp_path / "store") as opened:
        yield opened
