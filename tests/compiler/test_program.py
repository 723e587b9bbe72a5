import gc
import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import nnrnn
from nnrnn.compiler.lower import costs
from nnrnn.compiler.plan import planner, wide_loop
from nnrnn.compiler.run import cache, program, threads
from nnrnn.loop.traced import cache as steps
from tests.compiler.harness import on_each_engine, output_of, start_python, step_on_each_engine
from tests.recurrent.common import CELLS, assert_same, cell_of, leaf, normal, outcome


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(costs, "CYCLES_FOR_A_THREAD", 1)
    monkeypatch.setattr(steps, "_tables", steps._Tables())
    nnrnn.set_threads(3)
    yield
    nnrnn.set_threads(None)


def lstm(width=5, hidden=20):
    return nnrnn.LSTM(width, hidden).astype(np.float64).compile()


def input_gradient(layer, seed=0, batch=7):
    x = leaf(normal(batch, 9, 5, seed=seed))
    layer(x, lengths=[9, 0, 3, 9, 5, 1, 8][:batch])[0].sum().backward()
    return x.grad


@pytest.mark.parametrize(
    ("batch", "length", "width", "hidden"),
    [
        (1, 1, 1, 1),
        (2, 1, 37, 9),
        (1, 300, 3, 17),
        (7, 50, 70, 33),
        (450, 3, 2, 8),
        (13, 4, 5, 130),
        (1, 40, 150, 201),
    ],
)
def test_shards_chunks_and_tiles_of_every_shape_agree_with_numpy(batch, length, width, hidden):
    layer, x = lstm(width, hidden), normal(batch, length, width)
    assert_same(*on_each_engine(layer, x))
    assert_same(*on_each_engine(layer, x, mask=normal(batch, length, seed=1) > -0.5))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("hidden", [1, 2, 3, 5, 19])
def test_single_steps_of_odd_widths_agree_with_numpy(hidden, dtype, use_layout):
    use_layout("wide")
    layer, x = nnrnn.RNN(33, hidden).astype(dtype), normal(2, 1, 33).astype(dtype)
    with nnrnn.no_grad():
        state = layer(x)[1]
        expected = layer(x, state)[0].data
        layer.compile()
        for _ in range(2):  # every other call reads the weights from their other end
            np.testing.assert_allclose(layer(x, state)[0].data, expected, atol=1e-5)


def test_arrays_and_weights_may_have_any_strides():
    layer = lstm()
    weight = layer[0].cell.weight_hh
    weight.data = np.asfortranarray(weight.data)
    x = normal(5, 4, 6).transpose(2, 1, 0)[::2, ::-1]
    assert_same(*on_each_engine(layer, x))
    weight.data = np.repeat(weight.data, 2, axis=1)[:, ::2]
    with nnrnn.no_grad():
        assert_same(*([layer.compile(compiled)(x)[0]] for compiled in (False, True)))


def test_results_repeat_bit_for_bit():
    layer = lstm()
    x = normal(7, 40, 5)
    assert_same(*(outcome(layer(x), layer.parameters()) for _ in range(2)), tolerance=0)


def test_new_sizes_and_masks_compile_nothing():
    input_gradient(lstm())
    before = len(cache._loaded)
    lstm(11, 43)(leaf(normal(2, 30, 11)))[0].sum().backward()
    assert len(cache._loaded) == before


@pytest.mark.parametrize(("hidden", "batch"), [(20, 7), (300, 1)])  # rows or products are shared
def test_one_model_serves_several_threads_at_once(hidden, batch):
    gradient = partial(input_gradient, lstm(hidden=hidden), batch=batch)
    expected = list(map(gradient, range(40)))
    with ThreadPoolExecutor(4) as pool:
        assert_same(pool.map(gradient, range(40)), expected, tolerance=0)


