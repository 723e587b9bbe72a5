"""Average time series that are out of step with each other, by soft dynamic time warping.

Soft-DTW (Cuturi and Blondel, 2017) is a smooth minimum, over all alignments of two series, of their
squared distance. It fills a table in which each entry follows from three of its neighbours:

    R[i, j] = (a[i] - b[j])**2 + softmin(R[i - 1, j - 1], R[i - 1, j], R[i, j - 1])

That is a scan over `j` inside a scan over `i`. Its gradient moves the average toward the series.
"""

import argparse

import numpy as np

import nnrnn

FAR = 1e30  # the cost of an entry outside the table


def next_entry(neighbours, left, gamma):
    distance, diagonal, above = neighbours
    best = -gamma * nnrnn.logsumexp(np.stack([diagonal, above, left], axis=1) / -gamma, axis=1)
    return distance + best, distance + best


def next_row(a, state, b, gamma):
    corner, above = state
    diagonal = np.concatenate([corner[:, None], above[:, :-1]], axis=1)
    edge = np.full_like(corner, FAR)
    neighbours = (a[:, None] - b) ** 2, diagonal, above
    row, _ = nnrnn.scan(next_entry, neighbours, edge, weights={"gamma": gamma})
    return None, (edge, row)


def soft_dtw(a, b, gamma=0.01, compile=False):
    """The discrepancy between each row of `a` and that of `b`. Their lengths may differ."""
    start = np.zeros(len(b), b.dtype), np.full(b.shape, FAR, b.dtype)
    _, (_, last_row) = nnrnn.scan(
        next_row, a, start, weights={"gamma": gamma}, context={"b": b}, compile=compile
    )
    return last_row[:, -1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=150)
    parser.add_argument("--iterations", type=int, default=100)
    args = parser.parse_args(argv)

    # Each series has one peak of height 1, at a time of its own.
    times, peaks = np.linspace(0, 1, args.length), np.linspace(0.25, 0.75, 8)
    series = np.exp(-(((times - peaks[:, None]) / 0.05) ** 2))

    average = nnrnn.Parameter(series.mean(axis=0), dtype=np.float64)
    optimizer = nnrnn.optim.Adam([average], lr=0.03)
    for _ in range(args.iterations):
        optimizer.zero_grad()
        copies = np.broadcast_to(average, series.shape)
        soft_dtw(copies, series, compile=nnrnn.compiler.available()).mean().backward()
        optimizer.step()

    print(f"peak of the plain mean: {series.mean(axis=0).max():.2f}")
    print(f"peak of the soft-DTW average: {average.data.max():.2f}")


if __name__ == "__main__":
    main()
