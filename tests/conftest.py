"""Settings shared by every test: a private cache directory, no telemetry, and deterministic property tests."""

import os

import pytest
from hypothesis import HealthCheck, settings
from loop_ir.kernel_verification import kernel_verification  # noqa: F401 - an autouse fixture

# ONNX Runtime reads this when it is imported, which happens as the tests are collected.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# An example may compile a model, so its duration must not fail the test.
settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000, derandomize=False)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
