import pytest

from realizar_jax.formats.files import map_file
from realizar_jax.formats.tensor import Tensor

SIZE = 2_500_001


@pytest.mark.parametrize("differing", [None, 0, 2**20, SIZE - 1])
def test_mapped_tensors_are_compared_to_the_last_byte(tmp_path, differing):
    content = bytearray(2 * SIZE) + b"\1"
    if differing is not None:
        content[SIZE + differing] = 1
    (tmp_path / "m").write_bytes(content)
    first, second = (Tensor("U8", (SIZE,), SIZE, offset, map_file(tmp_path / "m")) for offset in (0, SIZE))
    assert first.same_as(second) == (differing is None)
    assert not first.same_as(Tensor("I8", (SIZE,), SIZE, 0, first.file))
