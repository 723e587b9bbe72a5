"""What `scan` takes, gives and refuses. `test_recurrences.py` checks its numbers at length."""

import collections
import tracemalloc

import numpy as np
import pytest

import nnrnn
from nnrnn import CellRuleError, CompileError
from nnrnn.compiler.run import cache
from tests.recurrent.common import assert_same, leaf, normal, outcome


def running_sum(x, total):
    return total + x, total + x


def test_arrays_give_arrays_and_a_tensor_gives_tensors(scan):
    x = normal(2, 5)
    y, last = scan(running_sum, x, np.zeros(2))
    assert type(y) is type(last) is np.ndarray
    assert_same([y, last], [x.cumsum(1), x.sum(1)])
    assert isinstance(scan(running_sum, x, nnrnn.Tensor(np.zeros(2)))[0], nnrnn.Tensor)


def test_trees_come_back_in_the_form_that_the_step_gives(scan):
    Pair = collections.namedtuple("Pair", "low high")

    def step(x, state):
        range_ = Pair(
            np.minimum(state["range"].low, x["a"]), np.maximum(state["range"].high, x["a"])
        )
        new = {"count": state["count"] + x["b"][0], "range": range_}  # in another order
        return {"width": range_.high - range_.low, "none": None, "flags": (x["b"][0],)}, new

    a, b = normal(3, 6), normal(3, 6, seed=1) > 0
    start = {"range": Pair(np.zeros(3), np.zeros(3)), "count": np.zeros(3, np.int16)}
    y, state = scan(step, {"a": a, "b": (b,)}, start)
    assert list(state) == ["range", "count"] and y["none"] is None
    assert_same([state["range"].high, y["flags"][0]], [a.clip(0).max(1), b])
    assert_same([state["count"]], [b.sum(1, dtype=np.int16)])


@pytest.mark.parametrize(
    ("x", "state", "rate", "expected"),
    [
        (np.float32, np.float32, 0.5, np.float32),
        (np.float32, np.float64, 0.5, np.float64),
        (np.float32, np.float32, np.array(0.5), np.float64),
        (np.int64, np.float32, 0.5, np.float32),
        (np.float16, np.float16, 0.5, np.float32),
        (">f8", np.float64, 0.5, np.float64),
        (np.float32, np.float32, 0.5j, np.complex64),
    ],
)
def test_the_precision_is_that_of_the_arrays_and_no_constant_widens_it(
    scan, x, state, rate, expected
):
    def step(x, h, rate):
        return running_sum(x * np.ones(1) * rate, h)

    y, last = scan(step, np.ones((2, 4), x), np.zeros(2, state), weights={"rate": rate})
    assert y.dtype == last.dtype == expected
    assert (last == 4 * rate).all()


def test_large_integers_are_exact_in_a_float32_step(scan):
    def step(x, state):
        seed, h = state
        seed = seed * 6364136223846793005 + 1442695040888963407
        return seed >> 33, (seed, h + x)

    start = np.array([1, 2**40 + 1]), np.zeros(2, np.float32)
    y, _ = scan(step, np.ones((2, 3), np.float32), start)
    assert_same([y[:, 1]], [step(0, step(0, start)[1])[0]], 0)


def test_lists_and_views_give_the_same_as_clean_arrays(scan):
    x, w = normal(4, 6, 3), normal(3, 3)

    def run(x, state, w):
        return scan(lambda x, h, w: (h, np.tanh(x + h @ w)), x, state, weights={"w": w})

    expected = run(x, np.zeros((4, 3)), w)
    assert_same(run(x.tolist(), [[0.0] * 3] * 4, w.tolist()), expected)
    reversed_view = np.asfortranarray(x[:, ::-1])[:, ::-1]
    assert_same(run(reversed_view, np.broadcast_to(0.0, (4, 3)), w.T.copy().T), expected)


