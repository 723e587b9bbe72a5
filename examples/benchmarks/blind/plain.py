"""Run a plain central difference on every case, to compare nnrnn's checker with.

It nudges each element by 1e-6 in float64, under a random upstream gradient, and has the default
tolerances of `torch.autograd.gradcheck`.
"""

import argparse
from collections import Counter

import jax
import numpy as np
import torch
from cases import CASES
from verify import arrays_of, claimed, forward_of, plain

STEP, ABSOLUTE, RELATIVE = 1e-6, 1e-5, 1e-3


def jacobians(forward, arrays):
    """For each array, how every output changes with each of its elements."""
    for i, array in enumerate(arrays):
        rows = []
        for j in range(array.size):
            sides = []
            for step in (STEP, -STEP):
                moved = array.copy()
                moved.flat[j] += step
                sides.append(np.concatenate(forward([*arrays[:i], moved, *arrays[i + 1 :]]), None))
            rows.append((sides[0] - sides[1]) / (2 * STEP))
        yield np.array(rows)


def alarms(case, seeds, known):
    """For each seed, whether the case's gradients differ from the central differences."""
    if case.make not in known:  # twins have the same forward pass
        subject = case.build()
        jax.config.update("jax_enable_x64", True)
        forward, arrays = forward_of(case.form, subject), arrays_of(subject)
        known.clear()
        known[case.make] = forward(arrays), list(jacobians(forward, arrays))
    outputs, slopes = known[case.make]
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        dys = [rng.normal(size=y.shape) for y in outputs]
        yield not all(
            np.allclose(
                plain(grad).ravel(), jacobian @ np.concatenate(dys, None), RELATIVE, ABSOLUTE
            )
            for grad, jacobian in zip(claimed(case, dys), slopes, strict=True)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3, help="upstream gradients for each case")
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    counts, known = Counter(), {}
    for case in CASES:
        with np.errstate(all="ignore"):
            count = sum(alarms(case, seeds, known))
        counts["caught" if case.bug else "false alarms"] += count
        counts["missed" if case.bug else "passed"] += seeds - count
        if wrong := seeds - count if case.bug else count:
            print(
                f"{'missed' if case.bug else 'false alarm'}: {case.name}, {wrong} of {seeds} seeds"
            )
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


if __name__ == "__main__":
    main()
