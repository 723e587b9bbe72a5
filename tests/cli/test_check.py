import json
import os
import subprocess
import sys

import pytest

from nnrnn.autograd import OPS
from nnrnn.cli import check, main
from nnrnn.recurrent import cells

SOURCE = """
import numpy as np
import nnrnn
from check_neighbour import SLOPE

print("loading")

def example_inputs():
    return np.linspace(-1, 1, 6).reshape(2, 3)

def forward(x):
    return SLOPE * x

def backward(dout, x):
    return SLOPE * dout

def dense_forward(x, w):
    return x @ w, (x, w)

def dense_backward(dout, cache):
    x, w = cache
    return dout @ w.T, 2 * x.T @ dout

def dense_inputs():
    return example_inputs(), np.arange(3.0)[:, None]

def single_forward(x):
    return np.sin(x.astype(np.float32))

def single_backward(dout, x):
    return dout * np.cos(x)

def lonely_forward(x):
    return x

def crashes(x):
    raise SystemExit(0)

@nnrnn.op
def cube(x):
    return x**3, lambda dy: 3 * x**2 * dy

class Cell(nnrnn.GRUCell):
    pass

class Model(nnrnn.Linear):
    pass

cell, model = Cell(2, 5), Model(3, 2)

def step(x, h, w):
    return (np.tanh(x + w * h),) * 2

def cut_step(x, h, w):
    return step(x, nnrnn.detach(h), w)

def step_inputs():
    return {"xs": example_inputs(), "state": np.array([0.3, 0.1]), "weights": {"w": np.array(0.7)}}

cut_step_inputs = step_inputs

class Biased(nnrnn.GRUCell):
    def step(self, x, state, bias):
        return super().step(x + bias, state)

def Biased_context():
    return {"bias": np.linspace(0, 1, 12)[None]}

def loss(w):
    return np.sum(w * w), 2 * w

def wrong_loss(w):
    return np.sum(w * w), 3 * w

class Scale:
    def __init__(self, factor):
        self.W, self.factor = np.array([0.5, 2, 3]), factor

    def forward(self, x):
        self.x = x
        return x * self.W

    def backward(self, dy):
        self.dW = self.slope = (dy * self.x).sum(0) * self.factor
        return dy * self.W

scale, wrong_scale, named = Scale(1), Scale(1.3), Scale(1)
named_parameters = {"W": "slope"}

if __name__ == "__main__":
    raise RuntimeError("the file was run as a script")
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "check_neighbour.py").write_text("SLOPE = 3")
    (tmp_path / "my work.py").write_text(SOURCE)
    return tmp_path / "my work.py"


@pytest.mark.parametrize(
    ("name", "status", "verdict"),
    [
        *((name, 0, "pass") for name in ["forward", "backward", "cube", "Cell", "cell", "model"]),
        *((name, 1, "fail") for name in ["dense", "dense_forward", "dense_backward"]),
        *((name, 0, "pass") for name in ["scale", "named", "step", "Biased"]),
        *((name, 1, "fail") for name in ["wrong_scale", "cut_step"]),
        ("single", 3, "inconclusive"),
    ],
)
def test_the_status_and_the_json_give_the_verdict(file, capsys, name, status, verdict):
    assert main(["check", f"{file}:{name}", "--json", "--no-compile"]) == status
    report = json.loads(capsys.readouterr().out)
    assert (report["verdict"], report["subject"]) == (verdict, name)


def test_a_flag_says_that_a_function_returns_its_gradient(file, capsys):
    assert main(["check", f"{file}:loss", "--returns-gradient"]) == 0
    assert main(["check", f"{file}:wrong_loss", "--returns-gradient"]) == 1
    capsys.readouterr()
    assert main(["check", f"{file}:wrong_loss"]) == 0
    assert "not any gradient that the function itself returns" in capsys.readouterr().out


def test_second_derivatives_and_a_time_axis_can_be_asked_for(file, capsys):
    assert main(["check", f"{file}:cube", "--order", "2"]) == 0
    assert "second derivatives" in capsys.readouterr().out
    assert main(["check", f"{file}:wrong_loss", "--returns-gradient", "--time-axis", "-1"]) == 1
    assert "time steps 0-2 of 3" in " ".join(capsys.readouterr().out.split())
    assert main(["check", f"{file}:dense", "--order", "2"]) == main(["check", "--order", "2"]) == 2


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1.2, 1)])
@pytest.mark.slow
def test_code_in_pytorch_and_jax_needs_only_its_inputs(file, factor, status):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    file.write_text(f"""
import jax, torch

