import pytest

from tests.examples.scripts import figure, run


@pytest.mark.slow
def test_each_single_direction_stays_at_its_floor_and_both_together_solve_the_task(capsys):
    output = run("both_directions", capsys)
    assert figure(output, "floor for one direction") == 0.9
    for direction in "forward", "reverse":  # the standard error of 90,000 squared normals is 0.004
        error = figure(output, f"test mean squared error, {direction}")
        assert error == pytest.approx(0.9, abs=0.02)
    assert figure(output, "test mean squared error, both") < 0.02
