import copy
import math
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnrnn
from nnrnn import Tensor

VALUES = np.array([[0.5, 2.0], [3.0, 1.5]])


@pytest.fixture
def t():
    return Tensor(VALUES, requires_grad=True)


def test_a_tensor_copies_its_data_into_native_order():
    source = np.arange(4.0).astype(">f8")[::2]
    source.setflags(write=False)
    tensor = Tensor(source)
    tensor.data += 1
    assert tensor.dtype == np.dtype(float)
    assert_array_equal([source, tensor.data], [[0, 2], [1, 3]])


def test_integers_become_floats_only_if_they_need_a_gradient():
    assert Tensor([1, 2]).dtype.kind == "i"
    assert Tensor([1, 2], requires_grad=True).dtype == np.float64
    with pytest.raises(TypeError, match="holds numbers"):
        Tensor(["1"])


@pytest.mark.parametrize(
    "other",
    [2, 2.0, np.float64(2), np.int64(2), np.array([1, 2]), np.ones(2, bool), [1.0, 2.0], VALUES],
    ids=repr,
)
@pytest.mark.parametrize(
    "combine",
    [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, np.maximum],
)
def test_dtypes_follow_numpys_promotion(combine, other):
    x = Tensor(VALUES.astype(np.float32), requires_grad=True)
    left, right = combine(x, other), combine(other, x)
    (left + right).mean().backward()
    assert_array_equal(left.data, combine(x.data, other), strict=True)
    assert (right.dtype, x.grad.dtype) == (left.dtype, np.float32)


def test_tensors_of_two_precisions_each_get_a_gradient_of_their_own(t):
    narrow = Tensor(np.float32(2), requires_grad=True)
    product = narrow * t
    product.astype(np.float32).sum().backward()
    assert (product.dtype, narrow.grad.dtype, t.grad.dtype) == (np.float64, np.float32, np.float64)
    assert not t.astype(int).requires_grad


LOSSY = {
    "asarray": np.asarray,
    "array of tensors": lambda t: np.array([t, t]),
    "sum of a list": lambda t: np.sum([t, t]),
    "list operand": lambda t: t * [t[0, 0], t[0, 1]],
    "tuple operand": lambda t: t * (t[0, 0], t[0, 1]),
    "constructor": Tensor,
    "unknown ufunc": np.spacing,
    "unknown function": np.median,
    "several results": np.linalg.svd,
    "ufunc method": np.subtract.reduce,
    "ufunc keyword": lambda t: np.exp(t, dtype=np.float32),
    "keyword argument": lambda t: np.percentile(VALUES, q=t),
    "out": lambda t: np.add(t, 1, out=np.zeros((2, 2))),
    "into an array": lambda t: operator.iadd(np.zeros((2, 2)), t),
    "slice assignment": lambda t: operator.setitem(np.zeros((2, 2)), ..., t),
    "copyto": lambda t: np.copyto(np.zeros((2, 2)), t),
    "array method": VALUES.dot,
    "another norm": lambda t: np.linalg.norm(t, 2),
}


@pytest.mark.parametrize("call", LOSSY.values(), ids=LOSSY)
def test_a_call_that_would_drop_the_graph_raises(call, t):
    with pytest.raises(TypeError, match=r"gradient|derivative"):
        call(t)


def test_no_numpy_ufunc_returns_floats_without_a_graph(t):
    recorded = 0
    for ufunc in {value for value in vars(np).values() if isinstance(value, np.ufunc)}:
        try:
            with np.errstate(all="ignore"):
                result = ufunc(*[t] * ufunc.nin)
                result = result[0] if ufunc is np.divmod else result
        except TypeError:
            continue
        assert result.requires_grad if isinstance(result, Tensor) else result.dtype.kind in "biu"
        recorded += isinstance(result, Tensor)
    assert recorded > 15


