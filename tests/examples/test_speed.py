"""The benchmark's entrants must compute the same thing. Nothing here is timed."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[2] / "examples" / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    for peer in ("torch", "jax", "onnxruntime", "autograd"):
        if importlib.util.find_spec(peer) is None:
            pytest.skip(f"needs {peer}")
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_the_command_prints_a_table(load):
    command = [sys.executable, FOLDER / "speed.py", "random", "--count", "2", "--seed", "3"]
    output = subprocess.check_output([*command, "--rounds", "1"], text=True)
    assert [line.split()[1] for line in output.splitlines()[-3:]] == [
        "layernorm",
        "peephole",
        "geometric",
    ]


def test_a_race_stops_if_the_entrants_disagree(load):
    harness, layers = load("harness"), load("layers")
    entrants = {"nnrnn/train": layers.on_numpy, "nnrnn/infer": layers.infer_compiled}
    with pytest.raises(AssertionError, match="computes something else"):
        harness.race(entrants, layers.Case("lstm", 2, 3, 2, 4))


def check_entrants():
    import everyday as e
    import harness
    import layers as peers

    races = [
        (
            (peers.compiled, peers.jitted, peers.torch_fused, peers.jax_scan),
            peers.Case(kind, 3, 5, 2, 4),
        )
        for kind in ("lstm", "gru", "ragged")
    ] + [
        ((peers.on_numpy, peers.hips_autograd), peers.Case("layernorm", 3, 5, 2, 4)),
        (
            (peers.infer_compiled, peers.infer_jitted, peers.infer_onnx),
            peers.Case("lstm", 1, 1, 2, 4),
        ),
        ((e.example, e.example_torch),),
        ((e.tape, e.tape_torch),),
        ((e.fit, e.fit_torch), 20, 5),
        ((e.fit, e.fit_torch), 20, 5, False),
        ((e.embedding, e.embedding_torch), 20),
        ((e.softmax_head, e.softmax_head_torch), 20),
        ((e.optimiser, e.optimiser_torch), "Adam", 20),
    ]
    for entrants, *arguments in races:
        ours, *others = (harness._build("", entrant, arguments) for entrant in entrants)
        for theirs in others:
            for a, b in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(a, b, 1e-3, 1e-5)


def test_the_other_entrants_agree(load):
    # In a process of its own, since the peers start threads and change the handling of subnormals.
    code = f"import runpy; runpy.run_path({__file__!r})['check_entrants']()"
    assert subprocess.run([sys.executable, "-c", code], cwd=FOLDER).returncode == 0
