"""Backward passes for you to write, in the order of the chapters. README.md has hints.

Copy this file, and work in the copy. Each `NAME_forward` returns its result and a cache. Its
`NAME_backward` gets the gradient of that result and the cache, and returns one gradient for each
argument of the forward pass. Work the derivatives out yourself: call no tape, take no finite
differences, and import no library that differentiates. To grade the first:

    python examples/exercises/grade.py answers.py ratio
"""

import numpy as np

from nnrnn import Cell, Parameter, Recurrent, Saved, detach, log_softmax, sigmoid, softmax

B, T, D, H = 2, 5, 3, 4  # batch, time, input, hidden: all different, so a lost transpose shows


def normal(*shapes):
    rng = np.random.default_rng(0)
    return tuple(rng.normal(scale=0.7, size=shape) for shape in shapes)


class HandWritten(Cell):
    """The base of the two cells. Without a `step_backward` they refuse to fall back on the tape."""

    def project(self, x):
        if self.step_backward is None:
            raise NotImplementedError(f"your turn: write {type(self).__name__}.step_backward")
        return x @ self.u.T


# Chapter 1. Three ops, element by element


def ratio_forward(x, w):
    a = x * w
    b = a + 1
    return a / b, (x, w, a, b)


def ratio_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dw")


def ratio_inputs():
    return np.array([3.0, -1.0]), np.array([2.0, 0.5])


# Chapter 2. A gate


def gate_forward(x, w_gate, w_value):
    gate = sigmoid(x @ w_gate.T)
    value = np.tanh(x @ w_value.T)
    return gate * value, (x, w_gate, w_value, gate, value)


def gate_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dw_gate, dw_value")


def gate_inputs():
    return normal((B, D), (H, D), (H, D))


# Chapter 3. Normalising by the root mean square


def rms_norm_forward(x, weight):
    r = ((x * x).mean(axis=-1, keepdims=True) + 1e-5) ** -0.5
    n = x * r
    return n * weight, (weight, r, n)


def rms_norm_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dweight")


def rms_norm_inputs():
    return normal((B, H), (H,))


# Chapter 4. An RNN that keeps most of its old state


def leaky_rnn_forward(x, h, u, w):
    history, outputs = [], []
    for t in range(x.shape[1]):
        h_prev = h
        g = np.tanh(x[:, t] @ u.T + h_prev @ w.T)
        h = 0.8 * h_prev + 0.2 * g
        history.append((t, h_prev, g))
        outputs.append(h)
    return np.stack(outputs, axis=1), (x, u, w, history)


def leaky_rnn_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dh, du, dw")


def leaky_rnn_inputs():
    return normal((B, T, D), (B, H), (H, D), (H, H))


# Chapter 5. The loss of a model that predicts each character from the one before


def bigram_forward(ids, targets, table, temperature):
    rows = table[ids]
    log_p = log_softmax(rows / temperature, axis=-1)
    loss = -log_p[np.arange(len(ids)), targets].mean()
    return loss, (ids, targets, table, temperature, rows, np.exp(log_p))


def bigram_backward(dloss, cache):
    raise NotImplementedError("your turn: return None, None, dtable, dtemperature")


def bigram_inputs():
    return np.array([2, 0, 2, 3, 0]), np.array([0, 2, 3, 0, 1]), *normal((4, 4)), np.array(0.7)


# Chapter 6. The last state of a long run, as a function of the initial state alone

LONG_INPUT, RECURRENT_WEIGHT = normal((30, H), (H, H))
RECURRENT_WEIGHT *= 0.5  # small enough for the gradient to vanish


def first_state_forward(h):
    states = []
    for x_t in LONG_INPUT:
        h = np.tanh(x_t + h @ RECURRENT_WEIGHT.T)
        states.append(h)
    return h, states


def first_state_backward(dy, cache):
    raise NotImplementedError("your turn: return dh")


def first_state_inputs():
    return normal((H,))


# Chapter 7. An LSTM that writes as much as it forgets: its input gate is 1 - f