def test_any_numpy_call_works_when_no_gradient_is_at_stake(t):
    assert_array_equal(np.median(t.detach()), np.median(VALUES))
    with nnrnn.no_grad():
        assert np.linalg.norm(t, 2) == np.linalg.norm(VALUES, 2)
        assert_array_equal(np.spacing(t), np.spacing(VALUES))
        assert_array_equal(np.asarray(t), VALUES)


@pytest.mark.parametrize(
    "call",
    [
        *(np.argmax, np.argmin, np.argsort, np.isnan, np.nonzero, np.shape, np.zeros_like, len),
        *(lambda x: np.ones_like(a=x), lambda x: x.argmax(axis=1), lambda x: np.allclose(x, 1)),
        *(lambda x: x > 1.5, lambda x: x >= 1.5, lambda x: x < 1.5, lambda x: x <= 1.5),
        *(lambda x: x == x.T, lambda x: x != x.T, lambda x: np.ones(2) < x),
    ],
)
def test_calls_that_carry_no_gradient_give_what_numpy_gives(call, t):
    result = call(t)
    assert type(result) is type(call(VALUES))
    assert_array_equal(result, call(VALUES))


@pytest.mark.parametrize(
    "call",
    [
        *(np.square, np.reciprocal, np.ravel, np.var, np.std, abs, operator.neg),
        lambda x: x.var(axis=-1, keepdims=True),
        lambda x: x.std(0, ddof=1),
        lambda x: x.dot(x[0]) + np.dot(2, x),
        lambda x: np.hstack([x, x * x]) + np.hstack([x[0], x[1]]),
        lambda x: np.expand_dims(x, 1).transpose(2, 0, 1).squeeze(),
        lambda x: x.reshape(1, 4).swapaxes(0, 1).transpose((1, 0)),
        lambda x: x.clip(1, 2.5).max(axis=0) - x.min(),
        lambda x: np.stack(list(x)[::-1]),
        lambda x: x[x > 1],
        lambda x: VALUES @ x,
    ],
)
def test_numpy_spellings_have_numpys_value_and_its_slope(call, t):
    direction = np.array([[1.0, -2.0], [0.5, 3.0]])
    result = call(t)
    (result * result).sum().backward()
    above, below = (np.sum(call(VALUES + step * direction) ** 2) for step in (1e-6, -1e-6))
    assert_allclose(result.data, call(VALUES), strict=True)
    assert_allclose(np.sum(t.grad * direction), (above - below) / 2e-6, rtol=1e-6)


def test_ops_give_plain_arrays_for_plain_arrays():
    assert type(nnrnn.sigmoid(VALUES)) is type(nnrnn.softmax([1.0, 2.0])) is np.ndarray


@pytest.mark.parametrize("kind", [np.matrix, np.ma.MaskedArray])
def test_an_array_subclass_is_an_ordinary_operand(kind, t):
    product = t * VALUES.view(kind)
    assert type(product.data) is np.ndarray
    assert_array_equal(product.data, VALUES * VALUES)


@pytest.mark.slow
def test_pandas_objects_are_ordinary_operands_and_indices(t):
    pd = pytest.importorskip("pandas")
    frame, index = pd.DataFrame(VALUES), pd.Series([0, 0])
    loss = (t * frame + frame * t).sum() + t[index].sum()
    frame.iloc[:], index.iloc[:] = 0, 1
    loss.backward()
    assert_array_equal(t.grad, 2 * VALUES + [[2], [0]])


def test_augmented_assignment_rebinds_a_result_or_a_constant(t):
    start = total = Tensor(0.0)
    total += t.sum()
    total *= 2
    total.backward()
    assert start.item() == 0
    assert (t.grad == 2).all()


@pytest.mark.parametrize("trained", [True, False])
def test_a_parameter_is_updated_in_place_only_under_no_grad(trained):
    before = parameter = nnrnn.Parameter([1.0], requires_grad=trained)
    with pytest.raises(RuntimeError, match=r"p\.data -= step"):
        parameter -= 1
    with nnrnn.no_grad():
        parameter -= Tensor([3.0])
    assert parameter is before
    assert parameter.item() == -2


