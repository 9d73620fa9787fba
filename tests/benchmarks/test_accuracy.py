import math

import numpy as np
import pytest

from benchmarks.accuracy import mean_kl


def test_mean_kl_is_from_the_reference_and_averages_the_positions():
    reference, logits = np.log([[[0.5, 0.5], [0.9, 0.1]]]), 3 + np.log([[[0.25, 0.75], [0.9, 0.1]]])
    assert mean_kl(reference, logits) == pytest.approx((0.5 * math.log(2) + 0.5 * math.log(2 / 3)) / 2)
