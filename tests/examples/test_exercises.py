"""The grader passes right answers in any style, and none that is wrong or leaves work out."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from nnrnn.cli import main

FOLDER = Path(__file__).resolve().parents[2] / "examples" / "exercises"
NAMES = re.findall(r"(?m)^\| \[\d+\]\S+ \| `(\w+)`", (FOLDER / "README.md").read_text("utf-8"))
PROBLEMS = (FOLDER / "problems.py").read_text("utf-8")
SOLUTIONS = (FOLDER / "solutions.py").read_text("utf-8")
GRADER = runpy.run_path(str(FOLDER / "grade.py"))


@pytest.fixture
def grade(tmp_path, monkeypatch, capsys):
    """Grade a file with this text. Returns the exit status, and the report as a dict."""
    monkeypatch.setattr(sys, "path", [str(FOLDER), *sys.path])

    def grade(text, name):
        (tmp_path / "answers.py").write_text(text, "utf-8")
        status = GRADER["main"]([str(tmp_path / "answers.py"), name, "--json"])
        return status, json.loads(capsys.readouterr().out or "[null]")[0]

    yield grade
    for module in ("problems", "solutions"):
        sys.modules.pop(module, None)


def changed(*pairs):
    """The problems with the solutions below them, and with each `(old, new)` replaced."""
    text = PROBLEMS + SOLUTIONS.replace("from problems import *", "")
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


def test_the_readme_lists_every_problem():
    assert GRADER["NAMES"] == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_the_solution_passes_and_the_problem_as_it_is_set_does_not(grade, name):
    assert grade(SOLUTIONS, name)[0] == 0
    status, report = grade(PROBLEMS, name)
    assert status == 1
    assert name == "MinimalCell" or "your turn: return " in report["findings"][0]["message"]


@pytest.mark.slow
def test_one_step_narrows_the_planted_bug_down(capsys):
    assert main(["check", f"{FOLDER / 'problems.py'}:one_step", "--json"]) == 1
    wrong = {finding["name"] for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert "cell.w_f" in wrong
    assert "cell.w_g" not in wrong


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("ratio", [("da = dy / b + db", "dy /= b; dy += db; da = dy")]),
        (
            "ratio",
            [
                ("ratio_backward(dy, cache)", "ratio_backward(*args, cache=None)"),
                ("x, w, a, b = cache", "dy, (x, w, a, b) = args"),
            ],
        ),
        ("ratio", [("return da * w, da * x", "return {'dw': da * x, 'dx': da * w}")]),
        ("ratio", [("return da * w, da * x", "return [list(da * w), np.float32(da * x)]")]),
        (
            "ratio",
            [
                ("a / b, (x, w, a, b)", "a / b, [x, w, a, b, 0]"),
                ("x, w, a, b = cache", "x, w, a, b, _ = cache"),
            ],
        ),
        (
            "memory",
            [
                (
                    "c_prev in reversed(history):\n        df",
                    "c_prev in iter(lambda: history and history.pop(), []):\n        df",
                )
            ],
        ),
        ("bigram", [("return None, None, dtable, -(dz", "return dtable, -(dz")]),
        ("first_state", [("    return dh\n", "    return (dh,)\n")]),
        (
            "leaky_rnn",
            [("dx, dh, du, dw = np.zeros_like(x),", "dx, dh, du, dw = np.zeros(x.shape, 'f'),")],
        ),
        (
            "LeakyCell",
            [
                (
                    "dh_prev = dh * (1 - s.rate) + da @ self.w",
                    "dh *= 1 - s.rate; dh += da @ self.w; dh_prev = dh",
                )
            ],
        ),
    ],
)
def test_a_right_answer_passes_in_any_style(grade, name, pairs):
    status, report = grade(changed(*pairs), name)
    assert status == 0, report


RULE = "softmax.rule(np.log(p + 1e-300), -1)[1](dp)[0]"
DIFFERENCES = """
def ratio_backward(dy, cache):
    (x, w), f, h = cache[:2], lambda x, w: dy * ratio_forward(x, w)[0], 1e-6
    return (f(x + h, w) - f(x - h, w)) / (2 * h), (f(x, w + h) - f(x, w - h)) / (2 * h)
"""
COMPLEX_STEP = """
def ratio_backward(dy, cache):
    (x, w), f = cache[:2], lambda x, w: dy * ratio_forward(x, w)[0].imag / 1e-30
    return f(x + 1e-30j, w), f(x, w + 1e-30j)
"""
TAPE = """
import nnrnn
def ratio_backward(dy, cache):
    x, w = (nnrnn.Tensor(a, requires_grad=True) for a in cache[:2])
    ratio_forward(x, w)[0].backward(dy)
    return x.grad, w.grad