def test_a_scalar_converts_and_prints_like_a_number():
    loss = Tensor(1.25, requires_grad=True) * 2
    assert (loss.item(), int(loss), bool(loss)) == (2.5, 2, True)
    assert f"{loss:.2f}" == "2.50"
    assert f"{loss}" == "Tensor(2.5, float64, requires_grad=True)"


def test_equal_tensors_are_different_keys():
    assert len({Tensor(1.0), Tensor(1.0)}) == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_values_and_gradient_and_leaves_the_graph(clone, t):
    result = 2 * t
    result.sum().backward()
    same, flat = clone((t, result))
    assert same.requires_grad and not flat.requires_grad and flat.node is None
    assert_array_equal([same.data, same.grad, flat.data], [t.data, t.grad, result.data])
    assert not np.shares_memory(same.data, t.data)


def test_detach_keeps_the_structure_around_the_tensors(t):
    state = nnrnn.detach({"a": [(2 * t, None)], "b": 3})
    assert state["b"] == 3 and state["a"][0][1] is None
    assert not state["a"][0][0].requires_grad
    assert_array_equal(state["a"][0][0], 2 * VALUES)


@pytest.mark.parametrize("through", [lambda x: x, lambda x: 2 * x], ids=["leaf", "result"])
@pytest.mark.parametrize(
    "convert",
    [float, complex, math.exp, np.float64, lambda t: np.zeros(2).__setitem__(0, t)],
)
def test_a_live_graph_is_not_dropped_by_a_conversion_to_a_number(convert, through):
    t = through(Tensor(0.5, requires_grad=True))
    with pytest.raises((TypeError, ValueError)) as caught:  # NumPy adds an error of its own
        convert(t)
    assert "np.stack" in str(caught.value.__cause__ or caught.value)
    with nnrnn.no_grad():
        convert(t)


def test_a_loss_is_a_number_after_backward_and_can_always_be_formatted():
    loss = Tensor(0.5, requires_grad=True) * 3
    assert f"{loss:.2f}" == "1.50"
    loss.backward()
    assert float(loss) == 1.5


@pytest.mark.parametrize("through", [lambda x: x, lambda x: 1 * x], ids=["leaf", "result"])
@pytest.mark.parametrize(
    "write",
    [
        lambda t: np.copyto(t, 0),
        lambda t: np.copyto(dst=t, src=0),
        lambda t: np.add.at(t, 0, 5),
        lambda t: np.put(t, 0, 5),
        lambda t: np.putmask(t, t > 0, 5),
        lambda t: np.place(t, t > 0, 5),
        lambda t: np.fill_diagonal(t, 5),
        lambda t: np.put_along_axis(t, np.zeros((2, 1), int), 5, 1),
        lambda t: np.exp(np.ones((2, 2)), out=t),
        lambda t: np.exp(np.ones((2, 2)), t),
        lambda t: np.cumsum(np.ones((2, 2)), 0, None, t),
        lambda t: np.dot(np.ones((2, 2)), np.ones((2, 2)), out=t),
        lambda t: np.matmul(np.ones((2, 2)), np.ones((2, 2)), out=t),
        lambda t: np.median(t, overwrite_input=True),
    ],
)
def test_nothing_is_written_into_a_tensor_that_needs_a_gradient(write, through):
    t = through(Tensor([[4.0, 3.0], [2.0, 1.0]], requires_grad=True))
    with pytest.raises((TypeError, ValueError)):
        write(t)
    assert t.data.tolist() == [[4, 3], [2, 1]]


@pytest.mark.parametrize(
    "write", [np.copyto, lambda a, t: np.add.at(a, [0, 1], t), lambda a, t: np.exp(t, out=a)]
)
def test_a_tensor_that_needs_a_gradient_is_not_written_into_an_array(write):
    array, t = np.zeros(2), Tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(TypeError, match="needs a gradient"):
        write(array, t)
    assert not array.any()


