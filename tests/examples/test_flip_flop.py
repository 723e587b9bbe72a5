import pytest

from tests.examples.scripts import figure, run


@pytest.mark.slow
def test_the_flip_flop_has_eight_memories_with_a_saddle_between_each_pair(capsys, tmp_path):
    output = run("flip_flop", capsys, "--plot", tmp_path / "points.png")
    assert figure(output, "test error") < 0.01
    assert figure(output, "stable fixed points") == 8
    assert figure(output, "different memories among them") == 8
    assert figure(output, "saddles with one unstable direction") == 12
    assert (tmp_path / "points.png").read_bytes().startswith(b"\x89PNG")
