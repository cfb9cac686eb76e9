import os

import pytest

import fuseline
import onnx_models


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            fuseline.Session(onnx_models.affine(), device="cuda")
        except RuntimeError as error:
            (pytest.fail if os.environ.get("FUSELINE_REQUIRE_GPU") == "1" else pytest.skip)(
                str(error)
            )