def coupled_lstm_forward(x, h, c, u, w):
    history, outputs = [], []
    for t in range(x.shape[1]):
        h_prev, c_prev = h, c
        f, g, o = np.split(x[:, t] @ u.T + h_prev @ w.T, 3, axis=-1)
        f, g, o = sigmoid(f), np.tanh(g), sigmoid(o)
        c = f * c_prev + (1 - f) * g
        tanh_c = np.tanh(c)
        h = o * tanh_c
        history.append((t, h_prev, c_prev, f, g, o, tanh_c))
        outputs.append(h)
    return np.stack(outputs, axis=1), (x, u, w, history)


def coupled_lstm_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dh, dc, du, dw")


def coupled_lstm_inputs():
    return normal((B, T, D), (B, H), (B, H), (3 * H, D), (3 * H, H))


# Chapter 7. One step of a GRU whose reset gate comes before the product


def gru_forward(x, h_prev, w_r, w_z, w_n):
    x_r, x_z, x_n = np.split(x, 3, axis=-1)
    r, z = sigmoid(x_r + h_prev @ w_r.T), sigmoid(x_z + h_prev @ w_z.T)
    n = np.tanh(x_n + (r * h_prev) @ w_n.T)
    return z * h_prev + (1 - z) * n, (h_prev, w_r, w_z, w_n, r, z, n)


def gru_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dh_prev, dw_r, dw_z, dw_n")


def gru_inputs():
    return normal((B, 3 * H), (B, H), (H, H), (H, H), (H, H))


# Chapter 8. An LSTM's last cell state, with the gates given


def memory_forward(f, i, g, c):
    history = []
    for t in range(f.shape[1]):
        history.append((t, c))
        c = f[:, t] * c + i[:, t] * g[:, t]
    return c, (f, i, g, history)


def memory_backward(dy, cache):
    raise NotImplementedError("your turn: return df, di, dg, dc")


def memory_inputs():
    f, i, g, c = normal(*[(B, T, H)] * 3, (B, H))
    return sigmoid(f + 3), sigmoid(i), np.tanh(g), c


# Chapter 9. An RNN that skips the steps where the mask is false. There, x is NaN.


def masked_rnn_forward(x, mask, h, u, w):
    history, outputs = [], []
    for t in range(x.shape[1]):
        h_prev, taken = h, mask[:, t, None]
        new = np.tanh(x[:, t] @ u.T + h_prev @ w.T)
        h = np.where(taken, new, h_prev)
        history.append((t, taken, h_prev, new))
        outputs.append(np.where(taken, new, 0))
    return np.stack(outputs, axis=1), (x, u, w, history)


def masked_rnn_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, None for the mask, dh, du, dw")


def masked_rnn_inputs():
    x, *rest = normal((B, T, D), (B, H), (H, D), (H, H))
    mask = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]], bool)
    return np.where(mask[..., None], x, np.nan), mask, *rest


# Chapter 10. Truncated BPTT. The state runs on, but no gradient crosses a cut.

CHUNK = 2  # the cuts come before steps 2, 4 and so on


def truncated_rnn_forward(x, h, u, w):
    history, outputs = [], []
    for t in range(x.shape[1]):
        is_cut = t > 0 and t % CHUNK == 0
        h_prev = detach(h) if is_cut else h  # the same values, which count as a constant
        h = np.tanh(x[:, t] @ u.T + h_prev @ w.T)
        history.append((t, h_prev, h))
        outputs.append(h)
    return np.stack(outputs, axis=1), (x, u, w, history)


def truncated_rnn_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dh, du, dw")


def truncated_rnn_inputs():
    return normal((B, T, D), (B, H), (H, D), (H, H))


# Chapter 10. An RNN that saves its state only before steps 0, 3, 6 and so on


def checkpointed_rnn_forward(x, h, u, w):
    checkpoints, outputs = [], []
    for t in range(x.shape[1]):
        if t % 3 == 0:
            checkpoints.append((t, h))
        h = np.tanh(x[:, t] @ u.T + h @ w.T)
        outputs.append(h)
    return np.stack(outputs, axis=1), (x, u, w, checkpoints)


def checkpointed_rnn_backward(dy, cache):
    raise NotImplementedError("your turn: return dx, dh, du, dw")


def checkpointed_rnn_inputs():
    return normal((B, T, D), (B, H), (H, D), (H, H))


# Chapter 11. One line of this cell's backward step is wrong. Use the check's report to find it.


