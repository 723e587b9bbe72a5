"""An ODE-RNN (Rubanova, Chen and Duvenaud, 2019) that predicts a wave seen at irregular times.

At each observation the hidden state jumps, as an RNN's does. Until the next one it follows a learnt
differential equation. The solver is a `while_loop` inside the cell's step, so each sequence takes
as many steps as its own gap needs, and the gradient goes back through the steps that were taken.
"""

import argparse

import numpy as np

import nnrnn
from nnrnn import Linear, Network, Recurrent, mse_loss


def solve(field, h, gap, tolerance):
    """Follow `dh/dt = tanh(field(h))` for a time `gap`, by the Bogacki-Shampine method.

    Each step has a result of third order, and one of second order that tells its error.
    """

    def has_time_left(state, field):
        return state["left"][:, 0] > 0

    def try_a_step(state, field):
        h, left, k1 = state["h"], state["left"], state["slope"]
        dt = np.minimum(state["dt"], left)
        k2 = np.tanh(field(h + dt / 2 * k1))
        k3 = np.tanh(field(h + 3 * dt / 4 * k2))
        new = h + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = np.tanh(field(new))
        difference = dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72
        # The solution does not depend on the choice of steps, so that choice gets no gradient.
        error = nnrnn.detach(abs(difference).max(axis=1, keepdims=True)) / tolerance
        accepted = error <= 1
        return {
            "h": np.where(accepted, new, h),
            "slope": np.where(accepted, k4, k1),
            "left": np.where(accepted, left - dt, left),
            "dt": nnrnn.detach(dt) * np.clip(0.9 / np.cbrt(error + 1e-9), 0.2, 5),
        }

    start = {"h": h, "slope": np.tanh(field(h)), "left": gap, "dt": np.full_like(gap, 0.1)}
    weights = {"field": field}
    return nnrnn.while_loop(has_time_left, try_a_step, start, max_steps=10_000, weights=weights)[
        "h"
    ]


class ODECell(nnrnn.Cell):
    """Reads a value and the gap to the next one. Its state is that at the end of the gap."""

    def __init__(self, size, tolerance=1e-3):
        super().__init__(2, {"h": size})
        self.jump, self.field = Linear(size + 1, size), Linear(size, size)
        self.tolerance = tolerance

    def step(self, x, state):
        value, gap = x[:, :1], x[:, 1:]
        h = np.tanh(self.jump(np.concatenate([state.h, value], axis=1)))
        return (solve(self.field, h, gap, self.tolerance),), nnrnn.Saved()


def waves(rng, count, steps=20):
    """Pairs of a value and the gap that follows it, and the value after each gap."""
    times = rng.uniform(0.1, 2, (count, steps + 1)).cumsum(axis=1)
    values = np.sin(times + rng.uniform(0, 2 * np.pi, (count, 1)))
    return np.stack([values[:, :-1], np.diff(times)], axis=-1), values[:, 1:, None]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    rng = np.random.default_rng(args.seed)
    (x, y), (test_x, test_y) = waves(rng, 256), waves(rng, 500)
    nnrnn.manual_seed(args.seed)
    model = Network(Recurrent(ODECell(16)), Linear(16, 1), readout="every_step")
    model.compile(nnrnn.compiler.available())
    optimizer = nnrnn.optim.Adam(model.parameters(), lr=0.01)
    nnrnn.fit(model, x, y, loss=mse_loss, optimizer=optimizer, epochs=args.epochs, batch_size=32)

    print(f"test error, repeating the last value: {np.mean((test_x[..., :1] - test_y) ** 2):.4f}")
    print(f"test error: {mse_loss(nnrnn.predict(model, test_x), test_y):.4f}")


if __name__ == "__main__":
    main()
