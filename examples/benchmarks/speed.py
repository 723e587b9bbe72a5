"""Race nnrnn against PyTorch, JAX and other peers, and print Markdown tables.

    python examples/benchmarks/speed.py                 # every section
    python examples/benchmarks/speed.py lstm random     # some of them

It needs Linux, and `pip install torch jax onnxruntime autograd casadi diffrax`. Times are in
milliseconds. A ratio is the fastest peer's time over ours, so above 1 we are ahead. Ours is that
under `jit` where a table has that column.

JAX 0.4.31 is often faster than later releases on small steps, and needs an environment of its own:

    python -m venv old && old/bin/pip install jax==0.4.31 jaxlib==0.4.31 "numpy<2.2" "scipy<1.15"
    python examples/benchmarks/speed.py --old-jax old/bin/python

PyTensor pins Numba, so the section "series" takes `--pytensor` for another such environment.
"""

import argparse
import functools
import importlib
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import everyday
import forms
import harness
import layers
import numpy as np
import recurrences
import resources
import scans
from layers import Case
from resources import fresh

Rows = Iterator[dict[str, Any]]

SIZES = [  # batch, length, inputs, hidden
    (1, 50, 8, 16),
    (32, 10, 3, 64),
    (32, 100, 16, 32),
    (64, 28, 28, 128),
    (32, 100, 64, 256),
    (64, 50, 256, 512),
]
race = harness.race
peak = functools.cache(lambda: fresh(resources.peak_flops))
training_ratios: list[float] = []


def verdict(times: dict[str, float]) -> dict[str, Any]:
    """The times, and the ratio for `jit` if that took part, and otherwise for the plain path."""
    peers = [seconds for name, seconds in times.items() if name not in ("nnrnn", "jit")]
    columns = {name: f"{1000 * seconds:.3g}" for name, seconds in times.items()}
    return columns | {"ratio": round(min(peers) / (times.get("jit") or times["nnrnn"]), 2)}


def each_jax(variants: dict[str, Any]) -> dict[str, Any]:
    """The entrants for each release of JAX, which differ in the Python that runs them."""
    releases = ["JAX", *(name for name in harness.PYTHONS if name.startswith("JAX"))]
    return {f"{jax}/{name}": entrant for jax in releases for name, entrant in variants.items()}


def with_mean(rows: Rows) -> Rows:
    ratios = []
    for row in rows:
        ratios.append(row["ratio"])
        yield row
    yield {next(iter(row)): "geometric mean", "ratio": round(statistics.geometric_mean(ratios), 2)}


def any_recurrence(module: str) -> Rows:
    jax = each_jax({str(unroll): partial(scans.with_jax, unroll=unroll) for unroll in (1, 4)})
    for make in importlib.import_module(module).PROBLEMS:
        yield {"recurrence": f"`{make.__name__}`"} | verdict(
            race({"nnrnn": scans.with_nnrnn, "jit": scans.with_jit, **jax}, make)
        )


def single_series() -> Rows:
    entrants = {"nnrnn": scans.with_nnrnn, "jit": scans.with_jit}
    entrants |= each_jax({str(n): partial(scans.with_jax, unroll=n) for n in (1, 4)})
    entrants |= {"CasADi": scans.with_casadi, "PyTensor": scans.with_pytensor}
    for make in (recurrences.local_level, recurrences.egarch):
        yield {"recurrence": f"`{make.__name__}`"} | verdict(race(entrants, make))


def other_forms() -> Rows:
    for name in ("tracker", "rates"):
        entrants = {"jit": forms.one_sequence, "peer": partial(forms.one_sequence, by_hand=True)}
        yield {"step": f"`{name}`", "against": "by hand"} | verdict(race(entrants, name))
    ours, *peers = race({"jit": forms.soft_dtw, **each_jax({"": forms.soft_dtw_jax})}).values()
    yield {"step": "soft-DTW", "against": "JAX"} | verdict({"jit": ours, "peer": min(peers)})
    times = race({"jit": forms.solver, "peer": forms.solver_diffrax})
    yield {"step": "adaptive solver", "against": "diffrax"} | verdict(times)


def label(case: Case) -> dict[str, str]:
    return {"batch, time, in, hidden": ", ".join(map(str, case[1:5]))}


def train_race(case: Case) -> dict[str, float]:
    torch = layers.torch_loop if case.kind in ("layernorm", "peephole") else layers.torch_fused
    jax = each_jax({"before": layers.jax_scan, "inside": layers.jax_scan_unhoisted})
    return race({"nnrnn": layers.compiled, "jit": layers.jitted, "PyTorch": torch, **jax}, case)