class MinimalCell(HandWritten):
    """The minimal gated unit (Zhou et al., 2016), whose one gate both resets and updates."""

    gates = ("f", "g")  # for the report: the two halves of u

    def __init__(self, input_size=D, hidden_size=H):
        super().__init__(input_size, {"h": hidden_size})
        shapes = (2 * hidden_size, input_size), *[(hidden_size, hidden_size)] * 2
        self.u, self.w_f, self.w_g = map(Parameter, normal(*shapes))

    def step(self, x, state):
        (h_prev,) = state
        x_f, x_g = np.split(x, 2, axis=-1)
        f = sigmoid(x_f + h_prev @ self.w_f.T)  # (1)
        seen = f * h_prev  # (2)
        g = np.tanh(x_g + seen @ self.w_g.T)  # (3)
        h = (1 - f) * h_prev + f * g  # (4)
        return (h,), Saved(h_prev=h_prev, f=f, seen=seen, g=g)

    def step_backward(self, s, dstate):
        (dh,) = dstate
        dh_prev, df, dg = dh * (1 - s.f), dh * (s.g - s.h_prev), dh * s.f  # (4)
        dx_g = dg * (1 - s.g * s.g)  # (3)
        dseen = dx_g @ self.w_g
        df = dseen * s.h_prev  # (2)
        dh_prev = dh_prev + dseen * s.f
        dx_f = df * s.f * (1 - s.f)  # (1)
        dh_prev = dh_prev + dx_f @ self.w_f
        dweights = {"w_f": dx_f.T @ s.h_prev, "w_g": dx_g.T @ s.seen}
        return np.concatenate([dx_f, dx_g], axis=-1), (dh_prev,), dweights


# Over several steps an error spreads to every gradient. Over one, some may still be right:
#     nnrnn check answers.py:one_step
one_step = Recurrent(MinimalCell())


def one_step_inputs():
    x, h = normal((B, 1, D), (B, H))
    return x, (h,)


# Chapter 12. A cell whose units each learn how fast to forget


class LeakyCell(HandWritten):
    def __init__(self, input_size=D, hidden_size=H):
        super().__init__(input_size, {"h": hidden_size})
        shapes = (hidden_size, input_size), (hidden_size, hidden_size), (hidden_size,)
        self.u, self.w, self.leak = map(Parameter, normal(*shapes))

    def step(self, x, state):
        (h_prev,) = state
        rate = sigmoid(self.leak)
        g = np.tanh(x + h_prev @ self.w.T)
        return (h_prev + rate * (g - h_prev),), Saved(h_prev=h_prev, rate=rate, g=g)

    def step_backward(self, s, dstate):
        raise NotImplementedError('your turn: return dx, (dh_prev,), {"w": dw, "leak": dleak}')


# Chapter 13. An RNN in which each unit feeds back only to itself. Loop forward in time, once.

ONLINE_INPUT = normal((T, H))[0]


def online_forward(w, bias):
    h, outputs = np.zeros(H), []
    for x_t in ONLINE_INPUT:
        h = np.tanh(x_t + w * h + bias)
        outputs.append(h)
    return np.stack(outputs), (w, bias)


def online_backward(dy, cache):
    raise NotImplementedError("your turn: return dw, dbias")


def online_inputs():
    return normal((H,), (H,))


# Chapter 14. Self-attention over one sequence, in which no position sees a later one


def causal_attention_forward(queries, keys, values):
    scores = queries @ keys.T / keys.shape[1] ** 0.5
    p = softmax(np.where(np.tri(len(keys), dtype=bool), scores, -np.inf), axis=-1)
    return p @ values, (queries, keys, values, p)


def causal_attention_backward(dy, cache):
    raise NotImplementedError("your turn: return dqueries, dkeys, dvalues")


def causal_attention_inputs():
    return normal((T, H), (T, H), (T, D))


# Chapter 15. A linear recurrence. Write no loop over time: call parallel_scan.


def parallel_scan(a, b):
    a, b, reach = a.copy(), b.copy(), 1
    while reach < b.shape[1]:
        b[:, reach:] = a[:, reach:] * b[:, :-reach] + b[:, reach:]
        a[:, reach:] = a[:, reach:] * a[:, :-reach]
        reach *= 2
    return b


def linear_forward(a, b):
    h = parallel_scan(a, b)
    return h, (a, h)


def linear_backward(dy, cache):
    raise NotImplementedError("your turn: return da, db")


def linear_inputs():
    return normal((B, T, H), (B, T, H))
