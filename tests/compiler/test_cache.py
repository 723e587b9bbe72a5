import importlib.util
import marshal
import pkgutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import nnrnn
from nnrnn.compiler import emit
from nnrnn.compiler.emit import build, target
from nnrnn.compiler.run import cache
from tests.compiler.harness import output_of, start_python

FLOAT = np.dtype(np.float32)
RUN = """
    import sys, numpy as np, nnrnn
    nnrnn.manual_seed(0)
    y, _ = nnrnn.RNN(2, 3).compile()(np.ones((2, 4, 2)))
    print(y.data.sum(), "numba" in sys.modules)
"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and the list of what gets compiled for it."""
    monkeypatch.setenv("NNRNN_CACHE", str(tmp_path / "cache"))
    built, object_code = [], build.object_code
    monkeypatch.setattr(build, "object_code", lambda *a: built.append(a) or object_code(*a))
    return built


def test_a_kernel_is_compiled_once_for_each_dtype(builds):
    assert cache._object_code("copy", FLOAT) == cache._object_code("copy", FLOAT)
    cache._object_code("copy", np.dtype(np.float64))
    assert len(builds) == 2
    assert cache.folder().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"\x55"])
def test_a_damaged_file_is_compiled_again_and_replaced(builds, damage):
    cache._object_code("copy", FLOAT)
    (path,) = cache.folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache._object_code("copy", FLOAT) == cache._object_code("copy", FLOAT)
    assert len(builds) == 2


def test_another_processor_or_setting_of_numba_misses_the_cache(builds, monkeypatch):
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    for _ in range(2):
        cache._object_code("copy", FLOAT)
    monkeypatch.setenv("NUMBA_OPT", "0")
    cache._object_code("copy", FLOAT)
    other = target.host()._replace(features=target.host().features + ",-rtm")
    monkeypatch.setattr(target, "host", lambda: other)
    cache._object_code("copy", FLOAT)
    assert len(builds) == 3


def test_the_key_covers_every_module_that_writes_machine_code():
    assert {f"emit.{m.name}" for m in pkgutil.iter_modules(emit.__path__)} < {*cache._GENERATOR}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".py", ".pyc"])
def test_packages_in_zip_files_share_kernels_only_if_their_code_is_equal(tmp_path, suffix):
    code = "from nnrnn.compiler.run import cache; print(cache._toolchain().hex())"
    root, archive, keys = Path(nnrnn.__file__).parent, tmp_path / "package.zip", []
    for change in ("", "", "FUNCTIONS['sin'] = FUNCTIONS['cos']"):
        with zipfile.ZipFile(archive, "w") as members:
            for path in root.rglob("*.py"):
                name = str(path.relative_to(root.parent).with_suffix(suffix))
                text = path.read_bytes() + (change.encode() if path.stem == "vector_math" else b"")
                if suffix == ".pyc":
                    body = marshal.dumps(compile(text, name, "exec"))
                    text = importlib.util.MAGIC_NUMBER + bytes(12) + body
                members.writestr(name, text)
        keys.append(output_of(start_python(f"import sys; sys.path[0] = {str(archive)!r}; {code}")))
    assert keys[0] == keys[1] != keys[2]


def test_a_cache_that_cannot_be_written_does_no_harm(builds):
    cache.folder().write_text("a file, which stops even the superuser")
    assert cache._object_code("copy", FLOAT)


@pytest.mark.slow
def test_two_processes_fill_the_cache_at_once_and_a_third_needs_no_numba(tmp_path):
    first, second = map(output_of, [start_python(RUN, NNRNN_CACHE=tmp_path) for _ in range(2)])
    total = first.split()[0]
    assert second.split()[0] == total
    assert output_of(start_python(RUN, NNRNN_CACHE=tmp_path)) == f"{total} False"
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


def test_without_numba_compile_names_the_extra_and_the_rest_works(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    layer = nnrnn.LSTM(2, 3)
    with pytest.raises(ImportError, match=r"\[fast\]"):
        layer.compile()
    assert layer(np.ones((1, 2, 2)))[0].shape == (1, 2, 3)


def test_importing_the_package_loads_nothing_heavier_than_numpy():
    code = "import sys, nnrnn; print(*{name.partition('.')[0] for name in sys.modules})"
    heavy = {"numba", "llvmlite", "scipy", "tqdm", "matplotlib", "onnx", "torch", "hypothesis"}
    assert heavy.isdisjoint(output_of(start_python(code)).split())


@pytest.mark.slow
def test_kernels_load_beside_an_array_of_several_gigabytes():
    code = """
        import numpy as np, nnrnn
        held = np.zeros(3 << 30, np.uint8)
        nnrnn.LSTM(3, 8).compile()(np.ones((2, 4, 3)))[0].sum().backward()
    """
    for _ in range(8):  # where the loader puts things differs from run to run
        assert output_of(start_python(code)) == ""
