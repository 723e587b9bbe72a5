"""Random programs, and every NumPy call, give the same with `jit` as without."""

import numpy as np
import pytest

import nnrnn
from tests.autograd.calls import ACROSS_ROWS, BY_ROW, TAPE_ONLY, arguments, function_of, scalar_loss
from tests.jitted.test_jit import assert_same, safe_root

PIECES = [
    lambda a, b, m, n: a * b + a * a,
    lambda a, b, m, n: np.tanh(a - b.mean(axis=1, keepdims=True)),
    lambda a, b, m, n: a[:, ::-1] + b[0, 1] + b[:, :1],
    lambda a, b, m, n: safe_root(a) * nnrnn.detach(b),
    lambda a, b, m, n: m["dropout"](a) + b,
    lambda a, b, m, n: m["linear"](a) / (1 + b * b),
    lambda a, b, m, n: m["layer"](a, lengths=n)[0],
    lambda a, b, m, n: m["layer"](a, (b[:, 0],), truncate=2)[0],
    lambda a, b, m, n: a * (b * b).sum() + nnrnn.mse_loss(a, b, lengths=n),
    lambda a, b, m, n: np.concatenate([a[:, :2], b[:, 2:]], axis=1).reshape(-1).reshape(a.shape),
    lambda a, b, m, n: a[np.arange(len(a)), n - 1][:, None] + b,
    lambda a, b, m, n: nnrnn.scan(lambda x, h: (h, np.sin(h + x)), a, b[:, 0], reverse=True)[0],
]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 28))]
)
def test_a_random_program_agrees_as_its_arguments_and_parameters_change(seed):
    rng = np.random.default_rng(seed)
    lines = [(rng.integers(len(PIECES)), *rng.integers(0, 2 + i, 2)) for i in range(6)]
    modules = {
        "dropout": nnrnn.Dropout(0.4),
        "linear": nnrnn.Linear(3, 3).astype(np.float64),
        "layer": nnrnn.Recurrent(nnrnn.GRUCell(3, 3)).astype(np.float64),
    }
    parameters = [p for module in modules.values() for p in module.parameters()]

    def loss(point, lengths):
        values = list(point)
        for piece, a, b in lines:
            values.append(PIECES[piece](values[a], values[b], modules, lengths))
        return sum((value * value).mean() for value in values[-3:])

    def on_tensors(function, point, lengths):
        leaves = [nnrnn.Tensor(part, requires_grad=True) for part in point]
        value = function(leaves, lengths)
        return value, nnrnn.grad(value, leaves + parameters) if value.requires_grad else None

    fast, fast_gradient = nnrnn.jit(loss), nnrnn.jit(nnrnn.value_and_grad(loss))
    for call, batch in enumerate([2, 2, 3, 2]):
        args = tuple(rng.normal(size=(2, batch, 4, 3))), rng.integers(1, 5, batch)
        modules["dropout"].train(call != 1)
        for parameter in parameters:
            parameter.data += 0.1 * rng.normal(size=parameter.shape)
        results = []
        for function, gradient in [(fast, fast_gradient), (loss, nnrnn.value_and_grad(loss))]:
            with nnrnn.seeded(call), np.errstate(invalid="ignore"):
                results.append((gradient(*args), on_tensors(function, *args)))
        assert_same(*results, 1e-7)


CALLS = [*BY_ROW, *ACROSS_ROWS, *TAPE_ONLY]


@pytest.mark.parametrize(
    "source",
    [pytest.param(s, marks=[pytest.mark.slow] * bool(n % 20)) for n, s in enumerate(CALLS)],
)
def test_every_numpy_call_agrees_on_arrays_and_in_its_gradient(source):
    names, function = function_of(source)
    floats = [name for name in names if arguments()[name].dtype.kind in "fc"]

    def both(given):
        def loss(point):
            return scalar_loss(function(**given | point)) + 0.0

        return function(**given), nnrnn.value_and_grad(loss)({n: given[n] for n in floats})

    fast = nnrnn.jit(both)
    for seed in (0, 1):
        given = {name: arguments(seed)[name] for name in names}
        with np.errstate(all="ignore"):
            assert_same(fast(given), both(given), 1e-7)
