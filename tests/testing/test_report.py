import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nnrnn.testing import CheckError, Finding, Report, check_backward


@pytest.fixture
def error():
    with pytest.raises(CheckError) as raised:
        check_backward(lambda p: 3 * p["<b>"], lambda dy, p: {"<b>": dy}, {"<b>": np.arange(4.0)})
    return raised.value


def test_the_error_is_an_assertion_error_that_prints_its_report(error):
    assert isinstance(error, AssertionError)
    assert str(error) == str(error.report)
    assert not error.report


def test_reports_and_errors_pickle(error):
    assert pickle.loads(pickle.dumps(error)).report == error.report


def test_json_holds_the_place_and_the_ratio(error):
    data = json.loads(error.report.to_json(), parse_constant=pytest.fail)
    [found] = data["findings"]
    assert (data["verdict"], found["name"], len(found["index"])) == ("fail", "p.<b>", 1)
    assert found["ratio"] == pytest.approx(1 / 3) == found["claimed"] / found["true"]


def test_names_stay_text_in_the_notebook_table(error):
    table = error.report._repr_html_()
    assert table.startswith("<table>")
    assert "p.&lt;b&gt;" in table
    assert "<b>" not in table


def test_the_text_never_exceeds_twenty_lines():
    findings = [Finding(f"w{i}", "very\nwrong " * 80) for i in range(50)]
    assert len(str(Report("fail", findings=findings)).splitlines()) == 20


def test_a_pass_states_its_resolution():
    report = check_backward(np.sin, lambda dy, x: dy * np.cos(x), np.arange(4.0))
    assert 1e-14 < report.resolution < 1e-7
    assert f"{report.resolution:.1e}" in str(report)


@pytest.mark.slow
def test_pytest_shows_a_failed_check_once(tmp_path):
    test = "import nnrnn\ndef test():\n    nnrnn.check_gradient(lambda a: (a * a, 3 * a), 1.0)\n"
    (tmp_path / "test_one.py").write_text(test)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "pytest", "-rN", "test_one.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.count("is 3 but should be 2") == 1
