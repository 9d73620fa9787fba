import ctypes
import tracemalloc

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors import safe_open

from benchmarks import llamacpp
from realizar_jax.errors import InputError
from realizar_jax.weights.quantizers import QUANTIZED_TYPES, quantize_rows

SEARCHED = ("Q4_K", "Q5_K", "Q6_K")
ROUNDED = tuple(name for name in QUANTIZED_TYPES if name not in SEARCHED)
LEVELS = {"Q4_K": 16, "Q5_K": 32, "Q6_K": 64}


def normal(shape=(256, 256)):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def awkward_matrices():
    rng, shape = np.random.default_rng(1), (256, 256)
    matrices = {
        "normal": normal(),
        "uniform": rng.uniform(-1, 1, shape),
        "heavy-tailed": rng.standard_t(3, shape),
        "cauchy": rng.standard_cauchy(shape) / 100,
        "sparse": np.where(rng.random(shape) < 0.05, normal(), 0),
        "zero": np.zeros(shape),
        "positive": np.abs(normal()),
        "negative": -np.abs(normal()),
        "far above zero": normal() + 10,
        "far below zero": normal() - 10,
        "small": normal() * 1e-4,
        "tiny": normal() * 1e-6,
        "vanishing": normal() * 1e-30,
    }
    return {name: values.astype(np.float32) for name, values in matrices.items()}


def constant_rows():
    return np.repeat(normal((256, 1)), 256, axis=1)


def by_gguf(type_name, values):
    return gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[type_name]).view(np.uint8)


def decoded(type_name, raw):
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[type_name])


def squared_error(quantize, type_name, values):
    return np.sum((decoded(type_name, quantize(type_name, values)).astype(np.float64) - values) ** 2)


@pytest.mark.parametrize("type_name", ROUNDED)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_simple_types_equal_gguf_over_several_slices(type_name, dtype):
    values = normal((301, 544)).astype(dtype)
    np.testing.assert_array_equal(quantize_rows(type_name, values), by_gguf(type_name, values))


@pytest.mark.parametrize("type_name", ROUNDED)
def test_simple_types_equal_gguf_on_awkward_blocks(type_name):
    halves = np.arange(-127, 129, dtype=np.float32).reshape(8, 32) - 0.5
    halves[:, 0] = 127
    ties = np.random.default_rng(2).integers(-16, 17, (64, 32)).astype(np.float32)
    for values in (*awkward_matrices().values(), constant_rows(), halves, np.nextafter(halves, 0 * halves), ties):
        np.testing.assert_array_equal(quantize_rows(type_name, values), by_gguf(type_name, values))


@pytest.mark.parametrize("type_name", SEARCHED)
@given(
    values=arrays(np.float32, (2, 256), elements=st.floats(-1, 1, width=32)),
    exponent=st.integers(-40, 20),
)
def test_no_weight_is_far_from_its_value(type_name, values, exponent):
    values = np.ldexp(values, exponent)
    error = np.abs(decoded(type_name, quantize_rows(type_name, values)) - values)
    step = 2 * np.abs(values).max(1, keepdims=True) / (LEVELS[type_name] - 1)
    assert (error <= 1.5 * step + 2**-24).all()


@pytest.mark.parametrize("type_name", SEARCHED)
def test_the_search_beats_rounding_to_an_even_grid(type_name):
    values = normal((301, 512))
    if type_name == "Q6_K":
        steps = np.abs(values).reshape(-1, 16).max(1) / 32
    else:
        steps = np.ptp(values.reshape(-1, 32), axis=1) / (LEVELS[type_name] - 1)
    assert squared_error(quantize_rows, type_name, values) / values.size < 0.92 * np.mean(steps**2) / 12