@pytest.mark.parametrize("shape", [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_nothing_to_do_gives_empty_outputs_and_zero_gradients(scan, shape):
    x, h, w = leaf(np.ones(shape)), leaf(np.ones(shape[::2])), leaf(2.0)
    y, last = scan(lambda x, h, w: running_sum(x * w, h), x, h, weights={"w": w})
    (y.sum() + last.sum()).backward()
    assert y.shape == x.grad.shape == shape and (h.grad == 1).all()
    assert w.grad is None or w.grad == 0


def test_a_closed_loop_feeds_its_best_token_back_through_an_embedding(scan):
    parts = {
        "embed": nnrnn.Embedding(7, 3),
        "cell": nnrnn.GRUCell(3, 4),
        "head": nnrnn.Linear(4, 7),
    }
    parameters = [part.astype(np.float64).parameters() for part in parts.values()]

    def step(_, state, embed, cell, head):
        h = cell(embed(state[0]), (state[1],)).h
        logits = head(h) - 9 * (state[0][:, None] == np.arange(7))  # never the same token twice
        return logits, (logits.argmax(axis=-1), h)

    state = start = np.array([0, 3, 6]), normal(3, 4)
    expected = []
    for _ in range(6):
        logits, state = step(None, state, **parts)
        expected.append(logits)
    y, (tokens, _) = scan(step, None, start, weights=parts, steps=6)
    assert_same([tokens], [state[0]])
    assert_same(outcome(y, parameters), outcome(np.stack(expected, 1), parameters))


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range_is_an_error_unless_its_step_is_masked(scan, index):
    def run(**options):
        ids, table = np.array([[0, -1, index]]), {"table": np.arange(4.0)}
        return scan(lambda i, _, table: (table[i], None), ids, None, weights=table, **options)[0]

    with pytest.raises(IndexError, match=r"out of bounds .* size 4"):
        run()
    assert run(lengths=[2]).tolist() == [[0, 3, 0]]


def test_a_singular_matrix_gives_an_error_or_nan(scan):
    matrices = np.array([[[[1.0, 2], [2, 4]]]])
    try:
        y, _ = scan(lambda a, _: (np.linalg.solve(a, a[..., :1] + 1), None), matrices, None)
    except np.linalg.LinAlgError:
        return
    assert np.isnan(y).all()


def test_a_branch_that_is_not_taken_leaves_the_gradient_clean(scan):
    x, w = leaf([[-1.0, 4.0]]), leaf(1.0)

    def step(x, h, w):
        return running_sum(np.where(x > 0, np.sqrt(w * x), x), h)

    with np.errstate(invalid="ignore"):
        scan(step, x, np.zeros(1), weights={"w": w})[1].sum().backward()
    assert x.grad.tolist() == [[1, 0.25]] and w.grad == 1


def test_a_tiny_loss_keeps_its_gradient(scan):
    h = leaf(np.ones(2, np.float32))
    (1e-34 * scan(running_sum, np.ones((2, 40), np.float32), h)[1].sum()).backward()
    assert (h.grad == np.float32(1e-34)).all()


def test_inputs_may_be_overwritten_before_the_backward_pass(scan):
    x, w, mask = np.ones((2, 3)), leaf(2.0), np.array([[True, True, False]] * 2)
    y, _ = scan(
        lambda x, h, w: running_sum(x * w * w, h), x, np.zeros(2), weights={"w": w}, mask=mask
    )
    x[:], w.data[...], mask[:] = 9, 9, True
    y.sum().backward()
    assert w.grad == 2 * 3 * 4


def test_a_tensor_that_is_read_from_outside_is_refused_until_it_needs_no_gradient(scan):
    gain = leaf(2.0)

    def run():
        return nnrnn.data_of(
            scan(lambda x, h: running_sum(gain * x, h), np.ones((1, 3)), np.zeros(1))[1]
        )

    with pytest.raises(CellRuleError, match="reads a tensor from outside, which needs a gradient"):
        run()
    with nnrnn.no_grad():
        assert run() == 6
        gain.data[...] = 3
        assert run() == 9
    gain.requires_grad = False
    assert run() == 9


def test_a_closure_that_changes_before_a_recomputed_backward_pass_is_an_error():
    gain = 2.0
    y, _ = nnrnn.scan(
        lambda x, h: running_sum(gain * x, h), leaf(np.ones((1, 6))), np.zeros(1), recompute=2
    )
    gain = 3.0
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        y.sum().backward()


def test_printing_shows_the_real_steps_only_and_a_log_loses_no_entry(capsys):
    log = [None]

    def step(x, h):
        print(f"{h.mean():.1f}", h[0])
        log.append(h)
        return running_sum(x, h)

    nnrnn.scan(step, np.ones((2, 3)), np.zeros(2))
    assert capsys.readouterr().out == "0.0 0.0\n1.0 1.0\n2.0 2.0\n"
    assert log[0] is None and np.array(log[-3:]).tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_breakpoint_stops_at_the_real_steps_only(monkeypatch):
    class Stopped(BaseException):
        pass

    def stop(h):
        raise Stopped(h)

    monkeypatch.setattr("sys.breakpointhook", stop)
    with pytest.raises(Stopped, match=r"\[7\. 7\.\]"):
        nnrnn.scan(lambda x, h: (breakpoint(h), h), np.ones((2, 3)), np.full(2, 7.0))


def test_a_step_that_cannot_be_traced_runs_on_numpy_and_is_still_checked():
    x = normal(4, 3, 5)
    y, _ = nnrnn.scan(lambda x, _: (np.median(np.asarray(x), axis=1), None), x, None)
    assert_same([y], [np.median(x, axis=2)])
    with pytest.raises(CellRuleError, match="rows are independent"):
        nnrnn.scan(lambda x, _: (x - np.median(x, axis=0), None), x, None)
    with pytest.raises(CellRuleError, match="no in-place"):
        nnrnn.scan(lambda x, _: (np.asarray(x).sort(), None), x, None)
    with pytest.raises(CompileError, match=r"np\.median"):
        nnrnn.scan(lambda x, _: (np.median(x, axis=1), None), x, None, compile=True)


X, H = np.ones((2, 3, 4)), np.zeros((2, 4))
COUNTER = [0]


def counting(x, h):
    COUNTER[0] += 1
    return running_sum(x * COUNTER[0], h)


BAD_CALLS = {
    r"xs\[1\] must be \(batch, time, ...\), but its shape \(2, 5\)": {"xs": (X, np.ones((2, 5)))},
    r"state\['h'\] must be \(batch, ...\), but its shape \(3,\)": {"state": {"h": np.ones(3)}},
    r"state must be \(batch, ...\), but has shape \(\)": {"state": 0.0},
    r"context\['keys'\] must be": {"context": {"keys": np.ones(5)}},
    "xs is a list of arrays": {"xs": [X[0], X[1]]},
    "xs must hold numbers": {"xs": np.full((2, 3), "a")},
    "pass the number of steps": {"xs": None},
    "to tell the size of the batch": {"xs": None, "state": None, "steps": 2},
    "steps is 4, but xs has 3": {"steps": 4},
    "reset and reset_to go together": {"reset": np.ones((2, 3), bool)},
    r"reset_to is float64 of shape \(4,\)": {"reset": np.ones((2, 3)), "reset_to": H[0]},
    "reset_to must have the form of state": {"reset": np.ones((2, 3)), "reset_to": (H,)},
    "both weights and context": {"weights": {"a": 1.0}, "context": {"a": H}},
    "weights must be a dict": {"weights": [1.0]},
    "step must be a function": {"step": H},
    r"must return a pair \(y, state\)": {"step": lambda x, h: h},
    r"structure of the state: expected the form array, but got \(array,\)": {
        "step": lambda x, h: (h, (h,))
    },
    r"shape of state from \(3, 4\) to \(3, 8\)": {"step": lambda x, h: (h, np.hstack([x, h]))},
    "dtype of state from int64 to float64": {"state": H.astype(np.int64)},
    r"returns y\[1\] with shape \(\)": {"step": lambda x, h: ((h, 1.0), h)},
    "depends on the size of the batch": {"step": lambda x, h: (h, h + x / len(x))},
    "keep counters in the state": {"step": counting},
    "pass values that differ by row as context": {
        "step": lambda x, h: (h, x + np.ones((2, 4)) * H)
    },
}


@pytest.mark.parametrize("message", BAD_CALLS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_bad_call_is_refused_with_the_name_of_the_value(message, compiled):
    with pytest.raises((ValueError, TypeError), match=message):
        nnrnn.scan(
            **{"step": running_sum, "xs": X, "state": H} | BAD_CALLS[message], compile=compiled
        )


@pytest.mark.slow
def test_a_step_that_is_too_large_to_compile_is_refused():
    def outer(x, h):
        return (x[:, :, None] * x[:, None]).sum(axis=1), h

    def long(x, h):
        for i in range(11_000):
            x = np.sin(x + i)
        return x, h

    with pytest.raises(CompileError, match=r"shape \('batch', 2100, 2100\)"):
        nnrnn.scan(outer, np.ones((1, 1, 2100), np.float32), None, compile=True)
    with pytest.raises(CompileError, match="more than 20,000 operations"):
        nnrnn.scan(long, np.ones((1, 1)), None, compile=True)


def attend(x, h, keys, score):
    share = nnrnn.softmax(np.tanh(keys + h[:, None]) @ score)
    return running_sum(x, (share[:, None] @ keys)[:, 0])


def attention(source, size=24, batch=4, steps=6, **options):
    keys, score = leaf(normal(batch, source, size)), leaf(normal(size))
    inputs = normal(batch, steps, size), np.zeros((batch, size))
    return nnrnn.scan(attend, *inputs, weights={"score": score}, context={"keys": keys}, **options)[
        0
    ]


def test_attention_over_a_new_source_length_needs_no_new_machine_code():
    attention(5, compile=True).sum().backward()
    before = len(cache._loaded)
    for source in (2, 3, 11, 24, 40):
        attention(source, compile=True).sum().backward()
    assert len(cache._loaded) == before


@pytest.mark.parametrize("compiled", [False, True])
def test_the_context_is_held_once_and_not_at_every_step(compiled):
    keys, mask = leaf(normal(8, 500, 8)), normal(8, 200) > -1

    def run():
        step = lambda x, h, keys: running_sum(x, (keys @ np.tanh(h)[..., None])[:, :8, 0])  # noqa: E731
        return nnrnn.scan(
            step,
            normal(8, 200, 8),
            np.zeros((8, 8)),
            context={"keys": keys},
            mask=mask,
            compile=compiled,
        )

    first = run()
    tracemalloc.start()
    second = run()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert_same(first, second)
    assert held < 50 * keys.data.nbytes  # a copy at each step would make it over 160


def test_a_million_steps_of_one_number_keep_their_accuracy():
    x, rate = np.ones((1, 1_000_000), np.float32), leaf(np.float32(0.1))
    y, _ = nnrnn.scan(
        lambda x, h, rate: (x * rate, h + x),
        x,
        np.zeros(1, np.float32),
        weights={"rate": rate},
        compile=True,
    )
    (y * np.float32(0.1)).sum().backward()
    assert rate.grad == pytest.approx(100_000, rel=1e-4)


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_with_a_gradient_may_format_a_value_and_shift_bits(compile):
    def step(x, h):
        print(f"{x[0]:.2f}")
        return x * ((x.astype(int) >> 1) + (1 << x.astype(int))), h

    x = nnrnn.Tensor([[1.0, 2.0, 5.0]], requires_grad=True)
    nnrnn.scan(step, x, np.zeros(1), compile=compile)[0].sum().backward()
    assert x.grad.tolist() == [[2, 5, 34]]
