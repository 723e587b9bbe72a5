import errno
import io
import json
import os
import pickle
import re
import stat
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from nnrnn import GRU, Linear, Network
from nnrnn.checkpoint import CheckpointError, load, load_checkpoint, save
from nnrnn.training import optim
from tests.checkpoint.models import anatomy

WEIGHT = "model.head.weight.npy"


@pytest.fixture
def path(tmp_path):
    model = Network(GRU(2, 2), Linear(2, 2))
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(np.ones((1, 2, 2))).sum().backward()
    optimizer.step()
    save(model, tmp_path / "model.npz", optimizer=optimizer, epoch=3, extra=[np.arange(3), "x"])
    return tmp_path / "model.npz"


def contents(path):
    model, optimizer, *rest = load_checkpoint(path)
    return anatomy([model, optimizer.parameters, optimizer.state_dict(), rest])


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def repack(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)


def description(path):
    with np.load(path) as arrays:
        return arrays["nnrnn"].item().decode()


def reword(path, old, new):
    assert old in description(path)
    repack(path, {"nnrnn.npy": npy(np.array(description(path).replace(old, new, 1).encode()))})


def declare_size(path, name, size):
    """Make the archive's directory claim that a member unpacks to `size` bytes."""
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(name.encode()) - 22, size)
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda p: p.write_bytes(b""), "empty"),
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:999]), "truncated"),
        (lambda p: p.write_bytes(pickle.dumps({})), "not an .npz"),
        (lambda p: np.savez(p, weight=np.ones(2)), "not an nnrnn checkpoint.*load_state_dict"),
        (lambda p: reword(p, '"version": 2', '"version": 3'), "version 3.*Upgrade"),
        (lambda p: reword(p, '"GRU"', '"os.system"'), "'os.system', which this release"),
        (lambda p: reword(p, '"final"', '{"function": "numpy.load"}'), "'numpy.load', which"),
        (lambda p: reword(p, '"final"', '{"code": 1}'), "unknown entry"),
        (lambda p: reword(p, '"readout"', '"forward"'), r"Network\.forward, which no file may"),
        (lambda p: reword(p, '"readout"', '"__class__"'), "which no file may"),
        (lambda p: reword(p, '"model": {', '"model": 1, "old": {'), "holds no model"),
        (lambda p: reword(p, '"hidden_size": 2', '"hidden_size": 2000000'), "has been changed"),
        (lambda p: reword(p, '"final"', "[" * 101 + "]" * 101), "limit of 100 levels"),
        (lambda p: reword(p, '"final"', "[" * 50_000 + "]" * 50_000), "limit of 100 levels"),
        (
            lambda p: repack(p, {"nnrnn.npy": bytes(2**21)}, zipfile.ZIP_DEFLATED),
            "description is past the limit",
        ),
        (lambda p: repack(p, {WEIGHT: None}), "lacks the float32 array model.head.weight"),
        (lambda p: repack(p, {WEIGHT: npy(np.float32([1]))}), r"of shape \[2, 2\]"),
        (lambda p: repack(p, {WEIGHT: npy(np.array([None]))}), "pickles are never read"),
        (lambda p: repack(p, {WEIGHT: npy_header((2**14, 2**14))}), "declares shape.*holds 0"),
        (lambda p: repack(p, {WEIGHT: b"\x93NUMPY\2\0" + b"\xff" * 4}), "not a version 1.0"),
        (lambda p: repack(p, {}, zipfile.ZIP_BZIP2), "packed in an unknown way"),
        (lambda p: declare_size(p, WEIGHT, 2**31), "declares 2,147.* past the limit"),
        (lambda p: declare_size(p, "nnrnn.npy", 2**31), "past the limit"),
    ],
)
def test_a_bad_file_is_named_with_the_cause_and_takes_no_memory(path, spoil, cause):
    spoil(path)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=f"{re.escape(str(path))}: .*{cause}"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_brackets_in_text_are_not_nesting(path):
    save(Linear(1, 1), path, extra=(extra := ['\\"' + "[{" * 999, "\\", "[" * 999]))
    assert load_checkpoint(path).extra == extra


