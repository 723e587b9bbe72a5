"""Backward passes to test a gradient checker with, all in plain NumPy.

`BUGS` holds wrong ones. Each is made by `make(rng, bug)`, and `bug=False` gives its correct twin.
`AWKWARD` holds correct ones that are hard to check. `composition` makes a random correct one.
A case is `(forward, backward, inputs)`, where `backward(dout, *inputs)` returns a tuple.
"""

from functools import partial

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rnn(rng, bug, fault=None, *, steps=6, gain=0.5, last=False, scale=1.0, real_buffer=False):
    """A tanh RNN over `(batch, time, features)`. `real_buffer` rules out the complex step."""
    fault = fault if bug else None

    def states(x, h0, wx, wh, b):
        hs = np.zeros((x.shape[1] + 1, *h0.shape), float if real_buffer else x.dtype)
        hs[0] = h0
        for t in range(x.shape[1]):
            hs[t + 1] = np.tanh(x[:, t] @ wx + hs[t] @ wh + b)
        return hs

    def forward(x, h0, wx, wh, b):
        hs = states(x, h0, wx, wh, b)
        return scale * (hs[-1] if last else hs[1:].swapaxes(0, 1))

    def backward(dy, x, h0, wx, wh, b):
        hs, n = states(x, h0, wx, wh, b), x.shape[1]
        dx, dh, dwx, dwh, db = map(np.zeros_like, (x, h0, wx, wh, b))
        dy = scale * (np.abs(dy) if fault == "abs upstream" else dy)
        for t in reversed(range(n)):
            dh = 0 * dh if fault == "truncated" and t == n - 21 else dh
            if not last:
                dh = dy[:, t] if fault == "carry overwritten" else dh + dy[:, t]
            elif t == n - 1:
                dh = dy
            da = dh * (1 - hs[t + (fault != "slope of the old state")] ** 2)
            dx[:, t] = da @ wx.T * (-size if fault == "early sign" and t == 2 else 1)
            if not (fault == "first step skipped" and t == 0):
                dwx += x[:, t].T @ da
            dwh *= fault != "last share only"
            dwh += hs[-1 if fault == "wraps around" and t == 0 else t].T @ da
            db += {"mean": da.mean(0), "first row": da[0]}.get(fault, da.sum(0))
            dh = da @ (wh if fault == "transpose" else wh.T)
            dh = np.clip(dh, -5, 5) if fault == "clipped" else dh
            dh = np.where(abs(dh) < 1e-12, 0, dh) if fault == "flushed" else dh
        db[2] *= 1 + 0.01 * size if fault == "one element" else 1
        return dx, dh, dwx, dwh * (1 + size * {"0.1%": 1e-3, "1e-6": 1e-6}.get(fault, 0)), db

    wh = gain * np.linalg.qr(rng.normal(size=(4, 4)))[0]
    x, h0, wx, b = (rng.normal(size=shape) / 2 for shape in [(2, steps, 3), (2, 4), (3, 4), 4])
    size = rng.uniform(0.7, 1.4)  # of the error, so that it is not a round number
    return forward, backward, (x, h0, wx, wh, b)


def lstm(rng, bug, fault=None, *, steps=5, weights=0.5, bias=0.0):
    """An LSTM over `(time, batch, features)`, with a mask."""
    fault = fault if bug else None

    def run(x, mask, w, b):
        h = c = np.zeros((x.shape[1], 4))
        ys, saved = [], []
        for x_t, keep in zip(x, mask[..., None], strict=True):
            z = np.concatenate([x_t, h], axis=1)
            i, f, g, o = np.split(z @ w + b, 4, axis=1)
            i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
            new_c = f * c + i * g
            saved.append((z, keep, i, f, g, o, c, new_c))
            h, c = np.where(keep, o * np.tanh(new_c), h), np.where(keep, new_c, c)
            ys.append(h)
        return np.stack(ys), saved

    def backward(dy, x, mask, w, b):
        dx, dw, db, dh, dc = np.zeros_like(x), np.zeros_like(w), np.zeros_like(b), 0, 0
        for t, (z, keep, i, f, g, o, c, new_c) in reversed([*enumerate(run(x, mask, w, b)[1])]):
            dh, keep = dh + dy[t], keep | (fault == "mask ignored")
            dnew = dc + dh * o * (1 if fault == "no tanh slope" else 1 - np.tanh(new_c) ** 2)
            di, do = dnew * g * i * (1 - i), dh * np.tanh(new_c) * o * (1 - o)
            df = dnew * (new_c if fault == "new c" else c) * f * (1 - f)
            dg = dnew * i * (g * (1 - g) if fault == "sigmoid slope" else 1 - g * g)
            da = keep * np.hstack([df, di, dg, do] if fault == "swapped" else [di, df, dg, do])
            dx[t], dprevious = np.split(da @ w.T, [3], axis=1)
            dw, db = dw + z.T @ da, db + da.sum(0)
            dh = np.where(keep, dprevious, 0 if fault == "mask drops carry" else dh)
            dc = np.where(keep, dnew * {"no dc": 0, "no forget": 1}.get(fault, f), dc)
        return dx, None, dw, db

    mask = np.ones((steps, 3), bool)
    mask[2, 1] = False
    x, w, b = rng.normal(size=(steps, 3, 3)), rng.normal(size=(7, 16)), rng.normal(size=16)
    return (
        lambda x, mask, w, b: run(x, mask, w, b)[0],
        backward,
        (x, mask, weights * w, b + bias * np.sign(b)),
    )


