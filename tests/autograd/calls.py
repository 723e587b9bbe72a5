"""Every supported NumPy and SciPy call as source text, for the tape and for compiled steps.

The arrays have a batch axis first. The calls in `BY_ROW` keep its rows apart.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special


def arguments(seed=0):
    rng, shape = np.random.default_rng(seed), (2, 3, 4)
    x, y = rng.normal(size=(2, *shape))
    a = rng.normal(size=(2, 3, 3)) + 2 * np.eye(3)[[2, 0, 1]]  # it needs pivoting
    return {
        "x": x,
        "y": y,
        "p": rng.uniform(0.2, 3, shape),  # positive
        "u": rng.uniform(0.1, 0.9, shape),  # in the unit interval
        "a": a,
        "s": a @ a.mT + np.eye(3) + rng.uniform(0, 0.1, a.shape),  # its two triangles differ
        "z": rng.normal(size=shape) + 1j * rng.normal(size=shape),
        "c": a + 0.5j * rng.normal(size=a.shape),
        "i": rng.integers(-4, 4, shape),
        "k": rng.integers(0, 4, (2, 3, 2)),  # indices of the last axis
        "n": rng.integers(100, 256, shape).astype(np.uint8),
        "b": rng.permuted(np.broadcast_to([True, True, False, False], shape), axis=-1),
    }


def function_of(source):
    """The names of the arguments that a call reads, and the call as a function of those."""
    names = [name for name in compile(source, "", "eval").co_names if name in _NAMES]
    scope = {"np": np, "special": special, "windows": sliding_window_view}
    return names, eval(f"lambda {', '.join(names)}: ({source})", scope)


def flattened(results):
    if isinstance(results, tuple | list):
        return [leaf for part in results for leaf in flattened(part)]
    return [results]


def scalar_loss(results):
    """A real number: the sum of all floating elements of the results, with random weights."""
    loss, rng = 0, np.random.default_rng(2)
    for result in flattened(results):
        if result.dtype.kind in "fc":
            weights = rng.normal(size=(2, *result.shape))
            loss = loss + (np.real(result) * weights[0] + np.imag(result) * weights[1]).sum()
    return loss


def each(template, *choices):
    return [template.replace("$", one) for choice in choices for one in choice.split()]


_NAMES = set(arguments())
_ANY_REAL = """negative positive abs fabs square exp exp2 expm1 sin cos tan arctan sinh cosh tanh
    arcsinh cbrt sign floor ceil trunc rint round around copy real imag conj angle deg2rad rad2deg
    radians degrees nan_to_num"""
_BINARY = """add subtract multiply divide maximum minimum fmax fmin logaddexp hypot arctan2 copysign
    remainder fmod floor_divide divmod heaviside"""
_REDUCTIONS = "sum mean prod max min amax amin var std"

BY_ROW = [
    *each("np.$(x)", _ANY_REAL),
    *each("np.$(i)", _ANY_REAL),
    *each("np.$(p), np.$(i + 5)", "sqrt log log2 log10 log1p reciprocal"),
    *each("np.$(u), np.$(-u)", "arcsin arccos arctanh"),
    "np.arccosh(1 + p), np.arccosh(i + 5)",
    *each("np.$(n)", "abs square sign copy"),
    *each("np.$(b)", "abs copy square"),
    *each("np.$(x, y)", _BINARY),
    *each("np.$(x, 2), np.$(-1.5, y)", _BINARY),
    *each("np.$(x, [1, -2, 3, 0.5]), np.$(i, y)", _BINARY),
    *each("np.$(b, y), np.$(i, 3)", _BINARY),
    *each("p $ y, p $ 3, 2 $ y, x $ (i + 5), n $ u", "+ - * / ** % //"),
    "-x, +x, abs(x), x**0, x**2, p**-0.5, np.float_power(p, y), np.float_power(i, 2)",
    *each("special.$(3 * x), special.$(i + 5)", "expit erf erfc ndtr gammaln digamma"),
    "special.logit(u), special.ndtri(u), special.log_expit(9 * x), special.log_ndtr(9 * x)",
    "special.xlogy(x, p), special.xlogy(i, u), special.xlogy(x * b, p), special.xlogy(u, p)",
    "np.round(x, 1), np.round(100 * x, -1), np.round(7 * i, decimals=-1), np.angle(z, deg=True)",
    "np.clip(x, -0.5, 0.5), np.clip(x, None, y), np.clip(x, y, None), np.clip(0.1, x, x + p)",
    "np.clip(x, a_min=-0.5, a_max=0.5), x.clip(min=0), x.clip(max=[0, 1, 2, 3]), x.clip(0)",
    "np.clip(i, -1, None), np.clip(i, None, 2), np.clip(n, 120, 200), np.clip(i, -0.5, 0.5)",
    "np.where(b, x, y), np.where(x > 0, 1, y), np.where(i, x, [1, 2, 3, 4]), np.where(b, i, 0)",
    "np.select([x > 0.5, b], [x * y, 2], default=y), np.select([i > 0], [i])",
    "np.nan_to_num(np.where(b, x, [np.nan, np.inf, -np.inf, 0]), nan=1, posinf=2, neginf=-3)",
    "np.fmax(np.where(b, x, np.nan), y), np.fmin(y, np.where(b, x, np.nan))",
    "x.astype(np.float64), x.astype(int), i.astype(float), x.astype(bool), x.copy()",
    "x * np.full_like(x, 2) + np.ones_like(x) + np.zeros_like(i)",
    "np.concatenate([x[:, :0], np.ones((len(x), 1, 4)), x], 1)",
    "np.concatenate([x[:, :0], np.ones((len(x), 3, 4))], 1) * y, np.hstack([x[:, :0], y[:, :0]])",
    # Complex numbers
    *each("np.$(z)", "real imag conj abs angle exp log sign square reciprocal nan_to_num"),
    *each("np.$(z)", "sqrt sin cos tanh expm1 tan sinh cosh log1p exp2 log2 log10"),
    *each("np.$(z)", "arcsin arccos arctan arcsinh arccosh arctanh"),
    "z**y, p**z, z**z, 2**z, z**2, n**u",
    "z.real, z.imag, z.conj(), z * x, z * z, x / z, z + 1j * y, np.exp(1j * x), c @ z, a @ z",
    "z.sum(-1), z.mean(-1), z.prod(-1), z.var(-1), z.std(-1), np.linalg.norm(z, axis=-1)",
    "np.vecdot(z, z + x), np.cumprod(z, -1), np.einsum('bij,bjk->bik', c, z)",
    "np.linalg.solve(c, z), np.linalg.solve(a, z), np.linalg.inv(c), np.linalg.det(c)",
    "np.linalg.slogdet(c)",
    "np.linalg.cholesky(s + 0.1j * a), np.linalg.cholesky(s + 0.1j * a, upper=True)",
    # Reductions
    *each("np.$(x, -1), np.$(x, axis=(1, 2), keepdims=True), np.$(y, 1, out=None)", _REDUCTIONS),
    *each("np.$(i, -1), np.$(b, axis=1)", _REDUCTIONS),
    *each("np.$(n, 2)", _REDUCTIONS),
    *each("x.$(1), x.$(axis=-1, keepdims=True)", "sum mean prod max min var std"),
    *each("x.$(axis=-1, where=b), np.$(i, -1, where=[True, False, True, True])", "sum mean prod"),
    *each("np.$(x, -1, where=b), np.$(x, 1, ddof=1), np.$(x, 1, correction=1.5)", "var std"),
    *each("np.$(x, -1, mean=x.mean(-1, keepdims=True))", "var std"),
    *each("np.$(x, -1, initial=0.5), np.$(i, 1, initial=2)", "sum prod max min"),
    *each("np.$(x, -1, where=b, initial=0.5)", "sum prod max min"),
    *each("np.$(i, -1, float), np.$(b, -1, dtype=float)", "sum mean prod var std cumsum cumprod"),
    *each("np.$(x, -1), x.$(axis=1), np.$(i, 2), np.$(b, 1), np.$(n, -1)", "cumsum cumprod"),
    "np.cumprod(x * b, -1), np.prod(x * b, 1), np.cumprod(np.tile(1 + x / 9, 9), -1)",
    *each(
        "np.linalg.norm(x, $, -1), np.linalg.norm(n, $, 1)", "None 0 1 2 3 0.5 -2 np.inf -np.inf"
    ),
    *each("np.linalg.norm(x, ord=$, axis=(2, 1), keepdims=True)", "None 'fro' 1 -1 np.inf -np.inf"),
    "np.linalg.vector_norm(x, axis=(1, 2), ord=3), np.linalg.vector_norm(b, axis=1, keepdims=True)",
    "np.diff(x), np.diff(x, 2, axis=1), np.diff(x, n=0), np.diff(i), np.diff(b), np.diff(n)",
    "np.diff(x, prepend=0), np.diff(x, 2, 1, y, append=1.5)",
    "np.trace(x, axis1=1, axis2=2), np.trace(i, 1, -2, -1), np.trace(b, -1, 2, 1, dtype=float)",
    *each("np.$.reduce(x, -1), np.$.reduce(i, (1, 2), keepdims=True)", "add multiply maximum"),
    "np.minimum.reduce(x, axis=1), np.logaddexp.reduce(x, 2), np.logaddexp.reduce(i, 1)",
    *each("np.$.accumulate(x, -1), np.$.accumulate(n, axis=1)", "add multiply"),
    *each("np.$.outer(x, [[1, 2]]), np.$.outer(i, 2.5)", "add subtract multiply divide"),
    # Products and linear algebra
    "a @ x, x @ [1, 2, 3, 4], np.matmul(i, y.mT), b @ b.mT, i @ i.mT, x.dot(np.eye(4))",
    "np.dot(x, 2), np.dot(x, [1, 2, 3, 4]), np.inner(x, np.ones((2, 4))), np.inner(2, x)",
    "np.vecdot(x, y), np.vecdot(b, b), np.vecdot(i, [1, 2, 3, 4]), np.linalg.vecdot(x, y, axis=1)",
    *each(
        "np.matvec($, a[:, 0]), np.vecmat($[:, 1], x), np.matvec(x, i[:, 0])",
        "a c" if hasattr(np, "matvec") else "",
    ),
    "np.tensordot(x, np.arange(12).reshape(3, 4)), np.tensordot(x, [1, 2, 3], axes=(1, 0))",
    "np.einsum('bij,bkj->bik', x, y), np.einsum('bii->b', a), np.einsum('...j,...j', x, i)",
    "np.einsum('bij->bi', b), np.einsum('bij,bij,bik->bi', b, b, a), np.einsum('bij->bj', i)",
    "np.cross(a, [1, 2, 3]), np.cross(x, y, axis=1), np.cross(i, y.mT, 1, 2, 1)",
    "np.linalg.solve(a, x), np.linalg.solve(a, [1, 2, 3]), np.linalg.solve(a, i)",
    "np.linalg.solve(np.eye(3)[::-1] + 1, x), np.linalg.solve(a[:, :2, :2], x[:, :2])",
    *each(
        "np.linalg.$(a), np.linalg.$(x[:, :1, :1]), np.linalg.$(x[:, 1:, 2:])", "inv det slogdet"
    ),
    *each("np.linalg.$(i[..., :3] + 9 * np.eye(3, dtype=int))", "inv det slogdet"),
    "np.linalg.det(np.pad(x, [(0, 0), (1, 1), (1, 0)], 'wrap') + 2 * np.eye(5))",
    "np.linalg.slogdet(a).logabsdet, np.linalg.cholesky(s), np.linalg.cholesky(s, upper=True)",
    # Series, tables and statistics
    "windows(x, 2, -1), windows(x, (2, 3), (2, 1)), windows(i, (2, 2), axis=(2, 2))",
    "np.gradient(x, axis=-1), np.gradient(x, 0.5, axis=(1, 2), edge_order=2)",
    "np.gradient(x, [0, 1, 3, 3.5], axis=2), np.gradient(z, [0, 1, 3], axis=1, edge_order=2)",
    "np.interp(x, [-1, 0, 0.5, 2], [3, 1, 4, 1]), np.interp(x, [-1, 1], [0, 2], left=7, right=8)",
    "np.interp(9 * x, [3, 0, 1], [1, 5, 2], period=4), np.interp(x, [0], [1])",
    "np.interp(i, [0, 2], [1j, 2]), np.gradient(i, axis=1), np.gradient(z, 2, axis=1)",
    "np.searchsorted([-2, 0, 0, 1, 3], i), np.searchsorted([1, 0, 0], i, 'right', [1, 2, 0])",
    "np.polyval([2, 0, -1, 3], x), np.polyval([1, 2], i), np.polyval([0.5, 1], z)",
    "np.average(x, -1), np.average(x, 1, p, True), np.average(i, 2, [1, 2, 3, 4], keepdims=True)",
    "np.average(x, (2, 1), np.arange(12).reshape(4, 3), returned=True)",
    *each(
        "np.$(np.where(b, x, np.nan), -1), np.$(i, 1, keepdims=True), np.$(x, 2, where=b)",
        "nansum nanmean",
    ),
    # Moving elements
    "x[:, 1], x[..., ::-2], x[:, [0, 0, 2]], x[:, None, -1], x[..., [True, False, True, True]]",
    "np.take_along_axis(x, k, -1), np.take_along_axis(x, k % 3 - 1, axis=2)",
    "np.take_along_axis(x, y.argmax(1, keepdims=True), 1), np.take_along_axis(b, k, 2)",
    "x[np.arange(len(x)), k[:, 0, 0] % 3], x[np.arange(len(x))[:, None], 1, k[:, 0]]",
    "np.take(x, [[2, 0], [2, -1]], axis=1), np.take(x, 1, -1), np.take(x, [True, False], 2)",
    *each("np.take(x, [-5, 1, 7], 2, mode='$')", "wrap clip"),
    "x.reshape(len(x), -1), np.reshape(i, (-1, 4, 3)), np.broadcast_to(x[:, :1], (len(x), 5, 4))",
    "x.transpose(0, 2, 1), np.transpose(b, axes=(0, -1, 1))",
    "np.swapaxes(x, 1, 2), x.mT, np.matrix_transpose(x), np.linalg.matrix_transpose(x)",
    "np.moveaxis(x, 1, -1), np.moveaxis(x, source=[1, 2], destination=[2, 1])",
    "np.expand_dims(x, (1, -1)), np.squeeze(x[:, :1], axis=1), np.atleast_3d(x[:, 0])",
    "np.atleast_1d(x), np.atleast_2d(x, i), np.broadcast_arrays(x[:, :1], i, 2.0)[:2]",
    "np.flip(x, -1), np.flip(x, axis=(1, 2)), np.fliplr(x)",
    "np.split(x, 2, -1), np.split(x, [1, 3], axis=2), np.hsplit(x, 3), np.hsplit(i, [1])",
    "np.array_split(x, 3, -1), np.array_split(x, indices_or_sections=[3, 1], axis=2)",
    "np.concatenate([x, i, b], 1), np.concatenate((i, b), axis=-1, dtype=float)",
    "np.stack([x, y], 1), np.stack([b, b], axis=-1), np.stack([i, i], 2, dtype=float)",
    "np.hstack([x, y]), np.dstack([x, y[..., 0]]), np.column_stack([x[:, 0], y[:, 0, 0]])",
    "np.append(x, y, axis=-1), np.append(i, values=x, axis=1)",
    "np.roll(x, 1, -1), np.roll(x, shift=(1, -2), axis=(1, 2)), np.roll(b, (1, 1), 2)",
    "np.repeat(x, 2, 1), x.repeat([1, 0, 3], axis=1), np.repeat(i, repeats=2, axis=-1)",
    "np.tile(x, 2), np.tile(x, reps=(1, 2, 3)), np.tile(b, (2, 1))",
    *each("np.pad(x, [(0, 0), (1, 0), (2, 5)], '$')", "constant edge reflect symmetric wrap"),
    "np.pad(i, [(0, 0), (1, 1), (0, 2)], constant_values=(7, 8)), np.pad(b, [(0,), (1,), (1,)])",
    "np.diagonal(x, 0, 1, 2), np.diagonal(x, offset=2, axis1=-2, axis2=-1), x.diagonal(-1, 2, 1)",
    *each("np.$(x), np.$(x, 1), np.$(b, k=-1), np.$(i)", "triu tril"),
]

ACROSS_ROWS = [
    "np.add.reduce(x), np.logaddexp.reduce(x, None), np.add.accumulate(x), np.subtract.outer(u, x)",
    *each("np.$(x), np.$(x, axis=None, keepdims=True), np.$(x[0, 0, 0]), np.$(i, 0)", _REDUCTIONS),
    *each("np.$(x), np.$(x[0, 0, 0]), np.$(x, 0)", "cumsum cumprod"),
    "np.linalg.norm(x), np.linalg.norm(n[0, 0]), np.linalg.norm(x[0], 1), np.linalg.vector_norm(x)",
    "np.outer(x[0, 0], y[0]), np.outer([1, 2], x), np.outer(b[0, 0], b[1, 0]), np.outer(2, i)",
    "np.trace(x), np.dot(x, y.mT), np.dot(x[0, 0], y[0, 0]), np.inner(x, y)",
    "np.tensordot(x, y, 3), np.tensordot(x, y, ([0, 2], [0, 2])), np.einsum('bij,cij', x, y)",
    "np.linalg.solve(a[0], x[0, :, 0]), np.linalg.solve([[0, 2], [1, 1]], x[0, :2])",
    *each(
        "np.convolve(x[0, 0], y[0, 0, :2], '$'), np.convolve(x[0, 0], y.ravel(), mode='$'), "
        "np.correlate(z.ravel(), z[0, 0], '$'), np.correlate(z[0, 0], x.ravel()[:7], '$')",
        "full same valid",
    ),
    "np.convolve(x[0, 0], 2), np.convolve([1, 2], i[0, 0]), np.correlate(x[0, 0], y[0, 0])",
    "np.gradient(x[0], p[0, 0, 0]), np.gradient(x[0, 0], p[0, 0].cumsum(), edge_order=2)",
    "np.gradient(x[0, 0, :2]), windows(x[0], (2, 2)), np.polyval(x[0, 0], y)",
    "np.average(x, weights=p), np.average(x), np.nansum(x), np.nanmean(x)",
    "np.interp(5 * u, p[0, 0].cumsum(), x[0, 0]), np.interp(p[0, 0, 0], p[1, 0].cumsum(), z[0, 0])",
    "np.cov(x[0]), np.cov(x[0], y[0], False, ddof=0), np.cov(x[0, 0]), np.cov(z[0], bias=True)",
    "np.cov(x[0, 0], y[0, 0], fweights=[1, 2, 3, 1], aweights=p[0, 0]), np.cov(i[0], rowvar=False)",
    "np.corrcoef(x[0]), np.corrcoef(x[0, 0], y[0, 0]), np.corrcoef(z[0], rowvar=False)",
    "x.T, np.transpose(x), np.flip(x), np.flipud(x), np.squeeze(x[:1, :1]), x.ravel(), x.flatten()",
    "np.ravel(x, 'F'), np.reshape(x, (4, 6), order='F'), np.roll(x, 5), np.repeat(x, 2)",
    "np.take(x, [0, 23]), np.take(x[0, 0], k), np.take_along_axis(x, k[0, 0], None), x[0, 0][k]",
    "np.tile(x[0, 0], (2, 1, 2)), np.tile(x[0, 0, 0], 2), np.pad(x[0], 1), np.triu(x[0, 0])",
    *each("np.diag(x[0, 0], $), np.diag(x[0], k=$), np.diag(b[0, 0], $)", "0 1 -2"),
    "np.diag(np.where(b[0, 0], x[0, 0], -np.inf)) > -1",
    "np.vstack([x[0, 0, 0], 2.0]), np.vstack([x[0], y[0, 0], [1, 2, 3, 4]]), np.vsplit(x, 2)",
    "np.hstack([1.0, x[0, 0], [2, 3]]), np.column_stack([x[0, 0, 0], 1]), np.dstack([x[0, 0]])",
    "np.concatenate([x, a], axis=None), np.concatenate([x[0, 0], [1, 2]]), np.concatenate(x)",
    "np.stack([x[0, 0, 0], 1.0]), np.append(x, 1), np.append([1, 2], x[0, 0, 0])",
    *each("np.atleast_$d(x[0, 0, 0], x[0, 0], x[0])", "1 2 3"),
]

TAPE_ONLY = [
    "np.sort(x), np.sort(x, 0), np.sort(x, axis=None), np.sort(i, kind='stable'), np.sort(b)",
    "np.linalg.eigh(s)[0], np.linalg.eigh(s, UPLO='U').eigenvalues, np.linalg.eigvalsh(s, 'L')",
    "np.linalg.eigh(s)[1], np.linalg.eigh(s, 'U').eigenvectors",
    "np.linalg.eigh(c)[0], abs(np.linalg.eigh(c)[1]), abs(np.linalg.eigh(c, 'U')[1])",
    *each("np.fft.rfft(x, $), np.fft.rfft(x, $, 1, 'ortho'), np.fft.rfft(i, n=$)", "None 2 3 6 7"),
    *each("np.fft.irfft(z, $), np.fft.irfft(z, $, axis=1, norm='forward')", "None 2 3 6 7 10"),
    *each("np.fft.$(z), np.fft.$(x, 5, 1), np.fft.$(z, 3, norm='ortho')", "fft ifft irfft"),
    "np.linalg.eigh(c)[1], np.linalg.eigh(c, 'U')[1], np.linalg.eigvalsh(c, 'U')",
    "x[b], x[np.where(b)], np.sum(n, dtype=np.uint8)",
    *each("np.$(x[:0], 0), np.$(x[:0], 1)", "sum prod cumsum cumprod"),
    "np.max(x[:0], 0, initial=1), np.linalg.norm(x[:0], axis=0), np.var(x[:0], 1)",
]
