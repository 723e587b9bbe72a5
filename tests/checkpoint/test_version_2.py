"""`version_2.npz` was written by release 0.2.0. Every release must open it: never rewrite it.

It holds `newer_classes()` after one `step` of an Adam with two groups and, as extra data, the loss
of each of the next two steps.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from nnrnn.checkpoint import CheckpointError, load, load_checkpoint
from nnrnn.checkpoint.description import library_classes
from tests.checkpoint import version_2_runs
from tests.checkpoint.models import LENGTHS, TOKENS, newer_classes

FILE = Path(__file__).with_name("version_2.npz")
BASES = {"Module", "Layer", "Cell", "GatedCell", "CellStack"}


def step(model, optimizer):
    (c, f), _ = model(TOKENS, lengths=LENGTHS)
    loss = (abs(c * model.phase + f * model.turn[0] + complex(model.turn[1])) ** 2).sum()
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("instance", [lambda: None, newer_classes], ids=["rebuilt", "into one"])
def test_the_model_computes_and_trains_as_it_did(engine, instance):
    model, optimizer, _, losses = load_checkpoint(FILE, instance())
    assert [group.get("lr") for group in optimizer.param_groups] == [0.5, None]
    assert optimizer.state[0]["mean"].dtype == model.phase.dtype == np.complex128
    np.testing.assert_allclose([step(engine(model), optimizer) for _ in losses], losses, rtol=1e-9)


def test_the_files_cover_every_library_class():
    """If this fails, keep one more file, which has the new class."""
    models = load(FILE), load(FILE.with_name("version_1.npz"))
    covered = {type(module).__name__ for model in models for _, module in model.named_modules()}
    assert {name for name in library_classes() if name[0] != "_"} - BASES == covered


def resumed(build, path):
    result = version_2_runs.run(build, seed=1, checkpoint=path)
    with np.load(FILE.with_name("version_2_ends.npz")) as ends:
        np.testing.assert_allclose(result, ends[build.__name__], rtol=1e-9)


@pytest.mark.parametrize("build", [version_2_runs.library, version_2_runs.own_state])
def test_an_interrupted_run_ends_where_that_release_ended_it(build, tmp_path):
    path = shutil.copy(FILE.with_name(f"version_2_{build.__name__}.npz"), tmp_path)
    for _ in ("resume", "open the file that the resumed run wrote"):
        resumed(build, path)


def test_a_changed_setting_is_noticed_in_a_run_of_that_release(tmp_path):
    path = shutil.copy(FILE.with_name("version_2_own_state.npz"), tmp_path)
    with pytest.raises(CheckpointError, match="gain"):
        version_2_runs.run(lambda: version_2_runs.own_state(gain=3.0), 1, checkpoint=path)


@pytest.mark.filterwarnings("ignore:fit neither saves")
def test_what_a_run_holds_from_inside_another_object_stays_readable(tmp_path):
    path = shutil.copy(FILE.with_name("version_2_with_helper.npz"), tmp_path)

    def omitted():
        model, options = version_2_runs.with_helper()
        return load_checkpoint(path, model, options["optimizer"]).extra["fit"]["omitted"]

    assert list(omitted()) == [".log.rows"]
    with pytest.warns(RuntimeWarning, match=r"did not put back log\.rows"):
        resumed(version_2_runs.with_helper, path)
    assert omitted() == {".log.rows": [1, 2]}