def decay(rng, bug, steps, real_buffer=False, factor=-1):
    """`h = h / 2 + x[t]`, with a wrong factor on the gradient of the first step alone."""

    def forward(x):
        h = np.zeros(1, float if real_buffer else x.dtype)
        for x_t in x:
            h[0] = h[0] / 2 + x_t
        return h

    def backward(dy, x):
        dx = dy * 0.5 ** np.arange(len(x))[::-1]
        dx[0] *= factor if bug else 1
        return (dx,)

    return forward, backward, (rng.normal(size=steps + 1),)


def fixed_point(rng, bug, tolerance=1e-6, adjoint=False, activation="tanh"):
    """`z = f(z @ w + x)`, iterated to a tolerance. So is the backward pass with `adjoint`."""
    function = {"tanh": np.tanh, "relu": relu}[activation]

    def solve(update, z):
        for _ in range(1000):
            z, old = update(z), z
            if abs(z - old).max() < tolerance:
                break
        return z

    def forward(x, w):
        return solve(lambda z: function(z @ w + x), np.zeros_like(x))

    def backward(dy, x, w):
        z, back = forward(x, w), w if bug else w.T
        slope = 1 - z * z if activation == "tanh" else z > 0
        if adjoint:
            dz = solve(lambda dz: dy + (dz * slope) @ back, dy)
        else:
            dz = np.linalg.solve((np.eye(len(x)) - slope[:, None] * back).T, dy)
        return dz * slope, np.outer(z, dz * slope)

    return (
        forward,
        backward,
        (rng.normal(0.5, 0.5, 6), 0.7 * np.linalg.qr(rng.normal(size=(6, 6)))[0]),
    )


def window(rng, bug):
    """`h = h / 10 + x[t]`, read at every step. Each step's loss is sent back only 20 steps."""

    def paths(x):
        lags = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
        return np.where(lags >= 0, 0.1 ** abs(lags), 0), lags

    def backward(dy, x):
        strength, lags = paths(x)
        return (dy @ np.where(bug & (lags >= 20), 0, strength),)

    return lambda x: paths(x)[0] @ x, backward, (rng.normal(size=40),)


def layer_norm(rng, bug, fault=None, *, scale=1.0, offset=0.0):
    """It uses `np.var`, which the complex step gets wrong in just the way of one planted bug."""
    fault = fault if bug else None

    def forward(x, gain):
        return gain * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def backward(dy, x, gain):
        std = np.sqrt(x.var(-1, keepdims=True) + (fault != "no eps") * 1e-5)
        n, dn = (x - x.mean(-1, keepdims=True)) / std, dy * (1 if fault == "no gain" else gain)
        spread = (fault != "no variance") * n * (dn * n).mean(-1, keepdims=True)
        return (dn - dn.mean(-1, keepdims=True) - spread) / std, (dy * n).sum(0)

    return forward, backward, (offset + scale * rng.normal(size=(3, 5)), np.ones(5))


def unary(forward, right, wrong=None, inputs=lambda rng: rng.normal(size=(3, 4))):
    """A case with one input, from two versions of `backward(dy, x)`."""

    def make(rng, bug=False):
        return forward, lambda dy, x: ((wrong if bug else right)(dy, x),), (inputs(rng),)

    return make


def dtanh(dy, x):
    return dy * (1 - np.tanh(x) ** 2)


