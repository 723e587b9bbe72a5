"""One harness for every built-in op. An op without example arguments fails here."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from nnrnn.autograd import OPS, Tensor
from nnrnn.autograd.trees import leaves, map_leaves
from nnrnn.testing import gradcheck
from nnrnn.testing.examples import arguments_for

pytestmark = pytest.mark.parametrize("name", OPS)


def calls(name):
    @st.composite
    def call(draw):
        def choose(options):
            return options[draw(st.integers(0, len(options) - 1))]

        return arguments_for(name, choose, np.random.default_rng(draw(st.integers(0, 999))))

    return call()


def map_floats(function, args):
    def convert(leaf):
        is_array = isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind == "f"
        return function(np.asarray(leaf)) if is_array else leaf

    return map_leaves(convert, args)


@settings(max_examples=10)
@given(data=st.data())
def test_the_gradient_is_right(name, data):
    args, keywords = data.draw(calls(name))
    gradcheck(OPS[name], *args, **keywords)


@settings(max_examples=10)
@given(data=st.data(), dtype=st.sampled_from([np.float32, np.float64]))
def test_dtypes_are_kept_and_no_array_is_changed_or_shared(name, data, dtype):
    args, keywords = data.draw(calls(name))
    args = map_floats(lambda array: array.astype(dtype), args)
    lifted = map_floats(lambda array: Tensor(array, requires_grad=True), args)
    tensors = {key: leaf for key, leaf in enumerate(leaves(lifted)) if isinstance(leaf, Tensor)}

    results = leaves(OPS[name](*lifted, **keywords))
    upstream = [np.full(result.shape, 0.5, dtype) for result in results]
    for result, dy in zip(results, upstream, strict=True):
        result.backward(dy, retain_graph=True)

    reference = getattr(np, name, OPS[name])(*args, **keywords)  # NumPy's own, where it has one
    for result, expected in zip(results, leaves(reference), strict=True):
        assert result.dtype == dtype
        assert result.shape == np.shape(expected)
        np.testing.assert_allclose(result.data, expected, rtol=1e-4, atol=1e-6)
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.data, leaves(args)[key])
        assert (tensor.grad.dtype, tensor.grad.shape) == (dtype, tensor.shape)
    assert all((dy == 0.5).all() for dy in upstream)
    writable = [*upstream, *(a for t in tensors.values() for a in (t.data, t.grad))]
    for i, array in enumerate(writable):
        others = writable[:i] + [result.data for result in results]
        assert not any(np.shares_memory(array, other) for other in others)
