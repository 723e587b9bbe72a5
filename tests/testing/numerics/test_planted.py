"""The checker against planted bugs, their correct twins and awkward correct functions."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples.benchmarks.planted import AWKWARD, BUGS, composition, decay, dtanh, fixed_point
from nnrnn.testing import check_backward

SEEDS = [[0], range(1, 4)]
CAUSES = {  # the correct functions that need not pass, and what stands in the way
    "1% off, float32 inside": "float32",
    "float32 inside, float64 outside": "float32",
    "a constant rounded to float32": "precision",
    "chaos": "chaos",
    "dropout with its own generator": "random",
    "fixed point: adjoint not transposed": "convergence",
    "sqrt at 0": "not finite",
    "abs below the rounding": "noise",
    "saturated RNN": "noise",
}


def check(case, time_axis=None):
    forward, backward, inputs = case
    return check_backward(forward, backward, *inputs, time_axis=time_axis, raise_exception=False)


def planted(name, time_axis=None):
    return check(BUGS[name](np.random.default_rng(0), True), time_axis)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", BUGS)
@pytest.mark.slow
def test_a_bug_fails_and_its_twin_does_not(name, seeds):
    for seed in seeds:
        report = check(BUGS[name](np.random.default_rng(seed), True))
        assert report.verdict == "fail", report
        assert len(str(report).splitlines()) <= 20
        twin = check(BUGS[name](np.random.default_rng(seed), False))
        assert twin.verdict != "fail", twin
        assert twin.cause == CAUSES.get(name)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.slow
def test_an_awkward_function_passes_or_gives_the_real_cause(name, seeds):
    for seed in seeds:
        report = check(AWKWARD[name](np.random.default_rng(seed)))
        assert report.verdict != "fail", report
        assert report.cause == CAUSES.get(name) or (report and name == "saturated RNN")


@pytest.mark.slow
def test_random_correct_compositions_raise_no_alarm(count=400):
    verdicts = [check(composition(np.random.default_rng(seed))).verdict for seed in range(count)]
    assert verdicts.count("fail") < 0.005 * count
    assert verdicts.count("pass") > 0.9 * count


@pytest.mark.slow
def test_no_pass_states_a_resolution_finer_than_an_error_that_it_missed(count=80):
    for seed in range(count):
        forward, backward, inputs = composition(rng := np.random.default_rng(seed))
        entry, error = rng.integers(inputs[0].size), 10 ** rng.uniform(-11, -4)

        def wrong(dy, x, w, backward=backward, entry=entry, error=error):
            dx, dw = backward(dy, x, w)
            dx.flat[entry] += error * abs(dx).max()
            return dx, dw

        report = check((forward, wrong, inputs))
        if report and not any("of x" in note for note in report.notes):
            assert report.resolution > error


@pytest.mark.parametrize("seed", [103, 117])
def test_a_small_output_is_not_given_the_noise_of_a_large_one(seed):
    case = BUGS["the smaller of two outputs"](np.random.default_rng(seed), True)
    assert check(case).verdict == "fail"


def test_a_missing_carry_is_right_at_one_step_and_wrong_from_two():
    found = planted("LSTM: no dc carry", 0).findings[0]  # time-major, with a mask
    assert (found.name, found.shortest, found.steps) == ("x", 2, [0, 1, 2, 3])
    assert "Right at 1 step, wrong from 2" in found.message


@pytest.mark.slow
def test_a_fault_within_a_step_is_wrong_at_one_step():
    assert planted("LSTM: swapped gates", 0).findings[0].shortest == 1


def test_one_wrong_bias_element_is_named():
    report = planted("RNN: one bias element off by 1%")
    [found] = report.findings
    assert (found.name, found.index, found.ratio) == ("b", (2,), pytest.approx(1.01, abs=0.005))
    assert "No other element" in found.message
    assert report.right == ["x", "h0", "wx", "wh"]


@pytest.mark.slow
def test_one_wrong_element_among_100_000_is_named():
    assert planted("one element of 100,000 off by 1e-4").findings[0].index == (71234,)


def test_a_scale_error_is_given_as_a_ratio():
    [found] = planted("RNN: scale off by 0.1%").findings
    assert (found.name, found.ratio) == ("wh", pytest.approx(1.001, abs=5e-4))
    assert "whole gradient" in found.message


@pytest.mark.slow
def test_truncation_is_placed_in_time():
    found = planted("RNN: truncated at 20 of 100 steps", 1).findings[0]  # batch-first, with a state
    assert (found.steps, found.shortest, found.ratio) == (list(range(80)), 21, 0)


@pytest.mark.parametrize("steps", ["30", "30, in a real buffer", "200"])
def test_a_wrong_sign_on_a_vanished_gradient_is_placed(steps):
    [found] = planted(f"wrong sign on 0.5**{steps}", 0).findings
    assert (found.index, found.steps, found.ratio) == ((0,), [0], pytest.approx(-1, abs=1e-4))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("upstream ignored", "ignores the upstream"),
        ("wrong shape", "has shape (1, 3, 4), but x has shape (3, 4)"),
        ("NaN at zero", "nan at x[0, 0]"),
        ("gradient buffer never zeroed", "second time"),
        ("RNN: carry clipped at 5", "upstream gradient is large"),
        ("LayerNorm: gain forgotten while it is 1", "all-equal inputs"),
        ("RNN: h[-1] at a first step that has vanished", "scaled up"),
        ("max: ties counted twice", "ties"),
    ],
)
def test_the_report_says_what_kind_of_fault_it_is(name, words):
    assert words in " ".join(str(planted(name)).split())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_no_verdict_needs_an_error_to_be_a_round_number(seed):
    rng = np.random.default_rng(seed)
    factor, x = 1 + rng.choice([-1, 1]) * 10 ** rng.uniform(-4, 0.5), rng.normal(size=5)
    cases = [
        decay(rng, True, 30, factor=factor),
        decay(rng, True, 200, factor=factor),
        (lambda x: 1 + 1e-30 * np.sin(x), lambda d, x: factor * 1e-30 * d * np.cos(x), [x]),
        (np.tanh, lambda d, x: factor * dtanh(d, x), [x]),
    ]
    for case in cases:
        assert check(case).findings[0].ratio == pytest.approx(factor, rel=1e-2)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-6, 1e-8])
@pytest.mark.parametrize("seeds", [range(4)])
@pytest.mark.slow
def test_the_implicit_gradient_of_a_fixed_point_is_limited_by_convergence(tolerance, seeds):
    for seed in seeds:
        for options in ({}, {"adjoint": True}, {"activation": "relu"}):
            report = check(fixed_point(np.random.default_rng(seed), False, tolerance, **options))
            assert report or report.cause == "convergence", report
            wrong = check(fixed_point(np.random.default_rng(seed), True, tolerance, **options))
            assert wrong.verdict == "fail", wrong


def test_an_iteration_that_has_converged_to_ten_digits_passes():
    report = check(fixed_point(np.random.default_rng(0), False, 1e-10, adjoint=True))
    assert report.verdict == "pass"


@pytest.mark.slow
def test_the_numpy_cases_of_the_blind_set_get_the_right_verdicts():
    pytest.importorskip("torch"), pytest.importorskip("jax")
    root = Path(__file__).parents[3]
    forms = ["--form", "gradient", "--form", "object", "--form", "backward"]
    command = [sys.executable, root / "examples/benchmarks/blind/run.py", "--seeds", "1", *forms]
    table = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": str(root)})
    assert table.splitlines()[4].split() == ["all", "25", "0", "35", "0", "0", "0"]