def test_under_no_grad_a_leaf_can_be_written_to_but_a_result_cannot():
    w = Tensor([1.0, 2.0], requires_grad=True)
    y = np.exp(w)
    with nnrnn.no_grad():
        np.copyto(w, 0)
        with pytest.raises(TypeError, match="nothing was written"):
            np.add.at(y, 0, 5)
    assert (w.data.tolist(), y.data[0]) == ([0, 0], np.e)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda t: np.median(t, axis=0), "np.median has no derivative, and"),
        (np.logaddexp.accumulate, "np.logaddexp.accumulate has"),
        (lambda t: pytest.importorskip("scipy.special").i0(t), "scipy.special.i0 has"),
        (lambda t: np.linalg.qr(t[None]), "np.linalg.qr has"),
        (lambda t: np.exp(t, dtype=np.float32), "np.exp has no derivative when called with dtype="),
    ],
)
def test_a_call_is_refused_under_the_name_that_was_written(call, name):
    with pytest.raises(TypeError, match=f"^{name}"):
        call(Tensor([1.0, 2.0], requires_grad=True))


@pytest.mark.slow
def test_complex_gradients_follow_pytorch():
    torch = pytest.importorskip("torch")
    values, seed = np.array([1 + 2j, -0.5j]), np.array([2 - 1j, 1j])

    def gradients(xp, tensor, grad):
        z, r = tensor(values, requires_grad=True), tensor(values.imag, requires_grad=True)
        y = xp.exp(z * r) / z
        y.backward(tensor(seed), retain_graph=True)
        (dz,) = grad((abs(y) ** 3 + y.imag).sum(), [z], create_graph=True)
        return z.grad, r.grad, dz.data, *grad((abs(dz) + dz.imag).sum(), [z, r])

    theirs = gradients(torch, torch.tensor, torch.autograd.grad)
    for ours, expected in zip(gradients(np, Tensor, nnrnn.grad), theirs, strict=True):
        np.testing.assert_allclose(ours, expected.resolve_conj().numpy(), 1e-12)

    def function(z):
        return z.conj() * z**2 + abs(z)

    expected = (function(values + 1e-6 * seed) - function(values - 1e-6 * seed)) / 2e-6
    np.testing.assert_allclose(nnrnn.jvp(function, (values,), (seed,))[1], expected, 1e-8)


def test_a_python_number_keeps_the_precision_of_a_complex_result():
    z, r = Tensor(np.complex64([3 + 4j])), Tensor(np.float32([1]))
    assert (abs(z).dtype, abs(z).item()) == (np.float32, 5)
    assert (z * 2.0).dtype == (r * 1j).dtype == np.complex64


def test_a_fill_value_gets_its_gradient():
    fill = Tensor(2.0, requires_grad=True)
    np.full_like(Tensor(np.zeros(3)), fill).sum().backward()
    assert fill.grad == 3


@pytest.mark.slow
def test_detach_refuses_pytorchs_tensors_with_a_way_out():
    torch = pytest.importorskip("torch")
    state = (2 * torch.ones(2, requires_grad=True),)
    with pytest.raises(TypeError, match=r"state\[0\] is another library's"):
        nnrnn.detach(state)
    (cut,) = nnrnn.in_torch(nnrnn.detach)(state)
    assert cut.tolist() == [2, 2] and not cut.requires_grad


@pytest.mark.slow
def test_a_call_that_converts_its_argument_is_told_what_works():
    from scipy.signal import lfilter

    x = Tensor(np.ones(3), requires_grad=True)
    with pytest.raises(TypeError, match=r"nnrnn\.scan for a recurrence"):
        lfilter([1.0], [1.0, -0.5], x)
    y, _ = nnrnn.scan(lambda x, s: (x + s / 2,) * 2, x[None], np.zeros(1))
    assert_allclose(y.data[0], lfilter([1.0], [1.0, -0.5], x.data))
