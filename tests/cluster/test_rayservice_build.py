import pytest

from lorafleet.registry.errors import SetupError

ENOUGH = {"model": "m", "device": "cpu", "redis-url": "redis://127.0.0.1", "store": "/store"}


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (ENOUGH | {"max-lora": 2}, "max_lora"),
        (ENOUGH | {"max-loras": 0}, "max-loras"),
        (ENOUGH | {"device": "auto"}, "device"),
        (ENOUGH | {"store": None}, "store"),
        (ENOUGH | {"redis-url": None}, "redis-url"),
        (ENOUGH | {"port": 0}, "port"),
    ],
)
def test_a_serve_config_that_cannot_work_is_refused_by_name(args, named):
    from lorafleet.cluster.rayservice import build

    with pytest.raises(SetupError, match=named):
        build(args)
