import contextlib
import os

import pytest

from realizar_jax.ops.cpu import isa
from tests.ops.cpu.emulation import SETS, guarded

GUARDED = os.environ.get("REALIZAR_TEST_ISA")
"""A set on which to run the operations' tests between guard pages, emulated if this processor lacks it."""


@pytest.fixture(autouse=True, scope="module")
def needs_kernels():
    if not isa.supported():
        pytest.skip("there are no kernels for this processor")
    with guarded(GUARDED) if GUARDED else contextlib.nullcontext():
        yield


@pytest.fixture(params=[GUARDED] if GUARDED else SETS, scope="module")
def each_isa(request):
    if not GUARDED and request.param not in isa.supported():
        pytest.skip(f"this processor lacks {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REALIZAR_ISA", request.param)
        yield request.param