class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return {factor} * dy * ctx.saved_tensors[0].cos()

class Model(torch.nn.Linear):
    def forward(self, x):
        return Sine.apply(super().forward(x))

def sine_forward(x):
    return sine(x), x

def sine_backward(x, dy):
    return ({factor} * dy * jax.numpy.cos(x),)

model, sine = Model(3, 2), jax.custom_vjp(lambda x: jax.numpy.sin(x))
sine.defvjp(sine_forward, sine_backward)
example_inputs, sine_inputs = lambda: torch.arange(3.0), lambda: jax.numpy.arange(3.0)
""")
    assert [main(["check", f"{file}:{name}"]) for name in ("Sine", "model", "sine")] == [status] * 3


def test_the_text_names_the_wrong_gradient(file, capsys):
    main(["check", f"{file}:dense"])
    assert capsys.readouterr().out.startswith("FAIL: dense\n  w: at w[")


@pytest.mark.slow
def test_a_layer_needs_no_inputs_and_is_held_to_the_sequence_rules(file, capsys):
    file.write_text("import nnrnn\nlayer = nnrnn.GRU(2, 3)\nf = nnrnn.tanh")
    assert main(["check", f"{file}:layer"]) == 0
    assert "gradients, the handling of padding" in capsys.readouterr().out
    assert main(["check", f"{file}:f"]) == 2
    assert "define f_inputs()" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("cell.py", "expected FILE:NAME"),
        ("{}x:cell", "there is no file"),
        ("{}:typo", "no function or module typo"),
        ("{}:Model", "is a class"),
        ("{}:lonely_forward", "no lonely_backward"),
        ("{}:crashes", "SystemExit"),
    ],
)
def test_a_target_that_cannot_be_checked_has_no_verdict(file, capsys, target, words):
    assert main(["check", target.format(file)]) == 2
    output = capsys.readouterr()
    assert words in output.err
    assert not output.out


@pytest.mark.slow
def test_everything_built_in_passes(capsys):
    assert main(["check", "--json"]) == 0
    checked = {report["subject"] for report in json.loads(capsys.readouterr().out)}
    assert checked >= {*OPS, *cells.__all__, "Bidirectional", "LSTMNetwork"}


def test_a_wrong_built_in_shows_in_the_table_and_the_status(capsys, monkeypatch):
    two = [entry for entry in check._built_ins(False) if entry[1] in ("add", "subtract")]
    monkeypatch.setitem(OPS, "subtract", lambda a, b: a - b.detach())
    monkeypatch.setattr(check, "_built_ins", lambda compiled: two)
    assert main(["check"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1:3] for line in lines[1:3]] == [["add", "pass"], ["subtract", "fail"]]
    assert "1 of 2 pass" in lines


@pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe as another error")
def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "nnrnn", "check"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_an_autograd_function_may_be_named_with_apply(tmp_path, capsys):
    pytest.importorskip("torch")
    (file := tmp_path / "twice.py").write_text(
        "import torch\n"
        "class Twice(torch.autograd.Function):\n"
        "    forward = backward = staticmethod(lambda ctx, x: 2 * x)\n"
        "def Twice_inputs():\n"
        "    return torch.arange(3.0)\n"
    )
    assert main(["check", f"{file}:Twice.apply"]) == 0
    assert capsys.readouterr().out.startswith("PASS: Twice")


@pytest.mark.parametrize("last_line", ["def backward(dy, x): return 1 // 0", "1 // 0"])
def test_a_traceback_ends_in_the_users_file(file, capsys, last_line):
    file.write_text(f"def forward(x): return x\ndef example_inputs(): return [0.5]\n{last_line}")
    assert main(["check", f"{file}:forward"]) in (1, 2)
    *_, frame = [line for line in capsys.readouterr().err.splitlines() if "File " in line]
    assert f'{file.name}", line 3' in frame
