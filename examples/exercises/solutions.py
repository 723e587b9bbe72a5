"""The answers to problems.py. To grade them:

python examples/exercises/grade.py examples/exercises/solutions.py
"""

import numpy as np
import problems
from problems import *  # noqa: F403  (the forward passes and their inputs)


def ratio_backward(dy, cache):
    x, w, a, b = cache
    db = -dy * a / (b * b)
    da = dy / b + db  # read by the division and by the sum
    return da * w, da * x


def gate_backward(dy, cache):
    x, w_gate, w_value, gate, value = cache
    da_gate = dy * value * gate * (1 - gate)
    da_value = dy * gate * (1 - value * value)
    dx = da_gate @ w_gate + da_value @ w_value  # two readers
    return dx, da_gate.T @ x, da_value.T @ x


def rms_norm_backward(dy, cache):
    weight, r, n = cache
    dn = dy * weight
    dx = r * (dn - n * (dn * n).mean(axis=-1, keepdims=True))  # no shift to take out
    return dx, (dy * n).sum(axis=0)


def leaky_rnn_backward(dy, cache):
    x, u, w, history = cache
    dx, dh, du, dw = np.zeros_like(x), 0, 0, 0
    for t, h_prev, g in reversed(history):
        dh = dh + dy[:, t]  # sum 1
        da = 0.2 * dh * (1 - g * g)
        dx[:, t] = da @ u
        du, dw = du + da.T @ x[:, t], dw + da.T @ h_prev  # sum 2
        dh = 0.8 * dh + da @ w  # h_prev was read by the leak and by the product
    return dx, dh, du, dw


def bigram_backward(dloss, cache):
    ids, targets, table, temperature, rows, p = cache
    dz = dloss * (p - np.eye(len(table))[targets]) / len(ids)
    dtable = np.zeros_like(table)
    np.add.at(dtable, ids, dz / temperature)  # a row that was read twice gets both gradients
    return None, None, dtable, -(dz * rows).sum() / temperature**2


def first_state_backward(dy, cache):
    dh = dy
    for h in reversed(cache):
        jacobian = (1 - h * h)[:, None] * problems.RECURRENT_WEIGHT
        dh = dh @ jacobian
    return dh


def coupled_lstm_backward(dy, cache):
    x, u, w, history = cache
    dx, dh, dc, du, dw = np.zeros_like(x), 0, 0, 0, 0
    for t, h_prev, c_prev, f, g, o, tanh_c in reversed(history):
        dh = dh + dy[:, t]
        dc = dc + dh * o * (1 - tanh_c * tanh_c)
        df, dg, do = dc * (c_prev - g), dc * (1 - f), dh * tanh_c  # f was read twice
        da = np.concatenate([df * f * (1 - f), dg * (1 - g * g), do * o * (1 - o)], axis=-1)
        dx[:, t] = da @ u
        du, dw = du + da.T @ x[:, t], dw + da.T @ h_prev
        dh, dc = da @ w, dc * f
    return dx, dh, dc, du, dw


def gru_backward(dy, cache):
    h_prev, w_r, w_z, w_n, r, z, n = cache
    da_n = dy * (1 - z) * (1 - n * n)
    dproduct = da_n @ w_n  # of r * h_prev
    da_r = dproduct * h_prev * r * (1 - r)
    da_z = dy * (h_prev - n) * z * (1 - z)
    dh_prev = dy * z + dproduct * r + da_r @ w_r + da_z @ w_z  # four readers
    dx = np.concatenate([da_r, da_z, da_n], axis=-1)
    return dx, dh_prev, da_r.T @ h_prev, da_z.T @ h_prev, da_n.T @ (r * h_prev)


def memory_backward(dy, cache):
    f, i, g, history = cache
    df, di, dg, dc = np.zeros_like(f), np.zeros_like(i), np.zeros_like(g), dy
    for t, c_prev in reversed(history):
        df[:, t], di[:, t], dg[:, t] = dc * c_prev, dc * g[:, t], dc * i[:, t]
        dc = dc * f[:, t]  # only the forget gate stands in the way
    return df, di, dg, dc


def masked_rnn_backward(dy, cache):
    x, u, w, history = cache
    dx, dh, du, dw = np.zeros_like(x), 0, 0, 0
    for t, taken, h_prev, new in reversed(history):
        # Zero times NaN is NaN, so select after multiplying by the slope, and select x too.
        da = np.where(taken, (dh + dy[:, t]) * (1 - new * new), 0)
        dx[:, t] = da @ u
        du, dw = du + da.T @ np.where(taken, x[:, t], 0), dw + da.T @ h_prev
        dh = np.where(taken, da @ w, dh)  # a skipped step copied the state
    return dx, None, dh, du, dw