def test_a_long_description_is_refused_even_in_a_large_file(path, monkeypatch):
    monkeypatch.setattr("nnrnn.checkpoint.archive.MAX_DESCRIPTION", 100)
    with pytest.raises(CheckpointError, match="description is past the limit"):
        load(path)


def test_a_missing_file_is_the_usual_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.npz"):
        load(tmp_path / "absent.npz")


def test_a_compressed_or_big_endian_copy_loads(path):
    expected, weight = contents(path), load(path).head.weight.data
    repack(path, {WEIGHT: npy(weight.astype(">f4"))}, zipfile.ZIP_DEFLATED)
    assert contents(path) == expected


def assert_refused_or_right(path, expected):
    try:
        assert contents(path) == expected
    except CheckpointError as error:
        assert str(path) in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, zipfile.ZIP_DEFLATED])
def test_damaged_bytes_give_a_clear_error_or_the_right_data(path, compression):
    if compression:
        repack(path, {}, compression)
    whole, expected = path.read_bytes(), contents(path)
    directory = whole.index(b"PK\1\2")  # the part that no CRC covers

    @settings(max_examples=250)
    @given(
        start=st.integers(0, len(whole) - 1) | st.integers(directory, len(whole) - 1),
        removed=st.none() | st.integers(0, len(whole)),
        junk=st.binary(min_size=1, max_size=4),
    )
    def check(start, removed, junk):
        end = start + (len(junk) if removed is None else removed)
        path.write_bytes(whole[:start] + junk + whole[end:])
        assert_refused_or_right(path, expected)

    check()


def test_an_edited_description_gives_a_clear_error_or_the_right_data(path):
    text, expected = description(path), contents(path)
    tokens = list(re.finditer(r'"[^"]*"|[\w.]+', text))
    others = [None, True, -1, 10**12, 0.5, "dtype", "Stack", [], {}, {"same": 0}, {"same": 99}]

    @settings(max_examples=150)
    @given(st.sampled_from(tokens), st.sampled_from(others))
    def check(token, other):
        edited = text[: token.start()] + json.dumps(other) + text[token.end() :]
        repack(path, {"nnrnn.npy": npy(np.array(edited.encode()))})
        assert_refused_or_right(path, expected)

    check()


def save_in_a_process(path, setup):
    program = f"""
import os, resource, signal, sys
import numpy as np
from nnrnn import Linear
from nnrnn.checkpoint import save
{setup}
save(Linear(200, 200), sys.argv[1])
"""
    return subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)


KILL = "lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)"
LIMIT_SIZE = "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup",
    [f"{LIMIT_SIZE}; signal.signal(signal.SIGXFSZ, {KILL})", f"os.replace = {KILL}"],
    ids=["while writing", "before renaming"],
)
def test_a_process_killed_during_save_leaves_the_old_file_whole(path, setup):
    before = path.read_bytes()
    assert save_in_a_process(path, setup).returncode == -9
    assert path.read_bytes() == before
    (draft,) = set(path.parent.iterdir()) - {path}
    assert draft.stat().st_size >= 50_000


@pytest.mark.slow
def test_running_out_of_space_while_writing_leaves_only_the_old_file(path):
    before = path.read_bytes()
    error = save_in_a_process(path, LIMIT_SIZE).stderr.splitlines()[-1]
    assert error.startswith("OSError") and str(path) in error
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_full_disk_that_shows_only_at_the_flush_leaves_only_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.npz"):
        save(Linear(2, 2), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_keeps_links_and_permissions_and_replaces_only_files(path):
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    save(Linear(2, 2), link)
    assert link.is_symlink() and type(load(path)) is Linear
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match="not a file"):
        save(Linear(2, 2), pipe)
    assert pipe.is_fifo()
