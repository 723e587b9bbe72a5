"""A sampler from outside calls a jitted gradient, from threads of its own."""

import numpy as np
import pytest

import nnrnn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]


def test_nutpie_finds_the_known_posterior_of_an_autoregression():
    nutpie = pytest.importorskip("nutpie")
    from nutpie.compiled_pyfunc import from_pyfunc

    series = np.zeros((1, 200))
    for t, shock in enumerate(np.random.default_rng(0).normal(size=199)):
        series[0, t + 1] = 0.6 * series[0, t] + shock

    def log_density(point):
        def step(x, previous, slope):
            return -((x - slope * previous) ** 2) / 2, x

        return nnrnn.scan(step, series, np.zeros(1), weights={"slope": point[0]})[0].sum()

    fast = nnrnn.jit(nnrnn.value_and_grad(log_density))
    model = from_pyfunc(
        1, lambda: fast, lambda *_: lambda x: {"slope": x}, [np.dtype(float)], [(1,)], ["slope"]
    )
    draws = nutpie.sample(model, chains=2, seed=0, progress_bar=False).posterior["slope"].values

    # With a flat prior and noise of variance 1, the posterior is normal about least squares.
    before, after = series[0, :-1], series[0, 1:]
    spread = (before @ before) ** -0.5
    assert draws.mean() == pytest.approx(before @ after / (before @ before), abs=0.2 * spread)
    assert draws.std() == pytest.approx(spread, rel=0.15)
