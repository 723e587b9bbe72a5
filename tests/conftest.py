import functools
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import nnrnn
from nnrnn.compiler.run import program
from nnrnn.loop.traced import cache

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fixed_seed():
    nnrnn.manual_seed(0)


@pytest.fixture(params=["numpy", "compiled"])
def engine(request):
    """A function that puts a module on the engine under test and returns it."""
    return lambda module: module.compile(request.param == "compiled")


@pytest.fixture
def use_layout(monkeypatch):
    """A function that makes every compiled call use the wide layout, or the narrow one."""

    def use(layout, lanes=4, parts=1):
        choice = program.Narrow(lanes, parts) if layout == "narrow" else None
        monkeypatch.setattr(program.Program, "choose", lambda *_: choice)
        monkeypatch.setattr(cache, "_tables", cache._Tables())  # programs remember what they chose

    return use


@pytest.fixture(params=["numpy", "wide", "narrow"])
def scan(request, use_layout):
    """`nnrnn.scan` on the NumPy engine, and compiled in each layout."""
    use_layout(request.param)
    return functools.partial(nnrnn.scan, compile=request.param != "numpy")


@pytest.fixture
def shared():
    """The folder of data and reference code that does not ship with the project."""
    if "NNRNN_SHARED" not in os.environ:
        pytest.skip("NNRNN_SHARED is not set")
    return Path(os.environ["NNRNN_SHARED"])


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--passed", type=Path, help="a file of tests to leave out; passes are added")


def pytest_collection_modifyitems(config, items):
    if (path := config.getoption("--passed")) and path.exists():
        passed = set(json.loads(path.read_text("utf-8")))
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.getoption("--passed")) and not hasattr(config, "workerinput"):
        passed = json.loads(path.read_text("utf-8")) if path.exists() else []
        passed += [report.nodeid for report in terminalreporter.stats.get("passed", [])]
        path.write_text(json.dumps(passed), "utf-8")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line(f"\nskipped: {[r.longrepr for r in reporter.stats['skipped']]}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
