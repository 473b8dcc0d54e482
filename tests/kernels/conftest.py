import pytest
import torch

from support.kernels import LONG_IF_INTERPRETED


@pytest.fixture(
    params=[
        torch.float32,
        pytest.param(torch.float16, marks=LONG_IF_INTERPRETED),
        pytest.param(torch.bfloat16, marks=pytest.mark.gpu),
    ]
)
def dtype(request):
    torch.manual_seed(0)
    return request.param
