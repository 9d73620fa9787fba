import gguf
import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from realizar_jax.ops.experts import matmul_chosen
from tests.ops.calls import relative_error, routed

choices = st.integers(1, 9).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(0, n - 1), min_size=1)))


def each_token_alone(call):
    """The product with the matrices that `gguf` reads."""
    (stack,) = call.weights
    dense = gguf.quants.dequantize(stack.file_bytes(), gguf.GGMLQuantizationType[stack.type]).reshape(stack.shape)
    return np.stack([dense[expert] @ np.float64(x) for x, expert in zip(call.x[0], call.choice[0], strict=True)])


@settings(max_examples=4)
@given(choices, st.booleans())
@example((4, [0] * 5 + [1] * 5 + [2] * 5 + [3]), True)  # As many part-filled tiles as there can be.
@example((2, [1] * 600), False)
def test_each_token_meets_the_matrix_that_it_chose(case, packed):
    experts, choice = case
    call = routed(["Q8_0"], experts, 5, 32, [choice])
    stack = call.weights[0] if packed else call.weights[0].dequantize()
    assert relative_error(jax.jit(matmul_chosen)(call.x[0], stack, call.choice[0]), each_token_alone(call)) < 1e-6
