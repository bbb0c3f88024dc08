"""Set-up for all tests: on a GPU if there is one, else with the kernels in Triton's interpreter."""

import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so set before any import
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(autouse=True)
def no_earlier_plans():
    """A plan that another test left would hide what this one patches."""
    if replay := sys.modules.get("memlayers.ops.kernels.replay"):
        replay._forms.clear()


@pytest.fixture(scope="module")
def stale_memory_is_nan():
    """`torch.empty` gives NaN, where fresh memory would mostly pass for zeros."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
