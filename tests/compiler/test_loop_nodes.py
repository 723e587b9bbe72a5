"""A loop as a node of the graph, built by hand and run without the tape."""

import numpy as np
import pytest

from nnrnn.compiler import Program
from nnrnn.trace import Sweep, TracedStep, Tracing
from nnrnn.trace.loops import InnerLoop, LoopNodes

REAL, BOOL = np.dtype(float), np.dtype(bool)


def halving_program(limit):
    """At each step, `x` is multiplied by the weight `w` until it is below 1."""
    outer, inner = Tracing(REAL), Tracing(REAL)
    w, x, dy = outer.weight(np.array(0.5)), outer.rows((), REAL), outer.rows((), REAL)
    running, old, dnew = inner.rows((), BOOL), inner.rows((), REAL), inner.rows((), REAL)
    inner.graph.running, nodes = running.node, inner.nodes
    forward = Sweep([], nodes([running, old]), [], nodes([old * w >= 1, old * w]), [], (), (), True)
    dw = inner.total((dnew * old).sum(), w)
    backward = Sweep([], nodes([dnew]), [], nodes([dnew * w]), [], [], [dw])
    loop = InnerLoop(TracedStep(inner.graph, (), forward, backward), 1, limit)

    loop = LoopNodes(outer.graph, loop, outer.nodes([x >= 1, x]))
    (dx,), totals = loop.backward([dy.node])
    checks = [(loop.results[0], lambda row: RuntimeError(f"row {row}"))]
    forward = Sweep([x.node], [], [], [], loop.results[1:])
    backward = Sweep([x.node, dy.node], [], [], [], [dx], [], totals)
    return Program(TracedStep(outer.graph, [w], forward, backward, checks))


@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_each_row_stops_on_its_own(use_layout, layout):
    use_layout(layout)
    program, w = halving_program(10**9), np.array(0.5)
    counts = np.random.default_rng(0).integers(0, 200, (19, 3, 1))
    x = 0.75 * 2.0**counts
    (y,), call = program.forward([x, w], 19, 3)
    dx, dw = program.backward(call, [x, np.ones_like(x), w])
    np.testing.assert_array_equal(y, 0.75)
    np.testing.assert_array_equal(dx, 0.5**counts)
    np.testing.assert_allclose(dw, (counts * 0.75 / w).sum())


@pytest.mark.parametrize("layout", ["wide", "narrow"])
def test_a_failed_check_names_its_row(use_layout, layout):
    use_layout(layout)
    x = np.full((6, 2, 1), 31.0)
    program = halving_program(5)
    np.testing.assert_array_equal(program.forward([x, np.array(0.5)], 6, 2)[0][0], 31 / 32)
    x[4, 1] = 32
    with pytest.raises(RuntimeError, match="row 4"):
        program.forward([x, np.array(0.5)], 6, 2)
