"""The Kalman filter on the page about `scan`, against statsmodels."""

import numpy as np
import pytest

from tests.test_docs import ROOT, code_of


@pytest.mark.slow
def test_the_likelihood_and_the_fitted_variances_are_those_of_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    page = {}
    exec(code_of(ROOT / "docs/scan.md"), page)
    flow = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
    assert (page["flow"] == flow).all()

    model = sm.tsa.UnobservedComponents(flow, "local level", use_exact_diffuse=True)
    for variances in ([15099, 1469.1], [900, 20000]):
        ours = -page["loss"](np.log(variances)).item() - np.log(2 * np.pi) / 2
        assert ours == pytest.approx(model.loglike(variances), rel=1e-12)
    fitted = model.fit(method="nm", maxiter=2000, xtol=1e-8, ftol=1e-12, disp=False).params
    np.testing.assert_allclose(np.exp(page["best"].x), fitted, rtol=1e-4)