"""


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("ratio", PROBLEMS + TAPE, "tape"),
        ("ratio", PROBLEMS + DIFFERENCES, "finite difference"),
        ("ratio", PROBLEMS + COMPLEX_STEP, "complex step"),
        (
            "causal_attention",
            changed(("p * (dp - (p * dp).sum(axis=-1, keepdims=True))", RULE)),
            "your own",
        ),
        ("ratio", "from solutions import *", "imports solutions"),
        ("ratio", "", "no function ratio_backward"),
        ("ratio", "def ratio_backward(dy, cache): raise SystemExit(0)", "SystemExit"),
        ("bigram", changed(("-(dz * rows).sum() / temperature**2", "None")), "for temperature"),
        ("LeakyCell", PROBLEMS.replace("def step_backward", "def step_backwards"), "no class"),
        ("LeakyCell", changed(("(s.g - s.h_prev)).sum(axis=0)", "(s.g - s.h_prev))")), "shape"),
        ("LeakyCell", changed(('{"w": da.T @ s.h_prev, ', "{")), "must return the gradients"),
        (
            "leaky_rnn",
            changed(
                ("T, D, H = 2, 5", "T, D, H = 2, 1"),
                ("0.8 * dh + da @ w", "0.8 * dh + da @ w if t == 0 else 0"),
            ),
            "should be",
        ),
        (
            "ratio",
            changed(("return a / b, (", "return a, ("), ("dy / b + db", "dy")),
            "course's was used",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_an_answer_that_avoids_the_work_fails(grade, name, text, words):
    status, report = grade(text, name)
    assert (status, report["verdict"]) == (1, "fail")
    assert words in str(report)


def test_an_epsilon_in_the_forward_pass_gets_a_hint_and_costs_no_mark(grade):
    status, report = grade(changed(("b = a + 1", "b = a + 1 + 1e-5")), "ratio")
    assert status == 0
    assert "epsilon" in report["notes"][-1]


def test_a_file_that_does_not_run_and_the_courses_own_file_get_no_mark(grade):
    assert grade("raise SystemExit(0)", "ratio") == grade("def", "ratio") == (2, None)
    for arguments in ([str(FOLDER / "problems.py")], ["answers.py", "typo"]):
        with pytest.raises(SystemExit, match="2"):
            GRADER["main"](arguments)


def test_the_cells_do_not_fall_back_on_the_tape_under_nnrnn_check(tmp_path):
    (file := tmp_path / "a.py").write_text(PROBLEMS.replace("def step_backward", "def other"))
    assert main(["check", f"{file}:LeakyCell", "--no-compile"]) == 1


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("ratio", "dy / b + db", "dy / b"),
        ("ratio", "return da * w, da * x", "return 0 * x, da * x"),
        ("first_state", "dh @ jacobian", "0 * dh"),
        ("bigram", "np.add.at(dtable, ids, dz / temperature)", "dtable[ids] += dz / temperature"),
        ("first_state", "dh @ jacobian", "jacobian @ dh"),
        ("first_state", "for h in reversed(cache)", "for h in cache"),
        ("gru", "dy * z + dproduct * r", "dy * z"),
        ("memory", "dc * c_prev", "dy * c_prev"),
        ("checkpointed_rnn", "history = []", "history, dh = [], 0"),
        ("truncated_rnn", "0 if is_cut else da @ w", "da @ w"),
        ("truncated_rnn", "t % problems.CHUNK == 0", "t % problems.CHUNK == 1"),
        ("truncated_rnn", "t > 0 and t % problems", "t % problems"),
        ("LeakyCell", "drate * s.rate * (1 - s.rate)", "drate"),
        ("online", "(h_prev + w * by_w)", "h_prev"),
        ("causal_attention", "p * (dp - (p * dp).sum(axis=-1, keepdims=True))", "p * (1 - p) * dp"),
        ("linear", "a_next[:, ::-1]", "a[:, ::-1]"),
        ("masked_rnn", "np.where(taken, x[:, t], 0)", "x[:, t]"),
        ("masked_rnn", "np.where(taken, x[:, t], 0)", "(taken * x[:, t])"),
        ("masked_rnn", "* (1 - new * new), 0)", ", 0) * (1 - new * new)"),
        ("gate", "da_gate @ w_gate + da_value @ w_value", "da_value @ w_value"),
        ("rms_norm", "r * (dn - n", "r * (dn - dn.mean(axis=-1, keepdims=True) - n"),
        ("leaky_rnn", "0.8 * dh + da @ w", "da @ w"),
        ("coupled_lstm", "dc * (c_prev - g)", "dc * c_prev"),
        ("masked_rnn", "np.where(taken, da @ w, dh)", "da @ w"),
    ],
)
@pytest.mark.slow
def test_the_likeliest_mistake_fails(grade, name, right, wrong):
    assert SOLUTIONS.count(right) == 1
    assert grade(SOLUTIONS.replace(right, wrong), name)[0] == 1
