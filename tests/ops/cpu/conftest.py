import pytest

from realizar_jax.ops.cpu import isa


@pytest.fixture(autouse=True, scope="module")
def needs_kernels():
    if not isa.supported():
        pytest.skip("there are no kernels for this processor")


@pytest.fixture(params=["avx512-bf16", "avx512-vnni", "avx-vnni", "avx2"], scope="module")
def each_isa(request):
    if request.param not in isa.supported():
        pytest.skip(f"this processor lacks {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REALIZAR_ISA", request.param)
        yield request.param