def training(kind: str) -> Rows:
    for case in (Case(kind, *size) for size in SIZES):
        times = train_race(case)
        row = label(case) | verdict(times)
        training_ratios.append(row["ratio"])
        yield row | {"of peak": f"{resources.flops(case, True) / times['jit'] / peak():.0%}"}


def random_sizes(count: int = 30, seed: int = 0) -> Rows:
    """Sizes drawn evenly on a log scale, up to 30 GFLOP and 3 million outputs a step."""
    rng, done = np.random.default_rng(seed), 0
    while done < count:
        size = np.exp(rng.uniform(np.log([1, 1, 1, 8]), np.log([257, 2001, 257, 513]))).astype(int)
        case = Case(list(layers.CELLS)[done % len(layers.CELLS)], *size.tolist())
        if size[[0, 1, 3]].prod() <= 3e6 and resources.flops(case, True) <= 3e10:
            done += 1
            yield {"cell": case.kind} | label(case) | verdict(train_race(case))


def inference() -> Rows:
    entrants = {"nnrnn": layers.infer_compiled, "jit": layers.infer_jitted}
    entrants["ONNX Runtime"] = layers.infer_onnx
    for size in [*SIZES, (1, 1, 16, 32), (1, 1, 64, 128), (1, 1, 64, 256)]:
        case = Case("lstm", *size)
        yield label(case) | verdict(race(entrants, case))


def numpy_engine() -> Rows:
    peers = ("PyTorch", layers.torch_loop, SIZES), ("autograd", layers.hips_autograd, SIZES[:4])
    for name, peer, sizes in peers:
        for case in (Case("layernorm", *size) for size in sizes):
            ours, theirs = race({"nnrnn": layers.on_numpy, name: peer}, case).values()
            yield {"against": name} | label(case) | verdict({"nnrnn": ours, "peer": theirs})


def other_jobs() -> Rows:
    e, lstm = everyday, (layers.compiled, layers.torch_fused)
    ragged, on_numpy = Case("ragged", *SIZES[2]), partial(e.optimiser, compiled=False)
    jobs: list[tuple[Any, ...]] = [
        ("`LSTMNetwork` Adam step, compiled", e.example, e.example_torch),
        ("`LSTMNetwork` Adam step, NumPy", e.example_on_numpy, e.example_torch),
        ("100 ops on a 4 x 4 array", e.tape, e.tape_torch),
        ("LSTM, last-step loss, 300 steps", *lstm, Case("lstm", 32, 300, 16, 64, last_step=True)),
        ("LSTM in float64", *lstm, Case("lstm", *SIZES[3], dtype="float64")),
        ("Ragged LSTM against unpacked padding", layers.compiled, layers.torch_padded, ragged),
        ("`fit`, tagger, 2,000 tokens", e.fit, e.fit_torch, 2000, 17),
        ("`fit`, tagger, 50,000 tokens", e.fit, e.fit_torch, 50_000, 17),
        ("`fit`, tagger, 5,000 classes", e.fit, e.fit_torch, 2000, 5000),
        ("`predict`, tagger", e.fit, e.fit_torch, 2000, 17, False),
        ("`Embedding`, 50,000 rows", e.embedding, e.embedding_torch, 50_000),
        ("Head and cross-entropy, 10,000 classes", e.softmax_head, e.softmax_head_torch, 10_000),
        *[
            (f"{name}, {size:,} weights", e.optimiser, e.optimiser_torch, name, size)
            for name in ("SGD", "Adam", "RMSprop")
            for size in (10_000, 3_000_000)
        ],
        ("Adam, 3,000,000 weights, NumPy", on_numpy, e.optimiser_torch, "Adam", 3_000_000),
    ]
    for job, ours, theirs, *arguments in jobs:
        yield {"job": job} | verdict(race({"nnrnn": ours, "PyTorch": theirs}, *arguments))


def memory() -> Rows:
    """Growth of the peak resident memory, in megabytes."""
    for case in (Case(kind, 64, 500, 64, 128) for kind in ("lstm", "gru", "layernorm")):
        torch = layers.torch_loop if case.kind == "layernorm" else layers.torch_fused
        entrants = {"compiled": layers.compiled, "NumPy": layers.on_numpy, "PyTorch": torch}
        entrants |= {"JAX": layers.jax_scan, "compiled, no_grad": layers.infer_compiled}
        sizes = {name: round(fresh(resources.growth, e, case)) for name, e in entrants.items()}
        yield {"cell": case.kind} | label(case) | sizes


