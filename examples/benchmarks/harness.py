"""Race entrants against each other, each in a process of its own, in alternating rounds.

An entrant is a function that takes a workload's arguments and returns a `step` to time. Whatever
`step` returns must agree between entrants, or the race stops. Each entrant runs on one processor
and on all of them, and its better time counts.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import spawn
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

Step = Callable[[], Iterable[Any]]
PROCESSORS = sorted(os.sched_getaffinity(0))

#: The Python of each entrant that needs packages of its own, such as an older JAX, by name.
PYTHONS: dict[str, str] = {}

_workers: dict[tuple[str, int], ProcessPoolExecutor] = {}
_steps: dict[str, Step] = {}  # inside a worker


def new_worker(threads: int, python: str | None = None) -> ProcessPoolExecutor:
    """A process that may use `threads` processors. Every library sizes its pool by that."""
    os.sched_setaffinity(0, PROCESSORS[:threads])  # inherited, so it holds before any import
    worker, path = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), sys.path
    if python is not None:  # a worker takes over our import path, so give it that Python's own
        own = subprocess.check_output([python, "-c", "import sys; print(*sys.path, sep='\\n')"])
        path = [*map(str, Path(__file__).resolve().parents[:3:2]), *own.decode().splitlines()]
    spawn.set_executable(python or sys.executable)
    with mock.patch.object(sys, "path", path):
        worker.submit(int).result()
    spawn.set_executable(sys.executable)
    os.sched_setaffinity(0, PROCESSORS)
    return worker


def _build(name: str, entrant: Callable[..., Step], arguments: tuple[Any, ...]) -> list[np.ndarray]:
    step = _steps[name] = entrant(*arguments)
    results = [value.detach() if hasattr(value, "detach") else value for value in step()]
    return [np.array(np.asarray(result)) for result in results]


def _time(name: str, seconds: float) -> list[float]:
    step, times, end = _steps[name], [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times[(len(times) + 3) // 4 :]  # the first calls wake the threads and warm the caches


def _forget() -> None:
    _steps.clear()


def race(
    entrants: dict[str, Callable[..., Step]],
    *arguments: Any,
    rounds: int = 5,
    seconds: float = 0.1,
    same_work: bool = True,
) -> dict[str, float]:
    """The median seconds of a step, by name. Of `"jax/a"` and `"jax/b"`, the better is `"jax"`."""
    lanes, expected = {}, None
    for name, entrant in entrants.items():
        if not same_work:  # it need only agree with itself, on one processor and on all
            expected = None
        for threads in sorted({1, len(PROCESSORS)}):
            key = name.partition("/")[0], threads
            if key not in _workers:
                _workers[key] = new_worker(threads, PYTHONS.get(key[0]))
            results = _workers[key].submit(_build, name, entrant, arguments).result()
            expected = expected or results
            for result, wanted in zip(results, expected, strict=True):
                error = np.linalg.norm(result - wanted) if result.shape == wanted.shape else np.inf
                if not error <= 5e-3 * np.linalg.norm(wanted):
                    raise AssertionError(f"{name} computes something else for {arguments}")
            lanes[name, key] = []

    for _ in range(rounds):
        for (name, key), times in lanes.items():
            time.sleep(seconds / 2)  # lets the last entrant's threads stop spinning
            times += _workers[key].submit(_time, name, seconds).result()
    best: dict[str, float] = {}
    for (_, key), times in lanes.items():
        best[key[0]] = min(best.get(key[0], np.inf), statistics.median(times))
        _workers[key].submit(_forget).result()
    return best
