"""`while_loop`, against closed forms and against Python's own `while`."""

import functools
import signal
import time
import tracemalloc

import numpy as np
import pytest

import nnrnn
from nnrnn import CellRuleError
from tests.compiler.harness import output_of, start_python
from tests.recurrent.common import leaf


@pytest.fixture(params=["numpy", "wide", "narrow"])
def compiled(request, use_layout):
    use_layout(request.param)
    return request.param != "numpy"


@pytest.fixture
def while_loop(compiled):
    return functools.partial(nnrnn.while_loop, compile=compiled)


COUNTS = np.array([3, 0, 70, 1, 33, 32, 5])


def shrunk(while_loop, x, rate, max_steps=10**9):
    """`x * rate**COUNTS`."""
    state = {"x": x, "left": COUNTS}
    return while_loop(
        lambda state, rate: state["left"] > 0,
        lambda state, rate: {"left": state["left"] - 1, "x": state["x"] * rate},
        state,
        max_steps=max_steps,
        weights={"rate": rate},
    )["x"]


def test_each_row_stops_on_its_own_and_gets_the_gradient_of_its_steps(while_loop):
    x, rate = leaf(np.arange(1.0, 8)), leaf(np.array(0.99))
    y = shrunk(while_loop, x, rate)
    y.sum().backward()
    np.testing.assert_allclose(y.data, x.data * 0.99**COUNTS)
    np.testing.assert_allclose(x.grad, 0.99**COUNTS)
    np.testing.assert_allclose(rate.grad, (x.data * COUNTS * 0.99 ** (COUNTS - 1)).sum())


def test_arrays_give_arrays_in_their_own_precision(while_loop):
    y = shrunk(while_loop, np.ones(7, np.float32), 0.5)
    assert type(y) is np.ndarray and y.dtype == np.float32
    np.testing.assert_array_equal(y, 0.5**COUNTS)


@pytest.mark.slow
def test_forward_mode_and_higher_orders(while_loop):
    def f(rate):
        return shrunk(while_loop, np.ones(7), rate).sum()

    def slope(g):
        return lambda rate: nnrnn.jvp(g, (rate,), (np.array(1.0),))[1]

    def gradient(g):
        def of(rate):
            rate = rate if isinstance(rate, nnrnn.Tensor) else leaf(rate)
            return nnrnn.grad(g(rate), [rate], create_graph=True)[0]

        return of

    power = sum(np.polynomial.Polynomial.basis(n) for n in COUNTS)
    for ways in ([slope], [slope, slope], [gradient] * 2, [gradient, slope], [slope, gradient]):
        derivative = functools.reduce(lambda g, way: way(g), ways, f)
        found = nnrnn.autograd.data_of(derivative(np.array(0.9)))
        np.testing.assert_allclose(found, power.deriv(len(ways))(0.9))
    third = gradient(gradient(gradient(f)))(np.array(0.9))
    np.testing.assert_allclose(third.data, power.deriv(3)(0.9))


def test_an_unfinished_row_is_named(while_loop):
    shrunk(while_loop, np.ones(7), 0.5, max_steps=70)
    with pytest.raises(RuntimeError, match="row 2 after max_steps=69"):
        shrunk(while_loop, np.ones(7), 0.5, max_steps=69)
    with pytest.raises(RuntimeError, match="row 0 after max_steps=0"):
        shrunk(while_loop, np.ones(7), 0.5, max_steps=0)


@pytest.mark.parametrize("context", [{}, {"unread": np.ones(4)}])
def test_an_unfinished_row_keeps_its_number_inside_a_padded_batch(scan, context):
    def step(x, total, **_):
        return None, total + nnrnn.while_loop(lambda a: a > 1, lambda a: a / 2, x, max_steps=9)

    xs = np.ones((4, 3))
    xs[0, 1:] = xs[1, 2:] = xs[3, 2] = np.inf
    scan(step, xs, np.zeros(4), lengths=[1, 2, 3, 2], context=context)
    with pytest.raises(RuntimeError, match="row 3 after"):
        scan(step, xs, np.zeros(4), lengths=[1, 2, 3, 3], context=context)


def test_an_unfinished_row_is_named_if_the_body_cannot_be_traced():
    x = np.where(np.arange(9) == 8, np.inf, 4.0)
    with pytest.raises(RuntimeError, match="row 8 after"):
        nnrnn.while_loop(lambda a: a > 1, lambda a: np.asarray(a) / 2, x, max_steps=9)