def scaling() -> Rows:
    """Time and memory of the second step over the first."""
    base, long = Case("lstm", 32, 200, 16, 64), Case("lstm", 16, 10_000, 16, 64)
    for engine, entrant in (("compiled", layers.compiled), ("NumPy", layers.on_numpy)):
        whole, segments = (
            partial(resources.long_sequence, compiled=engine == "compiled", recompute=r)
            for r in (None, 250)
        )
        pairs = {
            "ten times the length": [(entrant, base), (entrant, base._replace(length=2000))],
            "ten times the batch": [(entrant, base), (entrant, base._replace(batch=320))],
            "`recompute=250` at 10,000 steps": [(whole, long), (segments, long)],
        }
        if engine == "NumPy":
            pairs["`record`, with gradients"] = [(entrant, base), (resources.recorded, base)]
        for change, pair in pairs.items():
            both = {"nnrnn": partial(*pair[0]), "changed": partial(*pair[1])}
            times = list(race(both, same_work=False).values())
            sizes = [fresh(resources.growth, *member) for member in pair]
            ratios = {
                "time": round(times[1] / times[0], 2),
                "memory": round(sizes[1] / sizes[0], 2),
            }
            yield {"engine": engine, "change": change} | ratios


def start_up() -> Rows:
    """Seconds."""
    for module in ("numpy", "nnrnn"):
        yield {
            "what": f"`import {module}`",
            "cold": round(resources.import_time(module), 3),
            "cached": "",
        }
    for name, entrant, kind in [
        ("nnrnn", layers.compiled, "lstm"),
        ("nnrnn", layers.compiled, "layernorm"),
        ("JAX", layers.jax_scan, "layernorm"),
        ("torch.compile", layers.torch_compiled, "layernorm"),
    ]:
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (
                round(fresh(resources.first_call, entrant, Case(kind, *SIZES[1]), cache), 2)
                for _ in range(2)
            )
        yield {"what": f"first step, {kind}, {name}", "cold": cold, "cached": cached}


def torch_compile() -> Rows:
    """It unrolls the loop over time, so only the shortest sequences compile within minutes."""
    case = Case("layernorm", *SIZES[1])
    entrants = {"nnrnn": layers.compiled, "torch.compile": layers.torch_compiled}
    yield label(case) | verdict(race(entrants, case))


SECTIONS: dict[str, Callable[[], Rows]] = {
    "recurrences": lambda: with_mean(any_recurrence("recurrences")),
    "unseen": lambda: with_mean(any_recurrence("unseen_recurrences")),
    "further": lambda: with_mean(any_recurrence("further_recurrences")),
    "series": single_series,
    "forms": other_forms,
    **{kind: partial(training, kind) for kind in layers.CELLS},
    "random": random_sizes,
    "inference": inference,
    "numpy": numpy_engine,
    "other": other_jobs,
    "memory": memory,
    "scaling": scaling,
    "start-up": start_up,
    "torch-compile": torch_compile,
}


def main() -> None:
    global race
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--seed", type=int, default=0, help="for the random sizes")
    parser.add_argument("--count", type=int, default=30, help="how many random sizes")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each entrant gets")
    parser.add_argument("--old-jax", metavar="PYTHON", help="a Python that has JAX 0.4.31")
    parser.add_argument("--pytensor", metavar="PYTHON", help="a Python that has PyTensor")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    race = partial(harness.race, rounds=args.rounds)
    SECTIONS["random"] = lambda: with_mean(random_sizes(args.count, args.seed))
    if args.old_jax:
        harness.PYTHONS["JAX 0.4.31"] = args.old_jax
    if args.pytensor:
        harness.PYTHONS["PyTensor"] = args.pytensor

    for name in args.sections or SECTIONS:
        print(f"\n### {name}\n")
        columns: list[str] = []
        for row in SECTIONS[name]():
            if not columns:
                columns = list(row)
                print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
            print("|", " | ".join(str(row.get(column, "")) for column in columns), "|", flush=True)
    if training_ratios:
        mean = statistics.geometric_mean(training_ratios)
        print(f"\nGeometric mean of {len(training_ratios)} compiled training rows: {mean:.2f}")
        print(f"Matrix-product peak: {peak() / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
