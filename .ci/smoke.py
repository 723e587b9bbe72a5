"""What `.ci/platforms` runs on each platform: both layouts, every maths function, a checkpoint and
the command line. Any difference from the NumPy engine raises an error.
"""

import contextlib
import io
import platform
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import nnrnn
from nnrnn import cli
from nnrnn.autograd.trees import leaves, map_leaves
from nnrnn.compiler.run import program
from nnrnn.loop.traced import cache

rng = np.random.default_rng(0)


def every_function(x, h, w):
    """All that the compiler has machine code for. The other functions are written with these."""
    a, k = x[0] + h, x[1]
    size = abs(a) + 0.5
    terms = [np.exp(-size), np.expm1(-size), np.log(size), np.log1p(size), np.sqrt(size), size**w]
    terms += [np.tanh(a), np.sin(a), np.cos(a), np.sin(1e7 * x[0]), np.logaddexp(a, w)]
    terms += [np.floor(x[0]), np.ceil(x[0]), np.trunc(x[0]), np.rint(x[0]), x[0] % 0.75]
    terms += [np.maximum(a, w) / size, np.minimum(a, w), nnrnn.softmax(a), np.copysign(w, x[0])]
    terms += [w[(k // 2 ^ k << 1) % len(w)], np.take_along_axis(a, k % len(w), -1)]
    return np.stack(terms, 1), np.tanh(sum(terms) / len(terms))


def scanned(dtype, compiled):
    draw = np.random.default_rng(1)
    inputs = draw.normal(size=(5, 19, 2)), draw.normal(size=(5, 2)), draw.normal(size=2)
    x, h, w = tensors = [nnrnn.Tensor(a.astype(dtype), requires_grad=True) for a in inputs]
    xs, lengths = (x, draw.integers(-9, 9, x.shape)), [19, 3, 0, 18, 7]
    result = nnrnn.scan(every_function, xs, h, weights={"w": w}, lengths=lengths, compile=compiled)
    (result[0] * result[0]).sum().backward()
    return [*leaves(map_leaves(nnrnn.data_of, result)), *(tensor.grad for tensor in tensors)]


def trained(layer, x, compiled, **options):
    layer.compile(compiled).zero_grad()
    y, _ = layer(x, **options)
    (y * y).sum().backward()
    return [y.data, *(parameter.grad for parameter in layer.parameters())]


def agree(name, these, those):
    error = max(abs(a - b).max() / abs(b).max() for a, b in zip(these, those, strict=True))
    print(f"{name:44} error {error:.0e}", flush=True)
    assert error < (1e-4 if those[0].dtype == np.float32 else 1e-10), name


def check_compiled():
    from nnrnn.compiler.emit import target

    vector_bytes = target.host().vector_bytes
    print(f"{target.host().cpu}, with vectors of {vector_bytes} bytes")
    nnrnn.set_threads(2)
    for dtype in map(np.dtype, (np.float32, np.float64)):
        for layout in (None, program.Narrow(vector_bytes // dtype.itemsize, 2)):
            cache.forget()  # a program remembers the layout that it chose
            with mock.patch.object(program.Program, "choose", return_value=layout) as choose:
                name = f"every function, {dtype}, {'narrow' if layout else 'wide'}"
                agree(name, scanned(dtype, True), scanned(dtype, False))
            assert choose.called, f"{name}: an earlier program ran in its place"
    for name, (batch, length, width, hidden) in {
        "an LSTM, with its rows shared by two threads": (16, 20, 33, 67),
        "an LSTM, with its products shared": (2, 12, 8, 300),
    }.items():
        layer, x = nnrnn.LSTM(width, hidden), rng.normal(size=(batch, length, width))
        lengths = rng.integers(length - 2, length + 1, batch)
        agree(name, *(trained(layer, x, compiled, lengths=lengths) for compiled in (True, False)))

    @nnrnn.value_and_grad
    def likelihood(point, xs):
        def step(x, level, rate):
            return np.log1p((x - level) ** 2), level + rate * (x - level)

        weights = {"rate": nnrnn.sigmoid(point[0])}
        return nnrnn.scan(step, xs, point[1], weights=weights, batched=False)[0].mean()

    arguments = rng.normal(size=2), rng.normal(size=2000)
    agree("a jitted likelihood", nnrnn.jit(likelihood)(*arguments), likelihood(*arguments))


def check_files_and_commands(compiled):
    x = rng.normal(size=(64, 6, 3))
    model = nnrnn.Network(nnrnn.LSTM(3, 8, bidirectional=True), nnrnn.Linear(16, 3))
    nnrnn.gradcheck(model, x[:2, :4])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.npz")
        options = {"loss": nnrnn.cross_entropy, "checkpoint": path, "progress": False}
        nnrnn.fit(model.compile(compiled), x, x[:, 0].argmax(axis=1), epochs=2, **options)
        agree("a checkpoint", [nnrnn.predict(nnrnn.load(path), x)], [nnrnn.predict(model, x)])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["train", "mnist", "--epochs", "1", "--hidden", "8"]) == 0
    (line,) = (line for line in output.getvalue().splitlines() if line.startswith("test accuracy"))
    print(f"the command line: {line}")
    assert float(line.split()[-1]) > 0.2


def main(compiled):
    print(sys.platform, platform.machine(), "Python", platform.python_version(), flush=True)
    nnrnn.manual_seed(0)
    if compiled:
        check_compiled()
    else:
        nnrnn.gradcheck(lambda w: np.sin(w[[0, 1]] * np.ones((3, 2))) ** 2, rng.normal(size=2))
        assert all(np.isfinite(array).all() for array in scanned(np.float64, False))
    check_files_and_commands(compiled)


if __name__ == "__main__":
    main(compiled=True)
