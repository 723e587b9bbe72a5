"""Every supported call on the tape, against NumPy's own values and against finite differences."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from nnrnn import Tensor, data_of
from nnrnn.autograd.tensor import NUMPY
from tests.autograd.calls import (
    ACROSS_ROWS,
    BY_ROW,
    TAPE_ONLY,
    arguments,
    flattened,
    function_of,
    scalar_loss,
)

ALL = [*BY_ROW, *ACROSS_ROWS, *TAPE_ONLY]
ARGUMENTS = arguments()
every_call = pytest.mark.parametrize("source", ALL)


def prepared(source):
    names, function = function_of(source)
    return function, [ARGUMENTS[name] for name in names]


def tensors(arrays):
    return [Tensor(array, requires_grad=array.dtype.kind in "fc") for array in arrays]


@every_call
def test_the_value_and_dtype_are_numpys(source):
    function, arrays = prepared(source)
    got, expected = flattened(function(*tensors(arrays))), flattened(function(*arrays))
    for result, reference in zip(got, expected, strict=True):
        assert_allclose(data_of(result), reference, rtol=1e-12, atol=1e-14, strict=True)


@every_call
def test_single_precision_is_kept_where_numpy_keeps_it(source):
    function, arrays = prepared(source)
    narrow = {"f": np.float32, "c": np.complex64}
    arrays = [array.astype(narrow.get(array.dtype.kind, array.dtype)) for array in arrays]
    results = zip(flattened(function(*tensors(arrays))), flattened(function(*arrays)), strict=True)
    for result, reference in results:
        assert_allclose(data_of(result), reference, rtol=1e-3, atol=1e-4, strict=True)


@every_call
def test_the_gradient_matches_finite_differences(source):
    function, arrays = prepared(source)
    leaves, rng = tensors(arrays), np.random.default_rng(1)
    loss = scalar_loss(function(*leaves))
    if getattr(loss, "requires_grad", False):
        loss.backward()
    for index, leaf in enumerate(leaves):
        for unit in {"f": [1], "c": [1, 1j]}.get(leaf.dtype.kind, []):
            step = 1e-6 * unit * rng.normal(size=leaf.shape)
            up, down = (
                scalar_loss(function(*arrays[:index], arrays[index] + h, *arrays[index + 1 :]))
                for h in (step, -step)
            )
            predicted = 0 if leaf.grad is None else np.vdot(leaf.grad, step).real
            assert_allclose(predicted, (up - down) / 2, rtol=1e-6, atol=1e-14 * (10 + abs(up)))


def test_the_table_has_every_call(monkeypatch):
    unused = {key for key in NUMPY if not isinstance(key, str) or "." in key}

    def noting(key, implementation):
        return lambda *args, **kwargs: unused.discard(key) or implementation(*args, **kwargs)

    for key in list(unused):
        monkeypatch.setitem(NUMPY, key, noting(key, NUMPY[key]))
    for function, arrays in map(prepared, ALL):
        function(*tensors(arrays))
    absent = {f"np.{name}" for name in ("matvec", "vecmat") if not hasattr(np, name)}
    assert unused <= {np.argmin, *absent}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("np.sum(x, out=np.empty(()))", "np.sum .* out="),
        ("np.sum(x, 0, None, np.empty((3, 4)))", "np.sum got 4 positional"),
        ("np.sum(x, where=i)", "where must be booleans"),
        ("np.sum(x[0], where=b)", "where must be booleans"),
        ("np.max(x, where=b)", "np.max needs initial="),
        ("np.add(x, 1, dtype=float)", "np.add .* dtype="),
        ("np.var(x, ddof=1, correction=1)", "ddof and correction"),
        ("np.var(x, dtype=int)", "dtype="),
        ("np.clip(x, 0, 1, where=b)", "np.clip .* where="),
        ("x.clip(0, min=1)", "a bound twice"),
        ("np.ravel(x, 'K')", "order='K'"),
        ("np.stack([x], dtype=int)", "np.stack .* dtype="),
        ("np.hstack([x], casting='no')", "np.hstack .* casting="),
        ("np.einsum('bij', x, dtype=float)", "np.einsum .* dtype="),
        ("np.pad(x, 1, 'mean')", "np.pad .* mode='mean'"),
        ("np.pad(x, 1, 'reflect', reflect_type='odd')", "np.pad .* reflect_type="),
        ("np.take(x, 0, mode='nearest')", "np.take .* 'nearest'"),
        ("np.nan_to_num(x, copy=False)", "np.nan_to_num .* copy="),
        ("np.select([b], [x, y])", "np.select needs one choice"),
        ("np.select([i], [x])", "np.select needs booleans"),
        ("np.diff(x, -1)", "np.diff"),
        ("np.diag(x)", "np.diag"),
        ("np.vsplit(x[0, 0], 2)", "np.vsplit"),
        ("np.cross(x, x)", "np.cross"),
        ("np.vecdot(x, x[..., :1])", "np.vecdot"),
        ("np.hypot(z, 1)", "np.hypot"),
        ("np.linalg.norm(x[0], 'nuc')", "np.linalg.norm .* ord='nuc'"),
        ("np.linalg.norm(x, 1)", "np.linalg.norm"),
        ("np.linalg.norm(x[0, 0], 'fro')", "'fro'"),
        ("np.linalg.eigh(s, 'X')", "UPLO"),
        ("np.convolve(x[0], [1, 2])", "np.convolve"),
        ("np.correlate(x[0, 0], [1], 'some')", "'some'"),
        ("np.gradient(x, 1, 2)", "2 spacings for 3 axes"),
        ("np.gradient(x, edge_order=2)", "edge_order"),
        ("np.gradient(x, [1, 2], axis=1)", "3 positions"),
        ("np.interp(x, [1, 2], [1])", "np.interp"),
        ("np.average(x, weights=[1, 2])", "np.average"),
        ("np.cov(x)", "np.cov"),
        ("np.cov(x[0], aweights=[1])", "aweights"),
        ("windows(x, 5, -1)", "window shape"),
        ("np.logaddexp.accumulate(x)", "np.logaddexp.accumulate"),
        ("special.gamma(x)", "scipy.special.gamma "),
    ],
)
def test_anything_else_is_refused_by_name(source, words):
    function, arrays = prepared(source)
    with pytest.raises((TypeError, ValueError), match=words):
        function(*tensors(arrays))


def test_a_spectral_norm_that_needs_no_gradient_is_numpys():
    matrix = ARGUMENTS["a"][0]
    assert np.linalg.norm(Tensor(matrix), 2) == np.linalg.norm(matrix, 2)


def test_a_list_may_hold_tensors():
    x = Tensor([2.0, 3.0], requires_grad=True)
    np.hstack([x, [x[0], 1.0]]).prod().backward()
    assert_array_equal(x.grad, [12, 4])


def test_an_ill_conditioned_system_is_solved_with_a_small_residual():
    hilbert = 1 / (1 + np.add.outer(np.arange(10), np.arange(10)))
    b = hilbert.sum(axis=1)
    assert abs(hilbert @ np.linalg.solve(Tensor(hilbert), b).data - b).max() < 1e-14


def test_whole_powers_have_whole_logarithms():
    assert np.log10(Tensor([1000.0, 1e15])).data.tolist() == [3, 15]
    assert special.gammaln(Tensor([1.0, 2.0])).data.tolist() == [0, 0]


@pytest.mark.slow
def test_importing_the_package_does_not_import_scipy():
    code = "import sys, nnrnn; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
