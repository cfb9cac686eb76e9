import os

import pytest

import fuseline
import onnx_models


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def inference():
    """No gradients, and float32 that is float32 in PyTorch too."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            fuseline.Session(onnx_models.affine(), device="cuda")
        except RuntimeError as error:
            (pytest.fail if os.environ.get("FUSELINE_REQUIRE_GPU") == "1" else pytest.skip)(
                str(error)
            )
