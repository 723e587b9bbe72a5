"""Random steps, compiled in both layouts, against the NumPy engine.

A step is a chain of random moves over floats, integers and booleans of a random shape. It reads
weights, a context and settings, and the settings change between two calls. A nested step
runs such a step in a loop of its own: a `scan` with a mask or lengths, or a `while_loop`. The last
cases also update values in place, and are written for one sequence at the outermost level.
"""

from types import SimpleNamespace

import numpy as np
import pytest

import nnrnn
from nnrnn import sigmoid
from nnrnn.autograd.trees import leaves, map_leaves
from nnrnn.compiler.lower import costs
from tests.recurrent.common import leaf


def flat(a):
    return a.reshape(len(a), -1)


# Each takes the environment, two floats, an integer and a boolean, all of shape (batch, m, n).
FLOAT_MOVES = [
    lambda e, a, b, k, p: np.tanh(a + b),
    lambda e, a, b, k, p: sigmoid(a) * b - e.gain,
    lambda e, a, b, k, p: np.tanh(a @ e.w) - b * e.v,
    lambda e, a, b, k, p: np.tanh(e.u @ a + e.c),
    lambda e, a, b, k, p: np.tanh(a @ b.mT @ e.c),
    lambda e, a, b, k, p: np.tanh(np.concatenate([a, b], -1) @ np.concatenate([e.w.T, e.w])),
    lambda e, a, b, k, p: np.concatenate([b[..., 1:], a[..., :1]], -1),
    lambda e, a, b, k, p: np.concatenate([b[:, 1:], a[:, :1]], 1) * e.c,
    lambda e, a, b, k, p: np.roll(a, 1, axis=-1) + np.flip(b, 1),
    lambda e, a, b, k, p: np.tanh(a.mT.reshape(a.shape) + b),
    lambda e, a, b, k, p: np.tanh(flat(a)[:, e.order].reshape(a.shape) * e.s),
    lambda e, a, b, k, p: nnrnn.layer_norm(a, e.v, eps=0.1) + e.s,
    lambda e, a, b, k, p: a / (1 + (b * b).mean(1, keepdims=True)),
    lambda e, a, b, k, p: nnrnn.softmax(a, 1) - nnrnn.log_softmax(b) / 8,
    lambda e, a, b, k, p: np.log1p(a * a) * np.cos(b @ e.v)[..., None],
    lambda e, a, b, k, p: np.tanh(a[..., None] * b[:, :, None] + e.w).mean(axis=2),
    lambda e, a, b, k, p: np.sin(np.cumsum(a[..., ::-1], -1) + np.stack([a, b + 0.37], 2).max(2)),
    lambda e, a, b, k, p: np.tanh(a - flat(b).min(1)[:, None, None]),
    lambda e, a, b, k, p: (1.5 + np.sin(a)) ** (e.s * b) / 4,
    lambda e, a, b, k, p: np.where(p, b, e.s * a),
    lambda e, a, b, k, p: np.where(e.mask, a, b) / (1 + e.mask.sum()),
    lambda e, a, b, k, p: a * e.counts / np.int64(4) + e.v * e.mask,
    lambda e, a, b, k, p: a * p + np.sin(k * 0.3) + b[..., e.mask].sum(-1, keepdims=True) / 8,
    lambda e, a, b, k, p: np.take_along_axis(a, k % e.n, axis=-1) + b / 2,
    lambda e, a, b, k, p: e.w[k[..., 0] % e.n - 1] * a,
    lambda e, a, b, k, p: e.v[k % e.n] + e.w[k % e.n, (k // 2) % e.n] * b,
    lambda e, a, b, k, p: a[np.arange(len(a)), k[:, 0, 0] % e.m][:, None] - b / 2,
    lambda e, a, b, k, p: np.real(np.exp(1j * a) * (b + 0.5j) * e.s),
    lambda e, a, b, k, p: np.tanh(abs((a + 1j * b + 2) @ (e.w + 0.5j))),
]
INTEGER_MOVES = [
    lambda e, a, b, k, p: (k * 3 + 1) % 7,
    lambda e, a, b, k, p: (k & 5) | (~k & 2),
    lambda e, a, b, k, p: (k ^ e.counts) >> 1,
    lambda e, a, b, k, p: k // -3 + p,
    lambda e, a, b, k, p: (k.astype(np.int8) * np.int8(50)).astype(np.int64) % 11,
    lambda e, a, b, k, p: np.cumsum(p, -1) - k.max(1, keepdims=True),
    lambda e, a, b, k, p: np.where(p, k, -k) + (a + e.c).argmax(-1)[..., None],
    lambda e, a, b, k, p: np.clip(k @ np.triu(np.ones((e.n, e.n), int)), -9, 9),
    lambda e, a, b, k, p: np.floor(3 * (a + e.c)).astype(np.int32) + np.abs(k),
]
BOOLEAN_MOVES = [
    lambda e, a, b, k, p: a + e.c > 0.1,
    lambda e, a, b, k, p: (p ^ (k > 1)) | ~e.mask,
    lambda e, a, b, k, p: p & (k != 2).any(1, keepdims=True),
    lambda e, a, b, k, p: p @ np.tri(e.n, dtype=bool),
    lambda e, a, b, k, p: np.diff(p, append=p[..., :1]),
    lambda e, a, b, k, p: np.logical_xor(k, np.roll(p, 1, 1)),
]
MOVES = FLOAT_MOVES, INTEGER_MOVES, BOOLEAN_MOVES


def accumulated(e, a, b, k, p):
    total = np.zeros(a.shape)
    total += a @ e.w
    total *= np.cos(b)
    total -= e.v
    return np.tanh(total)


UPDATES = [
    accumulated,
    lambda e, a, b, k, p: nnrnn.at(a, (np.arange(len(a)), k[:, 0, 0] % e.m)).add(b[:, 0] * e.v),
    lambda e, a, b, k, p: nnrnn.at(a, np.s_[..., 1:]).set(b[..., :-1] * e.s),
    lambda e, a, b, k, p: nnrnn.at(b, p).set(e.s) + nnrnn.array([a, b * b]).mean(0),
]


def random_step(rng, settings, updates=False):
    kinds = rng.choice(3, rng.integers(3, 7), p=[0.6, 0.25, 0.15]).tolist()
    chain = [
        (k, MOVES[k][rng.integers(len(MOVES[k]))], rng.integers(9, size=2).tolist()) for k in kinds
    ]
    for move in rng.choice(UPDATES, 2) if updates else ():
        chain.insert(rng.integers(len(chain)), (0, move, rng.integers(9, size=2).tolist()))

    def step(x, state, **weights):
        e = SimpleNamespace(**vars(settings), **weights)
        floats, integers, booleans = ([*pair] for pair in zip(x, state, strict=True))
        for kind, move, (i, j) in chain:
            a, b = floats[-1 - i % 2], floats[j % len(floats)]
            result = move(e, a, b, integers[-1 - j % 2], booleans[-1 - i % 2])
            (floats, integers, booleans)[kind].append(result)
        new = (
            np.tanh(sum(floats) / 2),
            (integers[-1] + integers[0]) % 13,
            booleans[-1] ^ booleans[0],
        )
        return (floats[-1], new[1].sum(-1), booleans[-1]), new

    return step


def nested(rng, inner):
    """A step that runs `inner` a number of times that it computes for each row."""
    kind, reverse = rng.choice(["mask", "lengths", "while"]), rng.random() < 0.3

    def scanned(x, state, c, **weights):
        counts = x[1][:, 0, 0]
        xs = tuple(
            np.stack([part, np.flip(part, 1), old], 1) for part, old in zip(x, state, strict=True)
        )
        steps = {"mask": (counts[:, None] + np.arange(3)) % 3 > 0, "lengths": counts % 4}
        y, state = nnrnn.scan(
            inner,
            xs,
            state,
            weights=weights,
            context={"c": c},
            reverse=reverse,
            **{kind: steps[kind]},
        )
        return (y[0].sum(1), y[1].max(1), y[2].any(1)), state

    def repeated(x, state, c, **weights):
        def body(carried, x, **named):
            return carried[0] - 3, inner(x, carried[1], **named)[1]

        _, state = nnrnn.while_loop(
            lambda carried, **_: carried[0] > 0,
            body,
            (x[1][:, 0, 0], state),
            max_steps=10**9,
            weights=weights,
            context={"x": x, "c": c},
        )
        return (state[0] * c, state[1].sum(-1), state[2]), state

    return repeated if kind == "while" else scanned


def for_one_sequence(step):
    def one(x, state, c, **weights):
        x, state, c = map_leaves(lambda part: part[None], (x, state, c))
        return map_leaves(lambda part: part[0], step(x, state, c=c, **weights))

    return one


def random_settings(rng, m, n):
    mask = rng.random(n) < 0.5
    mask[rng.integers(n)] = True
    drawn = {
        "counts": rng.integers(4, size=n),
        "order": rng.permutation(m * n),
        "gain": rng.random(),
    }
    return {"m": m, "n": n, "mask": mask, **drawn}


def outcome(step, xs, state, weights, context, **options):
    trained = map_leaves(
        lambda a: leaf(a) if a.dtype.kind == "f" else a, (xs, state, weights, context)
    )
    xs, state, weights, context = trained
    reset_to = state if "reset" in options else None
    result = nnrnn.scan(
        step, xs, state, weights=weights, context=context, reset_to=reset_to, **options
    )
    sum(np.sin(part).sum() for part in leaves(result) if part.dtype.kind == "f").backward()
    tensors = [value for value in leaves(trained) if isinstance(value, nnrnn.Tensor)]
    grads = [np.zeros_like(t.data) if t.grad is None else t.grad for t in tensors]
    return [part.data for part in leaves(result)] + grads


CASES = [(seed, 0) for seed in range(210)] + [(seed, 1 + seed % 4 // 3) for seed in range(210, 234)]
FIRST_WITH_UPDATES = 234
CASES += [(seed, seed % 2) for seed in range(FIRST_WITH_UPDATES, 246)]


@pytest.mark.parametrize(
    ("seed", "depth"),
    [pytest.param(*case, marks=[pytest.mark.slow] if case[0] >= 4 else []) for case in CASES],
)
def test_both_layouts_agree_with_numpy_on_a_random_step(seed, depth, use_layout, monkeypatch):
    rng, is_narrow = np.random.default_rng(seed), seed % 3 == 0
    m, n = rng.integers((1, 2), (3, 4) if is_narrow else (5, 21)).tolist()
    batch, length, threads = rng.integers(1, (22, 6 if depth else 40, 4)).tolist()
    if seed >= FIRST_WITH_UPDATES:  # row by row is slow
        batch, length = min(batch, 5), min(length, 6)
    use_layout("narrow" if is_narrow else "wide", int(rng.choice([1, 2, 4, 8])), threads)
    monkeypatch.setattr(costs, "CYCLES_FOR_A_THREAD", 1)
    monkeypatch.setenv("NNRNN_THREADS", str(threads))

    def draw(*shape):
        return rng.normal(size=shape), rng.integers(-4, 9, shape), rng.random(shape) < 0.5

    xs, state = draw(batch, length, m, n), draw(batch, m, n)
    shapes = {"w": (n, n), "u": (m, m), "v": (n,), "s": ()}
    weights = {name: rng.normal(0, 0.5 / n**0.5, shape) for name, shape in shapes.items()}
    context = {"c": rng.normal(0, 0.4, (batch, m, n))}
    options = {"truncate": 5} if rng.random() < 0.3 else {}
    if rng.random() < 0.5:
        options |= {"mask": rng.random((batch, length)) < 0.8, "reverse": rng.random() < 0.3}
        xs[0][~options["mask"]] = np.nan
    if rng.random() < 0.3:
        options["reset"] = rng.random((batch, length)) < 0.1

    settings = SimpleNamespace(**random_settings(rng, m, n))
    step = random_step(rng, settings, updates=seed >= FIRST_WITH_UPDATES)
    for _ in range(depth):
        step = nested(rng, step)
    ways = [(step, {"compile": True})]
    if seed >= FIRST_WITH_UPDATES:
        one = for_one_sequence(step)
        ways += [(one, {"compile": c, "vectorized": False}) for c in (True, False)]
    for _ in range(2):
        reference = outcome(step, xs, state, weights, context, **options)
        results = [outcome(f, xs, state, weights, context, **way, **options) for f, way in ways]
        for compiled, expected in zip(leaves(results), reference * len(ways), strict=True):
            scale = 1 + np.abs(1.0 * expected).max()
            np.testing.assert_allclose(1.0 * compiled, 1.0 * expected, 0, 1e-8 * scale, False)
            assert compiled.dtype == expected.dtype
        changed = random_settings(rng, m, n)
        settings.mask[:], settings.counts, settings.gain = (
            changed["mask"],
            changed["counts"],
            changed["gain"],
        )