def test_a_pickled_model_is_still_compiled():
    layer = lstm()
    expected = input_gradient(layer)
    copy = pickle.loads(pickle.dumps(layer))
    assert copy[0].cell.compiled
    assert_same([input_gradient(copy)], [expected], tolerance=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own():
    layer = lstm()
    expected = input_gradient(layer)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same([pool.apply_async(input_gradient, [layer]).get(60)], [expected], tolerance=0)


def test_blas_keeps_the_thread_count_that_the_user_set():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    with threadpoolctl.threadpool_limits(2):
        before = threadpoolctl.threadpool_info()
        input_gradient(lstm())
        assert threadpoolctl.threadpool_info()[: len(before)] == before


def test_the_thread_count_follows_the_setting_the_environment_and_then_the_affinity(monkeypatch):
    monkeypatch.setenv("NNRNN_THREADS", "5")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 4, 6, 7}, raising=False)
    assert nnrnn.get_threads() == 3
    nnrnn.set_threads(None)
    assert nnrnn.get_threads() == 5
    monkeypatch.setenv("NNRNN_THREADS", "many")
    with pytest.raises(ValueError, match="NNRNN_THREADS"):
        nnrnn.get_threads()
    monkeypatch.delenv("NNRNN_THREADS")
    assert nnrnn.get_threads() == 4
    with pytest.raises(ValueError, match="whole number"):
        nnrnn.set_threads(0)