def truncated_rnn_backward(dy, cache):
    x, u, w, history = cache
    dx, dh, du, dw = np.zeros_like(x), 0, 0, 0
    for t, h_prev, h in reversed(history):
        da = (dh + dy[:, t]) * (1 - h * h)
        dx[:, t] = da @ u
        du, dw = du + da.T @ x[:, t], dw + da.T @ h_prev  # a constant h_prev still multiplies w
        is_cut = t > 0 and t % problems.CHUNK == 0
        dh = 0 if is_cut else da @ w
    return dx, dh, du, dw


def checkpointed_rnn_backward(dy, cache):
    x, u, w, checkpoints = cache
    dx, dh, du, dw = np.zeros_like(x), 0, 0, 0
    for start, h in reversed(checkpoints):
        history = []
        for t in range(start, min(start + 3, x.shape[1])):  # the forward pass again
            h_prev, h = h, np.tanh(x[:, t] @ u.T + h @ w.T)
            history.append((t, h_prev, h))
        for t, h_prev, h in reversed(history):
            da = (dh + dy[:, t]) * (1 - h * h)
            dx[:, t], dh = da @ u, da @ w  # dh goes on past the checkpoint: nothing is cut
            du, dw = du + da.T @ x[:, t], dw + da.T @ h_prev
    return dx, dh, du, dw


class MinimalCell(problems.MinimalCell):
    """Over one step, `w_g` is right and `w_f` is wrong, so look between `dx_g` and `dx_f`."""

    def step_backward(self, s, dstate):
        (dh,) = dstate
        dh_prev, df, dg = dh * (1 - s.f), dh * (s.g - s.h_prev), dh * s.f  # (4)
        dx_g = dg * (1 - s.g * s.g)  # (3)
        dseen = dx_g @ self.w_g
        df = df + dseen * s.h_prev  # (2). The fix: (4) read f too, so add to its gradient
        dh_prev = dh_prev + dseen * s.f
        dx_f = df * s.f * (1 - s.f)  # (1)
        dh_prev = dh_prev + dx_f @ self.w_f
        dweights = {"w_f": dx_f.T @ s.h_prev, "w_g": dx_g.T @ s.seen}
        return np.concatenate([dx_f, dx_g], axis=-1), (dh_prev,), dweights


class LeakyCell(problems.LeakyCell):
    def step_backward(self, s, dstate):
        (dh,) = dstate
        da = dh * s.rate * (1 - s.g * s.g)
        drate = (dh * (s.g - s.h_prev)).sum(axis=0)  # every row read the same rate
        dh_prev = dh * (1 - s.rate) + da @ self.w
        return da, (dh_prev,), {"w": da.T @ s.h_prev, "leak": drate * s.rate * (1 - s.rate)}


def online_backward(dy, cache):
    w, bias = cache
    # The sensitivities by_w and by_bias are each unit's derivatives with respect to w and bias.
    h = by_w = by_bias = dw = dbias = 0
    for x_t, dy_t in zip(problems.ONLINE_INPUT, dy, strict=True):
        h_prev, h = h, np.tanh(x_t + w * h + bias)
        by_w = (1 - h * h) * (h_prev + w * by_w)
        by_bias = (1 - h * h) * (1 + w * by_bias)
        dw, dbias = dw + dy_t * by_w, dbias + dy_t * by_bias
    return dw, dbias


def causal_attention_backward(dy, cache):
    queries, keys, values, p = cache
    dp = dy @ values.T
    dscores = p * (dp - (p * dp).sum(axis=-1, keepdims=True))  # zero where p is: in the future
    dproducts = dscores / keys.shape[1] ** 0.5
    return dproducts @ keys, dproducts.T @ queries, p.T @ dy


def linear_backward(dy, cache):
    a, h = cache
    zero = np.zeros_like(a[:, :1])
    a_next = np.concatenate([a[:, 1:], zero], axis=1)
    h_prev = np.concatenate([zero, h[:, :-1]], axis=1)
    dh = problems.parallel_scan(a_next[:, ::-1], dy[:, ::-1])[:, ::-1]
    return dh * h_prev, dh
