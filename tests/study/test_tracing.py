import numpy as np
import pytest

import realizar_jax as rj

RNG = np.random.default_rng(0)
ROWS = [RNG.integers(3, 96, length).tolist() for length in (9, 4)]


def assert_describes(statistics, values):
    finite = values[np.isfinite(values)].astype(np.float64)
    expected = [finite.min(), finite.max(), finite.mean(), finite.std()]
    np.testing.assert_allclose(statistics[:4], expected, rtol=1e-4, atol=1e-6 * finite.std())
    assert statistics[4:] == (np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum(), values.size)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "rows", "sites"), [("mixtral", ROWS, "*"), ("llama", [ROWS[0] * 60], "*.1.*")])
def test_statistics_are_numpys_of_the_real_tokens(twins, variant, rows, sites):
    model = twins(variant)[0].with_edits(rj.edits.scale("layers.0.output", 3.0, positions=-1))
    found, alone = (
        rj.trace(model, rows, sites=sites),
        [rj.forward(model, [row], capture=sites).captured for row in rows],
    )
    assert list(found) == rj.sites(model, sites) and found.first_non_finite is None
    for name, statistics in found.items():
        assert_describes(statistics, np.concatenate([np.ravel(each[name]) for each in alone]))


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_the_first_site_and_token_that_are_not_finite_are_named(twins, value):
    model, site = twins("llama")[0], "layers.1.attention.v"
    values = np.full((2, 1, 2, 8), 1e25, np.float32)
    values[1, 0, 0, 3] = value
    edit = rj.edits.replace(site, values, positions=slice(2, None))
    found = rj.trace(model, ROWS, edits=edit)
    assert found.first_non_finite == (site, 1, 2)
    mask = np.arange(9) < [[9], [4]]
    whole = rj.forward(model, [ROWS[0], (ROWS[1] * 3)[:9]], mask=mask, edits=edit, capture=site).captured[site]
    assert_describes(found[site], np.asarray(whole)[mask])
    assert f"{site}, row 1, position 2" in repr(found) and "<img" in found._repr_html_()
    assert found.to_frame().loc[site, "nan" if np.isnan(value) else "inf"] == 2


@pytest.mark.parametrize(("tokens", "cause"), [("text", "integer token ids"), ([], "empty"), ([96], "vocabulary")])
def test_bad_tokens_are_refused(twins, tokens, cause):
    with pytest.raises(rj.InputError, match=cause):
        rj.trace(twins("llama")[0], tokens)