def test_nothing_is_saved_for_each_step_under_no_grad():
    layer, x = lstm(), normal(4, 5000, 5)
    with nnrnn.no_grad():
        layer(x[:, :100])
        tracemalloc.start()
        y, _ = layer(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.1 * y.data.nbytes


@pytest.mark.parametrize("steps", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_while_batch_sizes_and_lengths_change(steps):
    layer, rng = lstm(), np.random.default_rng(0)
    optimizer = nnrnn.optim.Adam(layer.parameters())

    def train(sizes):
        for batch, length in sizes:
            layer(rng.normal(size=(batch, length, 5)))[0].sum().backward()
            optimizer.step()
        gc.collect()  # which empties Python's free lists: they can hold 2000 tuples of each size
        return tracemalloc.get_traced_memory()[0]

    train(1 + np.argwhere(np.ones((19, 19))))  # each size has a small entry in a bounded cache
    tracemalloc.start()
    first, second = (train(rng.integers(1, 20, (count, 2))) for count in (200, steps))
    tracemalloc.stop()
    assert second - first < 200_000


@pytest.mark.slow
@pytest.mark.parametrize("features", ["+sse2,+avx,+avx2,+fma", "+sse2"])
def test_narrower_vector_units_give_the_same_results(features):
    code = f"""
        from nnrnn.compiler.emit import target
        if not all(map(target.host().has, {features!r}.replace("+", "").split(","))):
            raise SystemExit(print("not on this processor"))
        target.host = lambda: target.Target("x86-64", {features!r})
        import numpy as np, nnrnn
        from tests.compiler.harness import on_each_engine
        from tests.recurrent.common import assert_same, normal
        for dtype, tolerance in ((np.float64, 1e-9), (np.float32, 2e-3)):
            layer = nnrnn.StackedLSTM(5, 19, 1).astype(dtype)
            assert_same(*on_each_engine(layer, normal(7, 3, 5).astype(dtype)), tolerance)
    """
    if output := output_of(start_python(code)):
        pytest.skip(output)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, np.inf),
        ({"cpu.max": "max 100000", "job/cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "50000 100000", "job/step/cpu.max": "400000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_the_quota_of_a_container_is_the_lowest_of_its_control_groups(tmp_path, files, expected):
    for name, text in (files | {"membership": "0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads._quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 400])  # one for each layout
def test_ctrl_c_stops_a_call_that_would_take_hours_and_the_next_one_works(size):
    code = f"""
        import _thread, signal, threading, numpy as np, nnrnn
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def run(steps):
            step = lambda _, h: (None, np.sin(h) + 1)
            return nnrnn.scan(step, None, np.ones((2, {size})), steps=steps, compile=True)[1]
        before = run(10**5)
        threading.Timer(0.5, _thread.interrupt_main).start()
        try:
            run(10**12)
        except KeyboardInterrupt:
            print((run(10**5) == before).all())
    """
    assert output_of(start_python(code)) == "True"


def test_a_tiny_cell_gets_the_narrow_layout_and_a_large_one_the_wide(monkeypatch):
    choices, choose = [], program.Program.choose
    monkeypatch.setattr(
        program.Program, "choose", lambda *a: choices.append(choose(*a)) or choices[-1]
    )
    for hidden in (2, 64):
        assert_same(*on_each_engine(nnrnn.GRU(2, hidden).astype(np.float64), normal(64, 50, 2)))
    assert [choice is None for choice in choices] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("kind", CELLS)
def test_every_cell_agrees_with_numpy_in_the_narrow_layout_and_repeats_exactly(kind, use_layout):
    use_layout("narrow", lanes=4, parts=3)
    layer, x = nnrnn.Recurrent(cell_of(kind, hidden=3)), normal(13, 37, 2)
    options = {"mask": normal(13, 37, seed=1) > -0.5, "reset": normal(13, 37, seed=2) > 1}
    expected, first = on_each_engine(layer, x, **options)
    assert_same(first, expected, 1e-8)
    assert_same(on_each_engine(layer, x, **options)[1], first, tolerance=0)


def test_a_kernel_that_needs_a_missing_function_is_never_run(monkeypatch):
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr("llvmlite.binding.address_of_symbol", lambda name: None)
    with pytest.raises(RuntimeError, match="needs fmod"):
        nnrnn.scan(lambda x, _: (np.fmod(x, 0.3), None), normal(2, 3, 9), None, compile=True)


def test_an_old_or_disabled_numba_is_named_and_counts_as_unavailable(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_DISABLE_JIT", "1")
        with pytest.raises(ImportError, match="NUMBA_DISABLE_JIT"):
            lstm()
    monkeypatch.setattr(nnrnn.compiler, "_numba_version", lambda: "0.60.0")
    with pytest.raises(ImportError, match=r"0\.61 or later, but 0\.60\.0"):
        lstm()
    assert not nnrnn.compiler.available()


@pytest.mark.slow
def test_a_long_step_is_cut_into_loops_of_a_bounded_length(use_layout, monkeypatch):
    use_layout("wide")
    lengths, finish = [], wide_loop.LoopBuilder.finish
    monkeypatch.setattr(
        wide_loop.LoopBuilder, "finish", lambda *a: lengths.append(len(a[0])) or finish(*a)
    )

    def long_step(cell, x, h):
        for _ in range(200):
            h = h + 0.01 * (h * cell.s * x[:, :1] - x)
        return h

    for expected, compiled in zip(*step_on_each_engine(long_step), strict=True):
        np.testing.assert_allclose(compiled, expected, 1e-9)
    assert sum(lengths) > 2000
    assert max(lengths) < 600


@pytest.mark.parametrize(
    "source",
    [
        "a @ b",
        *(
            pytest.param(s, marks=pytest.mark.slow)
            for s in ("(b.mT @ a.mT).mT", "a.mT.mT @ b[..., ::-1]")
        ),
        pytest.param("np.einsum('bik,bkj->bji', a, b).mT", marks=pytest.mark.slow),
    ],
)
def test_large_matrices_of_one_row_go_through_the_kernel_of_products(
    source, use_layout, monkeypatch
):
    use_layout("wide")
    planned, plan = [], planner.row_product
    monkeypatch.setattr(planner, "row_product", lambda *args: planned.append(args) or plan(*args))

    def step(a, b):
        y = np.tanh(eval(source, {"np": np, "a": a, "b": b}))
        return y, b + y[:, :9] / 4

    def loss(point, compiled):
        return (nnrnn.scan(step, *point, lengths=[3, 2], compile=compiled)[0] ** 3).sum()

    point = normal(2, 3, 13, 9) / 3, normal(2, 9, 19)
    got, expected = (nnrnn.value_and_grad(loss)(point, compiled)[1] for compiled in (True, False))
    for pair in zip(got, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-10)
    assert len(planned) == 3


@pytest.mark.parametrize(
    ("lanes", "dtype"), [(1, "d"), pytest.param(2, "f", marks=pytest.mark.slow)]
)
def test_steps_that_share_a_vector_agree_at_any_length(lanes, dtype, use_layout):
    use_layout("narrow", lanes)

    def step(x, h, w):
        h = np.tanh(h * np.exp(-w * x * x) + np.sin(x))
        return np.log(h * h + x * x), h

    def loss(point, compiled):
        arguments = {"weights": {"w": point[1]}, "compile": compiled}
        return nnrnn.scan(step, point[0], np.zeros((3, 2), dtype), **arguments)[0].mean()

    for length in 1, 3, 8, 259:
        point = normal(3, length, 2).astype(dtype), np.array([0.5, 1], dtype)
        got, expected = (nnrnn.value_and_grad(loss)(point, flag) for flag in (True, False))
        for pair in zip([got[0], *got[1]], [expected[0], *expected[1]], strict=True):
            np.testing.assert_allclose(*pair, 1e-3 if dtype == "f" else 1e-9, 1e-6)