@pytest.mark.parametrize("type_name", SEARCHED)
def test_constant_blocks_keep_the_precision_of_float16(type_name):
    values = np.repeat(np.float32([0, 1, -1, 3.3, -0.7, 1000, -12345])[:, None], 256, axis=1)
    np.testing.assert_allclose(decoded(type_name, quantize_rows(type_name, values)), values, rtol=2**-11)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_a_row_does_not_depend_on_its_neighbours_or_on_memory_order(type_name):
    values = normal((768, 200)).T
    values.flags.writeable = False
    whole = quantize_rows(type_name, values)
    np.testing.assert_array_equal(whole[85:172], quantize_rows(type_name, values[85:172].copy()))
    assert quantize_rows(type_name, values[:0]).shape == (0, whole.shape[1])


def test_the_search_is_the_same_with_64_bit_jax():
    values = normal((2, 256))
    with jax.enable_x64():
        wide = quantize_rows("Q4_K", values)
    np.testing.assert_array_equal(wide, quantize_rows("Q4_K", values))


@pytest.mark.parametrize("type_name", ["Q5_0", "Q6_K", "F32"])
def test_temporaries_are_small(type_name):
    values = np.ones((2048, 2048), np.float16).T
    quantize_rows(type_name, values[:1])
    tracemalloc.start()
    raw = quantize_rows(type_name, values)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - raw.nbytes < 2**21


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_refused(type_name, bad):
    values = normal((300, 256))
    values[-1, 77] = bad
    with pytest.raises(InputError, match="NaN or infinity"):
        quantize_rows(type_name, values)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type_name", [name for name in QUANTIZED_TYPES if name != "F32"])
def test_overflow_is_refused(type_name):
    sizes = [3.4e38] if type_name == "BF16" else [3e8, 1e10, 1e13, 1e16, 1e20, 1e30, 3.4e38]
    for size in sizes:
        for where in (np.s_[0, 77], np.s_[0]):
            for sign in (1, -1):
                values = normal((2, 256))
                values[where] = sign * size
                with pytest.raises(InputError, match=f"too large for {type_name}"):
                    quantize_rows(type_name, values)


@pytest.mark.parametrize(("type_name", "columns", "message"), [("Q4_K", 288, "multiple of 256"), ("Q2_K", 256, "Q8_0")])
def test_impossible_requests_are_refused(type_name, columns, message):
    with pytest.raises(InputError, match=message):
        quantize_rows(type_name, normal((8, columns)))


@pytest.fixture(scope="module")
def by_ggml():
    chunk = ctypes.CDLL(next(llamacpp.tool("llama-quantize").parent.glob("libggml-base.*"))).ggml_quantize_chunk
    chunk.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]

    def quantize(type_name, values):
        kind = gguf.GGMLQuantizationType[type_name]
        raw = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        chunk(kind, values.ctypes.data, raw.ctypes.data, 0, *values.shape, None)
        return raw

    return quantize


@pytest.fixture(scope="module")
def real_matrices(smollm2):
    gpt2 = safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "pt")
    smol = safe_open(smollm2 / "model.safetensors", "pt")
    tensors = {name: gpt2.get_tensor(name).T for name in ("h.0.attn.c_attn.weight", "h.2.mlp.c_proj.weight")}
    tensors["wte.weight"] = gpt2.get_slice("wte.weight")[:256]
    for name in ("model.layers.0.mlp.down_proj.weight", "model.layers.11.mlp.down_proj.weight"):
        tensors[name] = smol.get_tensor(name)
    return {name: tensor[:256].float().contiguous().numpy() for name, tensor in tensors.items()}


@pytest.mark.llamacpp
@pytest.mark.parametrize("type_name", ROUNDED)
def test_simple_types_equal_ggml(type_name, by_ggml, real_matrices):
    for values in real_matrices.values():
        np.testing.assert_array_equal(quantize_rows(type_name, values), by_ggml(type_name, values))


@pytest.mark.llamacpp
@pytest.mark.parametrize("type_name", SEARCHED)
def test_the_search_loses_no_more_than_ggml(type_name, by_ggml, real_matrices):
    for name, values in (real_matrices | awkward_matrices() | {"constant": constant_rows()}).items():
        assert squared_error(quantize_rows, type_name, values) <= squared_error(by_ggml, type_name, values), name