def test_what_a_finished_row_would_compute_next_is_never_seen(while_loop):
    def body(state, values):
        i, total = state
        return i + 1, total + np.log(np.take_along_axis(values, i[:, None], 1)[:, 0]) / (3 - i)

    values = leaf(np.array([[1.0, 2, 3], [-1, 4, 5], [0, 0, 0]]))
    state = np.array([0, 1, 3]), np.zeros(3)
    _, total = while_loop(
        lambda s, values: s[0] < 3, body, state, max_steps=3, context={"values": values}
    )
    total.sum().backward()
    np.testing.assert_allclose(values.grad, [[1 / 3, 1 / 4, 1 / 3], [0, 1 / 8, 1 / 5], [0, 0, 0]])
    with pytest.raises(IndexError):
        while_loop(
            lambda s, values: s[0] < 4, body, state, max_steps=9, context={"values": values + 2}
        )


def test_a_float_state_stays_one_if_a_step_gives_it_whole_numbers(while_loop):
    def body(state):
        return (state[0] > 0).astype(int), state[0] / 2 + state[1]

    state = np.array([3.0, 0.0]), np.zeros(2)
    ones, sums = while_loop(lambda s: (s[0] > 0) & (s[1] < 2), body, state, max_steps=5)
    assert ones.dtype == float
    np.testing.assert_array_equal(sums, [2, 0])


def test_an_empty_batch(while_loop):
    assert while_loop(lambda a: a > 1, lambda a: a / 2, np.ones(0), max_steps=5).shape == (0,)


def test_a_changed_condition_or_limit_is_seen(while_loop):
    def run():
        return while_loop(
            lambda a: a > limit, lambda a: a / 2, leaf(np.full(2, 8.0)), max_steps=most
        )

    for limit, most in (1, 5), (2, 5), (2, 2):  # noqa: B007
        np.testing.assert_array_equal(run().data, limit)
    most = 1
    with pytest.raises(RuntimeError, match="max_steps=1"):
        run()


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        (
            {"condition": lambda a: a > 1},
            CellRuleError,
            r"one boolean for each row.*shape \(3, 2\)",
        ),
        ({"condition": lambda a: a[:, 0]}, CellRuleError, "one boolean for each row"),
        ({"condition": lambda a: True}, CellRuleError, "one boolean for each row"),
        ({"condition": lambda a: a[:, 0] > a.mean()}, CellRuleError, "rows are independent"),
        ({"body": lambda a: a[:, :1]}, CellRuleError, "changes the shape of state"),
        ({"body": lambda a: (a, a)}, CellRuleError, "changes the structure of the state"),
        ({"body": None}, TypeError, "body must be a function"),
        ({"state": ()}, ValueError, "needs a state"),
        ({"max_steps": 2.5}, TypeError, "max_steps must be a whole number"),
    ],
)
def test_bad_arguments_are_refused(while_loop, changed, error, message):
    arguments = {"condition": lambda a: a[:, 0] > 1, "body": lambda a: a / 2, "max_steps": 9}
    with pytest.raises(error, match=message):
        while_loop(**arguments | {"state": np.full((5, 2), 4.0)} | changed)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_memory_follows_the_steps_taken_and_is_given_back(use_layout, layout):
    use_layout(layout)

    def used(steps):
        x = leaf(np.ones(4))
        tracemalloc.start()
        state = nnrnn.while_loop(
            lambda s: s[0] > 0, lambda s: (s[0] - 1, np.sin(s[1])), (np.full(4, steps), x),
            max_steps=10**18, compile=True,
        )  # fmt: skip
        state[1].sum().backward()
        del state
        left, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return left, peak

    used(1)
    (_, few), (left, many) = used(10_000), used(100_000)
    assert 5 * few < many < 15 * few
    assert left < 100_000


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 3000])
def test_ctrl_c_stops_an_endless_loop(width):
    process = start_python(f"""
        import signal, numpy as np, nnrnn
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def run(limit):
            nnrnn.while_loop(
                lambda a, limit: a[:, 0] < limit, lambda a, limit: np.sin(a) + a + 2,
                np.zeros((2, {width})), max_steps=10**15, weights={{"limit": limit}}, compile=True,
            )
        run(9.0)
        try:
            print("running", flush=True)
            run(np.inf)
        except KeyboardInterrupt:
            print("stopped")
    """)
    assert process.stdout.readline() == "running\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert output_of(process) == "stopped"
