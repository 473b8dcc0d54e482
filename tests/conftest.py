import functools
import os
from types import SimpleNamespace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
# No S3 client may look for credentials at a metadata address.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "USE_HUB_KERNELS": "0",  # the oracle is transformers' own arithmetic, and downloads none
}
torch.set_num_threads(1)  # tiny models, and servers beside them

# These start clusters of their own. They run before the shared ones exist, which take memory
# and some CPU even while they are idle.
EARLY = {"test_released_state": -3, "test_restarts": -2, "test_images": -1}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share clusters, or a file's fixtures, go to the same worker."""
    items.sort(key=lambda item: EARLY.get(item.path.stem, 0))
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            group = "e2e" if item.path.parent.name == "e2e" else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model, by its name in support.models.MODELS."""
    from support.models import MODELS, save_model
    from support.vision import save_vision_model

    return functools.cache(
        lambda name: (save_model if name in MODELS else save_vision_model)(
            name, tmp_path_factory.mktemp(name)
        )
    )


@pytest.fixture
def adapter(tmp_path_factory):
    """Has PEFT save an adapter for a base folder, and returns its folder."""
    from support.oracle import save_adapter

    return lambda base, **options: save_adapter(base, tmp_path_factory.mktemp("adapter"), **options)


@pytest.fixture(scope="session")
def _sandbox():
    from lorafleet.registry.uploads.sandbox import SandboxPool

    pool = SandboxPool(1)
    yield SimpleNamespace(run=pool.run, close=lambda: None)
    pool.close()


@pytest.fixture
def one_sandbox(_sandbox, monkeypatch):
    """Has the test's registries use one shared sandbox, since each takes seconds to start."""
    monkeypatch.setattr("lorafleet.registry.management.service.SandboxPool", lambda size: _sandbox)


@pytest.fixture(scope="session")
def s3():
    """A local S3 server with the bucket `bucket`. Every client, here or in a child, finds it."""
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        files.mkdir("bucket")
        yield files
    server.stop()


@pytest.fixture
def ahead(monkeypatch):
    """Has a lone stage plan a step ahead of its results, as it does with CUDA graphs."""
    from lorafleet.replicas.pipeline import engine

    class Pacer(engine.StepPacer):
        def __init__(self, stage):
            super().__init__(stage)
            self.depth = max(self.depth, 2)

        def collect(self, just_launched):
            return None if just_launched and len(self._launched) < 2 else super().collect(False)

    monkeypatch.setattr(engine, "StepPacer", Pacer)
