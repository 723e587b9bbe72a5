import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import nnrnn
from nnrnn.cli import main
from nnrnn.cli.tasks import TASKS
from tests.datasets.idx_files import write_folder
from tests.training.interrupts import ordinary_interrupts  # noqa: F401


@pytest.fixture
def tiny(tmp_path):
    """The arguments of a run on 24 small images, in 3 epochs of 3 batches."""
    write_folder(tmp_path)
    options = "--hidden 4 --epochs 3 --batch-size 8 --engine numpy"
    return ["train", "mnist", "--data", str(tmp_path), *options.split()]


def weights(path):
    return np.concatenate([p.data.ravel() for p in nnrnn.load(path).parameters()])


@pytest.mark.parametrize("task", TASKS)
def test_every_task_runs_and_ends_with_its_test_accuracy(capsys, task):
    options = "--hidden 2 --epochs 1 --batch-size 1000 --engine numpy"
    assert main(["train", task, *options.split()]) == 0
    assert re.fullmatch(r"test accuracy: [01]\.\d{3}", capsys.readouterr().out.splitlines()[-1])


@pytest.mark.slow
def test_python_dash_m_is_the_same_command(tiny, capsys):
    done = subprocess.run([sys.executable, "-m", "nnrnn", *tiny], capture_output=True, text=True)
    assert done.returncode == main(tiny) == 0
    assert done.stdout == capsys.readouterr().out


@pytest.mark.parametrize(
    ("direction", "reverse_layers", "cells"), [("forward", 0, 2), ("reverse", 1, 2), ("both", 1, 4)]
)
def test_the_options_and_the_data_shape_the_model(tiny, tmp_path, direction, reverse_layers, cells):
    path = tmp_path / "run.npz"
    assert main([*tiny, "--direction", direction, "--layers", "2", "--checkpoint", str(path)]) == 0
    model = nnrnn.load(path)
    kinds = [type(module) for _, module in model.named_modules()]
    assert kinds.count(nnrnn.Reverse) == reverse_layers
    assert kinds.count(nnrnn.LayerNormLSTMCell) == cells
    assert nnrnn.predict(model, np.zeros((1, 5, 4))).shape == (1, 3)


def test_another_seed_gives_another_model(tiny, tmp_path):
    for seed in "01":
        main([*tiny, "--seed", seed, "--checkpoint", str(tmp_path / f"{seed}.npz")])
    assert not np.array_equal(weights(tmp_path / "0.npz"), weights(tmp_path / "1.npz"))


@pytest.mark.slow
def test_the_compiled_engine_is_used_when_numba_is_there(tiny, capsys):
    assert main([*tiny, "--engine", "auto"]) == 0
    assert "engine: compiled\n" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("sys.modules['numba'] = None", r"\[fast\]"),
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT"),
        ("import importlib.metadata as m; m.version = lambda name: '0.60.0'", "0.60.0 is inst"),
    ],
)
def test_without_a_working_numba_it_runs_on_numpy_and_says_why(tiny, setup, cause):
    script = f"import os, sys; {setup}; from nnrnn.cli import main; "
    script += "print([main([*sys.argv[1:], '--engine', e]) for e in ('auto', 'compiled')])"
    done = subprocess.run([sys.executable, "-c", script, *tiny], capture_output=True, text=True)
    assert re.search(f"engine: numpy.*{cause}", done.stdout)
    assert re.search(f"nnrnn train: error: .*{cause}", done.stderr)
    assert done.stdout.endswith("[0, 1]\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("mnist --hidden 4096 --layers 32", "weights, past the limit"),
        ("adding --hidden 1024 --batch-size 4000", "Lower --batch-size"),
    ],
)
def test_a_run_that_is_too_large_is_refused_before_the_model_is_built(
    capsys, monkeypatch, options, message
):
    monkeypatch.delattr(nnrnn.cli.tasks.Task, "network")
    assert main(["train", *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("updates", [3, 5], ids=["between epochs", "within an epoch"])
def test_a_run_stopped_by_ctrl_c_resumes_bit_for_bit(tiny, tmp_path, capsys, monkeypatch, updates):
    whole, broken = str(tmp_path / "whole.npz"), str(tmp_path / "broken.npz")
    assert main([*tiny, "--checkpoint", whole]) == 0
    step, steps = nnrnn.optim.Adam.step, []

    def step_then_interrupt(optimizer):
        steps.append(step(optimizer))
        if len(steps) == updates:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(nnrnn.optim.Adam, "step", step_then_interrupt)
    assert main([*tiny, "--checkpoint", broken]) == 130
    assert "the same command resumes" in capsys.readouterr().out
    assert main([*tiny, "--checkpoint", broken]) == 0
    assert "Resuming" in capsys.readouterr().err
    assert len(steps) == 9
    np.testing.assert_array_equal(weights(broken), weights(whole))


@pytest.mark.parametrize("change", ["--hidden 5", "--direction forward", "--layers 2"])
def test_a_checkpoint_of_another_model_is_refused_and_kept(tiny, tmp_path, capsys, change):
    path = tmp_path / "run.npz"
    main([*tiny, "--checkpoint", str(path)])
    before = path.read_bytes()
    assert main([*tiny, *change.split(), "--checkpoint", str(path)]) == 1
    assert "run.npz" in capsys.readouterr().err
    assert path.read_bytes() == before


def test_a_file_that_is_no_checkpoint_is_not_overwritten(tiny, tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    assert main([*tiny, "--checkpoint", str(path)]) == 1
    assert path.read_text() == "mine"


@pytest.mark.slow
def test_plot_writes_a_figure_and_the_accuracy_is_still_the_last_line(tiny, tmp_path, capsys):
    assert main([*tiny, "--plot", str(tmp_path / "run.png")]) == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.splitlines()[-1].startswith("test accuracy: ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("train", "required: TASK"),
        ("train reber --direction both", "invalid choice: 'both'"),
        ("train reber --data .", "unrecognized arguments"),
        ("train mnist --hidden 1000000", "--hidden: must be from 2 to 4096, got 1000000"),
        ("train mnist --epochs 0", "--epochs: must be at least 1"),
        ("train mnist --epochs many", "invalid int value: 'many'"),
        ("train mnist --lr nan", "--lr: must be from 0"),
        ("train mnist --plot run.txt", "must end in .png"),
        ("train mnist --plot nowhere/run.png", "a folder that exists"),
        ("train mnist --checkpoint .", "must be a file"),
    ],
)
def test_bad_options_are_refused_before_training(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_a_damaged_data_file_gets_one_line_that_names_it(tiny, tmp_path, capsys):
    (tmp_path / "train-images-idx3-ubyte.gz").write_text("<html>")
    assert main(tiny) == 1
    assert re.fullmatch(r"nnrnn train: error: .*train-images.*\n", capsys.readouterr().err)


def test_ctrl_c_before_training_exits_without_a_traceback(tiny, monkeypatch):
    monkeypatch.setattr(nnrnn.datasets, "mnist", lambda folder: signal.raise_signal(signal.SIGINT))
    assert main(tiny) == 130
