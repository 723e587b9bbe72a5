"""A jitted function gives what the plain one gives, or refuses by name."""

import copy
import pickle
import random
import threading

import numpy as np
import pytest
from scipy import special
from scipy.optimize import minimize

import nnrnn
from nnrnn import CompileError, Tensor, jit, value_and_grad
from nnrnn.autograd.trees import leaves, structure

rng = np.random.default_rng(0)


def assert_same(got, expected, tolerance=1e-9):
    assert structure(got) == structure(expected)
    for a, b in zip(leaves(got), leaves(expected), strict=True):
        assert isinstance(a, Tensor) == isinstance(b, Tensor)
        assert nnrnn.autograd.needs_grad(a) == nnrnn.autograd.needs_grad(b)
        a, b = np.asarray(nnrnn.data_of(a)), np.asarray(nnrnn.data_of(b))
        np.testing.assert_allclose(a, b, tolerance, tolerance, strict=True)


def counted(function):
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def smooth(x, level, rate):
    return (x - level) ** 2, level + rate * (x - level)


def forecast_error(point, xs, **sequence_arguments):
    weights = {"rate": nnrnn.sigmoid(point[0])}
    start = point[1] * np.ones(len(xs))
    return nnrnn.scan(smooth, xs, start, weights=weights, **sequence_arguments)[0].mean()


def test_scipy_fits_a_model_with_one_run_of_the_function():
    xs, loss = rng.normal(size=(2, 40)).cumsum(axis=1), counted(forecast_error)
    fast = minimize(jit(value_and_grad(loss)), np.zeros(2), (xs,), jac=True)
    assert loss.calls == 1 and fast.success
    plain = minimize(value_and_grad(loss), np.zeros(2), (xs,), jac=True)
    np.testing.assert_allclose(fast.x, plain.x, 1e-6)


SEQUENCE_ARGUMENTS = {
    "lengths": lambda: {"lengths": rng.integers(0, 7, 3).tolist()},
    "mask": lambda: {"mask": rng.random((3, 6)) < 0.7, "truncate": 2},
    "reset": lambda: {"reset": rng.random((3, 6)) < 0.3, "reset_to": np.ones(3), "reverse": True},
    "recompute": lambda: {"recompute": 2},
}


@pytest.mark.parametrize("kind", SEQUENCE_ARGUMENTS)
def test_each_call_reads_its_own_sequence_arguments(kind):
    loss = counted(forecast_error)
    fast = jit(value_and_grad(loss))
    for _ in range(4):
        args, kwargs = (rng.normal(size=2), rng.normal(size=(3, 6))), SEQUENCE_ARGUMENTS[kind]()
        assert_same(fast(*args, **kwargs), value_and_grad(forecast_error)(*args, **kwargs))
    assert loss.calls == 1


def test_another_shape_dtype_form_or_setting_is_traced_anew():
    def function(x, power=1, **more):
        return {"y": sum(leaves(x)) ** power * more.get("gain", 1.0), "n": len(more)}

    fast = jit(function)
    calls = [np.ones(2), np.full(3, 2.0), np.ones(2, "f"), (np.ones(2), 3.0), {"a": np.arange(2)}]
    for x in calls * 2:
        for keywords in ({}, {"power": 2}, {"power": True}, {"gain": 0.5}, {"gain": 2.0}):
            assert_same(fast(x, **keywords), function(x, **keywords))


def test_a_python_float_changes_freely_and_widens_nothing():
    def function(xs, rate):
        return nnrnn.scan(smooth, xs, xs[:, 0], weights={"rate": rate / 2})[0] * -rate

    fast, xs = jit(wrapped := counted(function)), rng.normal(size=(2, 4)).astype("f")
    for rate in (0.5, 0.25):
        assert_same(fast(xs, rate), function(xs, rate), 1e-6)
    assert wrapped.calls == 1
    assert_same(jit(value_and_grad(lambda x: 1 / x))(2.0), (0.5, -0.25))


def tagger():
    body = nnrnn.LSTM(4, 3, num_layers=2, bidirectional=True, dropout=0.3)
    return nnrnn.Network(
        nnrnn.Stack(nnrnn.Embedding(9, 4), body), nnrnn.Linear(6, 5), readout="every_step"
    ).astype(np.float64)


