from dataclasses import replace

import pytest

from benchmarks import generation
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.saving import write
from realizar_jax.loading.synthetic import random_weights


@pytest.mark.llamacpp
def test_batches_are_timed_beside_llama_batched_bench(tmp_path):
    path = write(random_weights(replace(PRESETS["tiny"], layers=1), "Q8_0"), tmp_path / "m.gguf")
    rows = generation.batches(path, rounds=1)
    assert [row["Case"] for row in rows] == [f"Total decode of {count}, tokens/s" for count in (4, 8, 32)]
    for row in rows:
        assert float(row["Ratio"]) == pytest.approx(float(row["Ours"]) / float(row["Its figure"]), abs=0.011)