def changed(grad, changes):
    """`grad`, plus amounts at flat indices."""
    grad.flat[list(changes)] += list(changes.values())
    return grad


def embedding(rng, bug):
    def backward(dy, table, ids):
        dtable = np.zeros_like(table)
        if bug:
            dtable[ids] += dy
        else:
            np.add.at(dtable, ids, dy)
        return dtable, None

    return lambda table, ids: table[ids], backward, (rng.normal(size=(6, 3)), np.array([0, 4, 0]))


def stateful(rng, bug):
    total = np.zeros(5)

    def backward(dy, x):
        total[:] = bug * total + dtanh(dy, x)  # never zeroed
        return (total,)

    return np.tanh, backward, (rng.normal(size=5),)


def stale(rng, bug):
    kept = {}

    def backward(dy, x):
        slope = 1 - np.tanh(x) ** 2
        return (dy * (kept.setdefault("slope", slope) if bug else slope),)

    return np.tanh, backward, (rng.normal(size=5),)


def dropout(rng, bug, own_generator=False):
    """Live dropout. The wrong backward pass draws a mask of its own."""
    stream, saved = np.random.default_rng(rng.integers(99)) if own_generator else np.random, {}

    def forward(x):
        saved["keep"] = stream.random(x.shape) < 0.5
        return 2 * saved["keep"] * np.tanh(x)

    def backward(dy, x):
        return (2 * (stream.random(x.shape) < 0.5 if bug else saved["keep"]) * dtanh(dy, x),)

    return forward, backward, (rng.normal(size=(6, 6)),)


def two_scales(rng, bug):
    """Two outputs, twenty orders of magnitude apart. The small one's gradient is wrong."""

    def backward(dy, x):
        return (1e10 * dy[0] * np.cos(x) + 1e-10 * dtanh(dy[1], x) * (2 if bug else 1),)

    return (
        lambda x: np.stack([1e10 * np.sin(x), 1e-10 * np.tanh(x)]),
        backward,
        (rng.normal(size=4),),
    )


def product(rng, bug=False, same=False, dtype=float):
    a, b = rng.normal(size=(2, 3, 3)).astype(dtype)
    backward = lambda dy, a, b: (dy @ b.T, dy @ a.T if bug else a.T @ dy)  # noqa: E731
    return lambda a, b: a @ b, backward, (a, a if same else b)


def logistic(rng, steps):
    def orbit(x):
        slope = 1
        for _ in range(steps):
            x, slope = 3.9 * x * (1 - x), slope * 3.9 * (1 - 2 * x)
        return x, slope

    return lambda x: orbit(x)[0], lambda dy, x: (dy * orbit(x)[1],), (rng.uniform(0.1, 0.9, 3),)


