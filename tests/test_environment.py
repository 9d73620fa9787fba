"""What other tests would skip without, or quietly do without."""

import importlib.util
import sys

import jax
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.ops.cpu import isa


@pytest.mark.skipif(sys.platform != "linux", reason="JAX has CUDA plugins only for Linux")
def test_the_gpu_compiler_is_installed():
    assert any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


@pytest.mark.skipif(not isa.supported(), reason="there are no kernels for this processor")
def test_this_jaxlib_runs_the_cpu_kernels():
    model, tokens = rj.random_model("tiny", device="cpu"), np.array([[1, 2, 3]])
    assert "reference" not in model.kernels().values()
    program = jax.jit(rj.forward).lower(model, tokens).compile()
    assert 'custom_call_target="realizar_' in program.as_text()
    assert np.isfinite(program(model, tokens).logits).all()