@pytest.mark.parametrize("whole", ["model", "loss"])
def test_training_follows_the_plain_path_step_for_step(whole):
    def train(model, wrap):
        def loss(ids, labels, lengths):
            return nnrnn.cross_entropy(call(ids, lengths=lengths), labels, lengths=lengths)

        call, loss = (wrap(model), loss) if whole == "model" else (model, wrap(loss))
        optimizer, data, losses = nnrnn.optim.Adam(model.parameters()), np.random.default_rng(1), []
        with nnrnn.seeded(0):
            for step in range(6):
                model.train(step != 3)
                ids, labels = data.integers(0, 5, (2, 3, 4 + step // 5))
                losses.append(loss(ids, labels, data.integers(1, 5, 3)))
                losses[-1].backward()
                optimizer.step()
        return losses, model.state_dict()

    model = tagger()
    assert_same(train(copy.deepcopy(model), jit), train(model, lambda function: function))


def test_it_reads_the_data_of_any_tensor_and_sees_it_frozen_or_converted():
    layer, gain = nnrnn.Linear(2, 2), Tensor(2.0)

    def function(x):
        return layer(x) * np.exp(gain) + layer.bias.data * (gain > 2)

    fast, x = jit(function), np.ones((1, 2), "f")
    for change in (lambda: gain.data.fill(3), layer.freeze, lambda: layer.astype(float), list):
        assert_same(fast(x), function(x))
        change()


def test_a_streaming_layer_takes_back_its_own_state():
    layer = nnrnn.Stack(nnrnn.Recurrent(nnrnn.GRUCell(2, 3))).astype(np.float64)
    fast, xs, state = jit(layer), rng.normal(size=(1, 4, 2)), None
    with nnrnn.no_grad():
        for t in range(4):
            _, state = fast(xs[:, t : t + 1], state)
        assert_same(state, layer(xs)[1])


def test_a_later_call_changes_no_earlier_result_and_no_earlier_gradient():
    fast = jit(lambda x: (*value_and_grad(lambda p: (p[0] + p[1]).sum())((x, x)), np.zeros(2)))
    x = np.ones(2)
    first = fast(x)
    for array in leaves(first[1:]):
        array += 1
    assert_same(first[1:], ((np.full(2, 2.0),) * 2, np.ones(2)))
    assert_same(fast(x)[1:], ((np.ones(2),) * 2, np.zeros(2)))

    w = Tensor(np.ones(2), requires_grad=True)
    fast = jit(lambda x: (w * w * x).sum())
    y = fast(x)
    x[:], w.data[:] = 5, 7
    fast(x)
    y.backward()
    assert w.grad.tolist() == [2, 2]


def curved(point, xs):
    return forecast_error(point, xs) + np.sin(point).prod()


DERIVATIVES = {
    "value_and_grad": lambda f, x: value_and_grad(f)(x),
    "jvp": lambda f, x: nnrnn.jvp(f, (x,), (x + 1,)),
    "jacobian": lambda f, x: nnrnn.jacobian(lambda x: f(x) * x, x),
    "hessian": nnrnn.hessian,
}


@pytest.mark.parametrize("kind", DERIVATIVES)
def test_it_works_inside_and_around_other_derivatives(kind):
    xs, derive = rng.normal(size=(2, 5)), DERIVATIVES[kind]

    def function(point):
        return curved(point, xs)

    inside, around = jit(function), jit(lambda x: derive(function, x))
    for x in rng.normal(size=(2, 2)):
        assert_same(derive(inside, x), derive(function, x))
        assert_same(around(x), derive(function, x))


def test_a_second_derivative_repeats_the_same_dropout():
    dropout, x = nnrnn.Dropout(0.5), Tensor(np.ones(50), requires_grad=True)
    y = jit(lambda x: dropout(x) ** 2)(x)
    (slope,) = nnrnn.grad(y.sum(), [x], create_graph=True)
    assert_same(nnrnn.grad(slope.sum(), [x])[0].data, 2 * y.data)


def safe_root(x):
    return np.where(x > 0, np.sqrt(x), 0.0)


@nnrnn.op
def root(x):
    return np.sqrt(x), lambda dy: (dy / (2 * np.sqrt(x)),)


UNTAKEN = {
    "outside a loop": lambda x: safe_root(x).sum(),
    "in a step": lambda x: nnrnn.scan(lambda x, _: (safe_root(x), None), x[None], None)[0].sum(),
    "in an op": lambda x: np.where(x > 0, root(x), 0.0).sum(),
}


@pytest.mark.parametrize("where", UNTAKEN)
def test_a_branch_that_is_not_taken_gives_no_nan(where):
    on_arrays, on_tensors = jit(value_and_grad(UNTAKEN[where])), jit(UNTAKEN[where])
    for x, expected in [([1, 4], [0.5, 0.25]), ([-1, 4], [0, 0.25]), ([4, -1], [0.25, 0])]:
        assert on_arrays(np.array(x, float))[1].tolist() == expected
        with np.errstate(invalid="ignore"):
            on_tensors(tensor := Tensor(x, requires_grad=True)).backward()
        assert tensor.grad.tolist() == expected


def test_the_checks_on_values_run_at_every_call():
    model = tagger()
    fast = jit(lambda ids, labels, n: nnrnn.cross_entropy(model(ids, lengths=n), labels))
    good = np.zeros((1, 2), int)
    fast(good, good, [2])
    for args, message in [
        ((good + 9, good, [2]), "token ids must be"),
        ((good, good - 1, [2]), "labels must be"),
        ((good, good, [3]), "lengths must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            fast(*args)


def test_an_op_of_ones_own_runs_whole_at_every_call():
    @nnrnn.op
    def bessel(x):
        return special.i0(np.asarray(x)) if x.sum() > 0 else 0 * x, lambda dy: dy * special.i1(x)

    function = value_and_grad(lambda x: bessel(2 * x).sum())
    fast = jit(function)
    for x in (np.ones(2), -np.ones(2), np.full(2, 0.5)):
        assert_same(fast(x), function(x))


def test_a_shape_that_depends_on_values_is_never_stale():
    def function(x):
        return x[x > 0].sum() / len(x[x > 0])

    fast = jit(value_and_grad(function))
    for x in np.array([[1.0, -1, 2], [1, 2, 3], [-5, 3, 1], [4, -1, -1]]):
        assert_same(fast(x), value_and_grad(function)(x))


def test_ctc_and_weighted_losses_follow_their_arguments():
    def function(logits, labels, n, weight):
        ctc = nnrnn.ctc_loss(logits, labels, lengths=n, label_lengths=n // 3)
        first = logits[:, :2]
        return ctc + nnrnn.cross_entropy(first, labels, weight=weight, sample_weight=weight[:2])

    fast = jit(value_and_grad(function))
    for _ in range(3):
        args = rng.normal(size=(2, 8, 4)), rng.integers(1, 4, (2, 2)), rng.integers(5, 9, 2)
        weight = rng.random(4)
        assert_same(fast(*args, weight), value_and_grad(function)(*args, weight))


def test_threads_may_trace_and_call_at_once_beside_plain_code():
    def work(number):
        for size in (1, 2, 3) * 10:
            x = np.full(size, float(number))
            function = fast if number % 2 else plain
            agreed.append((function(x)[1] == 2 * x * gain.data).all())

    gain, agreed = Tensor(3.0), []
    plain = value_and_grad(lambda x: (x * x * gain).sum())
    fast, threads = jit(plain), [threading.Thread(target=work, args=[n]) for n in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert agreed == [True] * 120
    assert not isinstance(vars(Tensor)["data"], property)


@jit
def decorated(x):
    return 2 * x


def test_it_can_be_pickled_nested_and_called_in_a_step():
    layer, x = nnrnn.Linear(2, 2), np.ones((1, 2))
    assert_same(pickle.loads(pickle.dumps(jit(layer)))(x), layer(x))
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_same(jit(lambda x: decorated(x) + 1)(x), 2 * x + 1)
    for compile in (False, True):
        y, _ = nnrnn.scan(lambda x, _: (decorated(x), None), x, None, compile=compile)
        assert_same(y, 2 * x)


def add_in_place(x):
    x += 1
    return x


def set_a_parameter(x):
    OUTSIDE.data = x
    return x


OUTSIDE = Tensor(np.ones(2))
REFUSED = {
    "np.where": lambda x: x if x.sum() > 0 else -x,
    "Python number": lambda x: float(x[0]),
    "plain array": lambda x: special.logsumexp(np.asarray(x)),
    "writes into an array": add_in_place,
    "writes to a tensor": set_a_parameter,
    r"backward\(\)": lambda x: Tensor(x, requires_grad=True).sum().backward(),
    "np.random": lambda x: x + np.random.normal(),  # noqa: NPY002
    "returns a object": lambda x: object(),
    "traced value from outside": lambda x: nnrnn.scan(lambda u, _: (u * x[0], None), x[None], None),
    "such as an argument or a tensor": lambda x: nnrnn.scan(
        lambda u, _: (u * OUTSIDE[0], None), x[None], None
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_traced_is_refused_by_name(message):
    x = np.ones(2)
    with pytest.raises(CompileError, match=f"jit cannot trace .*{message}"):
        jit(REFUSED[message])(x)
    assert x.tolist() == OUTSIDE.data.tolist() == [1, 1]


def test_an_argument_that_could_change_unseen_is_refused():
    class Settings:
        rate = 1.0

    with pytest.raises(CompileError, match="takes a Settings"):
        jit(lambda settings: settings.rate)(Settings())


def test_arguments_that_differ_from_arrays_in_meaning_are_refused():
    with pytest.raises(CompileError, match="takes a MaskedArray"):
        jit(lambda x: x.mean())(np.ma.masked_invalid([1.0, np.nan]))
    for function in (lambda a: [1.0] * 2 + a, lambda a: a[1:] + a[1:], lambda a: 2 * a):
        with pytest.raises(CompileError, match="joins or repeats a list"):
            jit(function)([0.5, 0.2])


def test_a_list_of_numbers_is_read_at_each_call():
    fast = jit(wrapped := counted(lambda x, counts: x * counts + counts[0]))
    assert [fast(np.ones(2), [k, 1]).tolist() for k in (2, 3)] == [[4, 3], [6, 4]]
    assert wrapped.calls == 1


def test_a_new_dropout_rate_is_seen():
    dropout = nnrnn.Dropout(0.5)
    fast = jit(dropout)
    assert np.max(fast(np.ones(99))) == 2
    dropout.p = 0.75
    assert np.max(fast(np.ones(99))) == 4


def test_a_step_that_adds_to_a_plain_array_needs_no_earlier_call():
    def step(x, state, gain):
        total = np.zeros(2)
        total += gain * x
        return total, state

    def loss(gain):
        ys, _ = nnrnn.scan(step, np.arange(3.0), None, weights={"gain": gain}, batched=False)
        return ys.sum()

    assert jit(value_and_grad(loss))(np.ones(2))[1].tolist() == [3, 3]


def test_a_users_text_stays_text():
    name = "'] or exit() #\n"
    assert jit(lambda x: {name: x[name]})({name: 1.5}) == {name: 1.5}


def test_a_singular_matrix_spoils_only_its_own_gradient():
    function = value_and_grad(lambda a: np.linalg.slogdet(a)[1].sum())
    fast = jit(function)
    for scale in 1.0, 0.0:
        matrices = np.array([np.eye(2), scale * np.eye(2)])
        assert_same(fast(matrices), function(matrices))


@pytest.mark.parametrize("wrap", [jit, lambda function: function])
def test_a_draw_by_another_thread_is_not_taken_for_the_steps_own(wrap):
    others = [threading.Thread(target=random.random)]

    def step(x, total):
        for other in [others.pop() for _ in others]:
            other.start()
            other.join()
        return total, total + x / 7

    function = wrap(lambda xs: nnrnn.scan(step, xs, np.zeros(1))[1])
    np.testing.assert_allclose(function(np.ones((1, 7))), 1)
    assert not others


def test_a_shape_that_depends_on_a_steps_weights_is_never_stale():
    def loss(w, xs):
        step = lambda x, h, w: (h, np.tanh(h + x * w[w > 0].mean()))  # noqa: E731
        return nnrnn.scan(step, xs, np.zeros(2), weights={"w": w})[0].sum()

    fast, xs = jit(value_and_grad(loss)), rng.normal(size=(2, 5))
    for w in np.array([[1.0, 2, -3], [1, -2, 3], [1, 2, 3], [-1, -2, 3]]):
        assert_same(fast(w, xs), value_and_grad(loss)(w, xs))