def softmax(x):
    powers = np.exp(x - x.real.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def dsoftmax(dy, x):
    return softmax(x) * (dy - (dy * softmax(x)).sum(-1, keepdims=True))


def relu(x):
    return np.maximum(x, 0)


def dmax(dy, x, share=True):
    hit = x == x.max(-1, keepdims=True)
    return dy[:, None] * hit / (hit.sum(-1, keepdims=True) if share else 1)


def normal(scale=1.0, size=(3, 4), offset=0.0):
    return lambda rng: offset + scale * rng.normal(size=size)


def with_zeros(rng):
    return rng.normal(size=(3, 4)) * (np.arange(4) % 2)


def with_ties(rng):
    return np.repeat(rng.normal(size=(3, 2)), 2, axis=1)


def wide(rng):
    return 10.0 ** rng.uniform(-12, 3, 20)


def single(x):
    return np.tanh(x.astype(np.float32))


def faults(make, names, **options):
    return {name: partial(make, fault=fault, **options) for name, fault in names.items()}


BUGS = {
    **faults(
        lstm,
        {
            "LSTM: no dc carry": "no dc",
            "LSTM: dc carried without the forget gate": "no forget",
            "LSTM: swapped gates": "swapped",
            "LSTM: new c in the forget gate's gradient": "new c",
            "LSTM: sigmoid's slope for tanh": "sigmoid slope",
            "LSTM: no slope for tanh(c)": "no tanh slope",
            "LSTM: mask ignored": "mask ignored",
            "LSTM: carry lost at a masked step": "mask drops carry",
        },
    ),
    **faults(
        rnn,
        {
            "RNN: carry overwritten": "carry overwritten",
            "RNN: weights not transposed": "transpose",
            "RNN: slope of the old state": "slope of the old state",
            "RNN: weight gradient not summed over time": "last share only",
            "RNN: first step skipped": "first step skipped",
            "RNN: h[-1] at the first step": "wraps around",
            "RNN: bias averaged over the batch": "mean",
            "RNN: bias from the first row only": "first row",
            "RNN: one bias element off by 1%": "one element",
            "RNN: scale off by 0.1%": "0.1%",
            "RNN: scale off by 1e-6": "1e-6",
            "RNN: carry clipped at 5": "clipped",
            "RNN: wrong for a negative upstream": "abs upstream",
        },
    ),
    "RNN: truncated at 20 of 100 steps": partial(rnn, fault="truncated", steps=100, last=True),
    "RNN: truncated where the gradient is 1e-20": partial(
        rnn, fault="truncated", steps=30, gain=0.1, last=True
    ),
    "RNN: truncated, in real buffers": partial(
        rnn, fault="truncated", steps=30, gain=0.8, last=True, real_buffer=True
    ),
    "RNN: gradients below 1e-12 flushed": partial(
        rnn, fault="flushed", steps=30, gain=0.3, last=True
    ),
    "RNN: wrong sign at one vanished step": partial(
        rnn, fault="early sign", steps=40, gain=0.3, last=True
    ),
    "RNN: h[-1] at a first step that has vanished": partial(
        rnn, fault="wraps around", steps=50, gain=0.2, last=True, real_buffer=True
    ),
    "RNN: 0.1% off, outputs scaled by 1e-10": partial(rnn, fault="0.1%", scale=1e-10),
    "RNN: 0.1% off, outputs scaled by 1e10": partial(rnn, fault="0.1%", scale=1e10),
    "fixed point: adjoint not transposed": fixed_point,
    "each step's loss truncated at 20 steps": window,
    "wrong sign on 0.5**30": partial(decay, steps=30),
    "wrong sign on 0.5**30, in a real buffer": partial(decay, steps=30, real_buffer=True),
    "wrong sign on 0.5**200": partial(decay, steps=200),
    **faults(
        layer_norm,
        {
            "LayerNorm: no variance term": "no variance",
            "LayerNorm: no eps": "no eps",
            "LayerNorm: gain forgotten while it is 1": "no gain",
        },
    ),
    "upstream ignored": unary(lambda x: np.tanh(x).sum(), dtanh, lambda dy, x: dtanh(1, x)),
    "wrong shape": unary(lambda x: np.tanh(x), dtanh, lambda dy, x: dtanh(dy, x)[None]),
    "NaN at zero": unary(
        lambda x: abs(x), lambda dy, x: dy * np.sign(x), lambda dy, x: dy * x / abs(x), with_zeros
    ),
    "one element of 100,000 off by 1e-4": unary(
        np.tanh,
        dtanh,
        lambda dy, x: changed(dtanh(dy, x), {71234: 1e-4 * dy[71234]}),
        normal(size=100_000),
    ),
    "two errors that sum to zero": unary(
        np.tanh, dtanh, lambda dy, x: changed(dtanh(dy, x), {1: dy[0, 0], 2: -dy[0, 0]})
    ),
    "L1 penalty left out, as the complex step does": unary(
        lambda x: np.tanh(x) + 0.01 * abs(x),
        lambda dy, x: dtanh(dy, x) + 0.01 * dy * np.sign(x),
        dtanh,
    ),
    "softmax: diagonal only": unary(
        softmax, dsoftmax, lambda dy, x: dy * softmax(x) * (1 - softmax(x))
    ),
    "ReLU: no mask": unary(relu, lambda dy, x: dy * (x > 0), lambda dy, x: dy, normal(size=40)),
    "ReLU: mask from the upstream, on a kink": unary(
        relu, lambda dy, x: dy * (x > 0), lambda dy, x: dy * (dy > 0), with_zeros
    ),
    "max: ties counted twice": unary(
        lambda x: x.max(-1), dmax, partial(dmax, share=False), with_ties
    ),
    "log: eps in backward only": unary(
        np.log, lambda dy, x: dy / x, lambda dy, x: dy / (x + 1e-8), wide
    ),
    "1% off, float32 inside": unary(single, dtanh, lambda dy, x: 1.01 * dtanh(dy, x)),
    "1% off, inputs near 1e-10": unary(
        np.exp, lambda dy, x: dy * np.exp(x), lambda dy, x: 1.01 * dy, normal(1e-10)
    ),
    "1% off, under an offset of 1e8": unary(
        lambda x: np.tanh(x) + 1e8, dtanh, lambda dy, x: 1.01 * dtanh(dy, x)
    ),
    "non-zero where the truth is zero": unary(
        lambda x: softmax(x).sum(), lambda dy, x: 0 * x, lambda dy, x: 1e-6 * dy * x
    ),
    "the smaller of two outputs": two_scales,
    "repeated token not accumulated": embedding,
    "gradient buffer never zeroed": stateful,
    "slope kept from the first call": stale,
    "dropout mask drawn again": dropout,
    "product in the wrong order": product,
}

AWKWARD = {
    "float32 inputs": partial(product, dtype=np.float32),
    "aliased inputs": partial(product, same=True),
    "dropout with its own generator": partial(dropout, bug=False, own_generator=True),
    "forward works in place": unary(lambda x: np.tanh(x, out=x), dtanh),
    "backward overwrites its upstream": unary(
        np.tanh, lambda dy, x: np.multiply(dy, dtanh(1, x), out=dy)
    ),
    "backward overwrites its input": unary(np.exp, lambda dy, x: dy * np.exp(x, out=x)),
    "backward returns its upstream": unary(lambda x: x, lambda dy, x: dy),
    "ReLU on its kink": unary(relu, lambda dy, x: dy * (x >= 0), inputs=with_zeros),
    "ReLU 1e-9 from its kink": unary(
        lambda x: relu(x - 1), lambda dy, x: dy * (x > 1), inputs=normal(1e-9, offset=1)
    ),
    "sum of 20,000 ReLUs": unary(
        lambda x: relu(x - 1).sum(), lambda dy, x: dy * (x > 1), inputs=normal(size=20_000)
    ),
    "dead ReLUs": unary(relu, lambda dy, x: dy * (x > 0), inputs=normal(offset=-9)),
    "floor": unary(np.floor, lambda dy, x: 0 * dy, inputs=with_zeros),
    "saturated tanh": unary(np.tanh, dtanh, inputs=normal(15, 200)),
    "tanh saturated by a constant": unary(
        lambda x: np.tanh(x + 25), lambda dy, x: dtanh(dy, x + 25)
    ),
    "LSTM with biases of 40": partial(lstm, bug=False, bias=40),
    "LSTM with weights of 10": partial(lstm, bug=False, weights=10, steps=12),
    "saturated RNN": partial(rnn, bug=False, gain=15, steps=20, last=True),
    "vanishing RNN": partial(rnn, bug=False, gain=0.1, steps=60, last=True),
    "vanishing RNN in real buffers": partial(
        rnn, bug=False, gain=0.1, steps=60, last=True, real_buffer=True
    ),
    "exploding gradient": partial(logistic, steps=25),
    "chaos": partial(logistic, steps=200),
    "truly zero gradient": unary(
        lambda x: softmax(x).sum(-1), lambda dy, x: dsoftmax(dy[:, None], x)
    ),
    "output that is only rounding": unary(lambda x: (x - x.mean()).sum(), lambda dy, x: 0 * x),
    "cancellation of 1e8": unary(
        lambda x: (x + 1e8) - 1e8 + np.sin(x), lambda dy, x: dy * (1 + np.cos(x))
    ),
    "1 - cos(x) near 0": unary(
        lambda x: 1 - np.cos(x), lambda dy, x: dy * np.sin(x), inputs=normal(1e-7)
    ),
    "log(1 + exp(x)) near -35": unary(
        lambda x: np.log(1 + np.exp(x)), lambda dy, x: dy * sigmoid(x), inputs=normal(offset=-35)
    ),
    "variance by moments": unary(
        lambda x: (x * x).mean() - x.mean() ** 2,
        lambda dy, x: 2 * dy * (x - x.mean()) / x.size,
        inputs=normal(offset=1e5),
    ),
    "offset of 1e14": unary(lambda x: np.tanh(x) + 1e14, dtanh),
    "LayerNorm far from zero": partial(layer_norm, bug=False, offset=1e6),
    "LayerNorm of tiny inputs": partial(layer_norm, bug=False, scale=1e-9),
    "sine of inputs near 1e8": unary(np.sin, lambda dy, x: dy * np.cos(x), inputs=normal(1e8)),
    "sine at a high frequency": unary(
        lambda x: np.sin(1e5 * x), lambda dy, x: 1e5 * dy * np.cos(1e5 * x)
    ),
    "exp over 100 orders of magnitude": unary(
        np.exp, lambda dy, x: dy * np.exp(x), inputs=normal(60, 30)
    ),
    "sqrt near 0": unary(np.sqrt, lambda dy, x: dy / 2 / np.sqrt(x), inputs=wide),
    "sqrt at 0": unary(
        np.sqrt, lambda dy, x: dy / 2 / np.sqrt(x), inputs=lambda rng: abs(with_zeros(rng))
    ),
    "log(1 - x) near 1": unary(
        lambda x: np.log(1 - x),
        lambda dy, x: dy / (x - 1),
        inputs=lambda rng: 1 - 1e-7 * rng.uniform(1, 9, 4),
    ),
    "entropy of tiny probabilities": unary(
        lambda x: (x * np.log(x)).sum(), lambda dy, x: dy * (1 + np.log(x)), inputs=wide
    ),
    "norm": unary(np.linalg.norm, lambda dy, x: dy * x / np.linalg.norm(x)),
    "abs below the rounding": unary(
        lambda x: 1 + 1e-20 * x * abs(x), lambda dy, x: 2e-20 * dy * abs(x)
    ),
    "Fourier transform": unary(lambda x: np.fft.fft(x).real, lambda dy, x: np.fft.fft(dy).real),
    "float32 inside, float64 outside": unary(
        lambda x: x + single(x), lambda dy, x: dy + dtanh(dy, x)
    ),
    "backward in float32": unary(np.tanh, lambda dy, x: dtanh(dy.astype("f"), x.astype("f"))),
    "a constant rounded to float32": unary(lambda x: x / 3, lambda dy, x: dy * np.float32(1 / 3)),
}

#: Elementwise functions and their derivatives, for `composition`.
ELEMENTWISE = [
    (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    (lambda x: 0.5 + np.tanh(x / 2) / 2, lambda x: (1 - np.tanh(x / 2) ** 2) / 4),
    (relu, lambda x: x > 0),
    (np.abs, np.sign),
    (np.sin, np.cos),
    (np.square, lambda x: 2 * x),
    (lambda x: np.log(1 + x * x), lambda x: 2 * x / (1 + x * x)),
    (lambda x: np.exp(-x * x), lambda x: -2 * x * np.exp(-x * x)),
    (lambda x: np.clip(x, -1, 1), lambda x: abs(x) < 1),
    (lambda x: (x + 1e4) - 1e4, np.ones_like),
    (lambda x: 10 * x, lambda x: 10),
    (lambda x: x / 1000, lambda x: 1 / 1000),
]


def composition(rng):
    """A correct chain of 2 to 8 random steps over `x` and a shared matrix `w`."""
    kinds = rng.integers(-6, len(ELEMENTWISE), rng.integers(2, 9))
    reduce, factor = rng.random() < 0.3, 10.0 ** rng.choice([0, 0, 0, -10, 10])

    def step(kind, h, x, w):
        """The result, and a map from its gradient to those of `h`, `x` and `w`."""
        if kind >= 0:
            function, slope = ELEMENTWISE[kind]
            return function(h), lambda d: (d * slope(h), 0, 0)
        if kind == -1:
            return softmax(h), lambda d: (dsoftmax(d, h), 0, 0)
        if kind == -2:
            forward, backward, _ = layer_norm(np.random.default_rng(0), False)
            return forward(h, 1), lambda d: (backward(d, h, 1)[0], 0, 0)
        if kind == -3:
            return h * x, lambda d: (d * x, d * h, 0)
        if kind == -4:
            return h - x, lambda d: (d, -d, 0)
        return h @ w, lambda d: (d @ w.T, 0, h.T @ d)

    def run(x, w):
        h, tape = x, []
        for kind in kinds:
            h, back = step(kind, h, x, w)
            tape.append(back)
        return factor * (h.sum() if reduce else h), tape

    def backward(dy, x, w):
        dh, dx, dw = factor * dy * np.ones_like(x), np.zeros_like(x), np.zeros_like(w)
        for back in reversed(run(x, w)[1]):
            dh, more_dx, more_dw = back(dh)
            dx, dw = dx + more_dx, dw + more_dw
        return dx + dh, dw

    rows, width = rng.integers(1, 10), rng.integers(2, 7)
    x = rng.normal(size=(rows, width)) * 10.0 ** rng.choice([0, 0, 0, -3, 1])
    return lambda x, w: run(x, w)[0], backward, (x, rng.normal(size=(width, width)))
