import jax
import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("mesh") and jax.device_count() < 8:
        pytest.skip("needs eight devices: set JAX_NUM_CPU_DEVICES=8")
