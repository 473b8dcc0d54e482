import shutil

import pytest

from support.models import deploy
from support.oracle import save_adapter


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
