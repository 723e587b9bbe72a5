"""Draw every figure of the docs: `python docs/figures/make.py`.

It needs Matplotlib and Graphviz, and for the one screenshot Playwright and Chromium.
"""

import argparse
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import nnrnn
from nnrnn import Linear, Network, Tensor, mse_loss, plot

STEPS, HIDDEN, FORGET_BIAS = 50, 16, 3.0
TIMES, PLUS, SIGMA, TANH, ONE_MINUS = OPS = r"$\odot$", "$+$", r"$\sigma$", "tanh", "$1 - z$"


def adding(count):
    """Each step has a value and a mark. The target is the sum of the two marked values."""
    rng = nnrnn.seeding.generator()
    values, marks = rng.uniform(-1, 1, (count, STEPS)), np.zeros((count, STEPS))
    for start in (0, STEPS // 2):  # one mark in each half
        marks[np.arange(count), start + rng.integers(STEPS // 2, size=count)] = 1
    return np.stack([values, marks], axis=-1), (values * marks).sum(axis=1, keepdims=True)


def models(**options):
    nnrnn.manual_seed(0)
    bodies = {
        "RNN": nnrnn.RNN(2, HIDDEN),
        "GRU": nnrnn.GRU(2, HIDDEN, **options),
        "LSTM": nnrnn.LSTM(2, HIDDEN, **options),
    }
    return {name: Network(body, Linear(HIDDEN, 1)) for name, body in bodies.items()}


def trace_of(model, x, y):
    with nnrnn.record(model) as traces:
        mse_loss(model(x), y).backward()
    model.zero_grad()
    return traces["body.layers.0"]


def draw_flow(ax, title, named_models, x, y):
    """The gradient of each model's memory: `c` for the LSTM, and `h` for the others."""
    for name, model in named_models.items():
        trace = trace_of(model, x, y)
        plot.gradient_flow({name: trace}, "c" if "c" in trace else "h", ax=ax)
    ax.set(title=title, ylabel="")
    ax.legend(loc="lower right")


def adding_figures(folder, epochs):
    """The gradient before and after training, and the inside of the trained LSTM."""
    nnrnn.manual_seed(1)
    training, test = adding(1024), adding(256)
    figure = Figure((10, 3.6), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    draw_flow(axes[0], "Default initialisation", models(), *test)
    biased = models(forget_bias=FORGET_BIAS)
    draw_flow(axes[1], f"Forget bias of {FORGET_BIAS:g}", biased, *test)

    histories = {
        name: nnrnn.fit(
            model,
            *training,
            loss=mse_loss,
            optimizer=nnrnn.optim.Adam(model.parameters(), lr=0.02),
            epochs=epochs,
            validation=test,
            progress=False,
        )
        for name, model in biased.items()
    }
    trained = {f"{name} {histories[name].validation_loss[-1]:.2g}": biased[name] for name in biased}
    print("Mean squared error:", ", ".join(trained))
    draw_flow(axes[2], f"Forget bias of {FORGET_BIAS:g}, after training", trained, *test)
    axes[2].legend(loc="lower right", title="squared error", fontsize=10, handlelength=1)
    axes[0].set_ylabel("norm of the state's gradient")
    figure.suptitle(
        f"Adding two marked values in {STEPS} steps: the gradient flows from right to left"
    )
    figure.savefig(folder / "gradient-flow.png")

    lstm, (x, y) = biased["LSTM"], test
    figure = Figure((8, 5.6), layout="constrained")
    top, *below = figure.subplots(4, sharex=True, height_ratios=[2, 3, 3, 3])
    row = x[:, 8:-8].prod(axis=2).sum(axis=1).argmax()  # large marked values, away from the ends
    values, marks = x[row].T
    top.bar(range(STEPS), values, color=np.where(marks, "C3", "0.75"))
    top.set(ylabel="input", title="A trained LSTM adds the two values marked in red")
    plot.gates(trace_of(lstm, x, y), ["i", "f", "h"], row=row, axes=below)
    figure.savefig(folder / "gates.png")
    figure = plot.overview(lstm, histories["LSTM"], x[:32], y[:32], loss=mse_loss)
    figure.savefig(folder / "overview.png", dpi=100)


def influence_figure(folder, name, panels):
    """One influence map for each `title: (layer, sequence arguments)`."""
    x = nnrnn.seeding.generator().standard_normal((12, 3))
    figure = Figure((10, 3.1), layout="constrained")
    for ax, (title, (layer, options)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        plot.influence(layer, x, ax=ax, **options).set_title(title)
        ax.images[0].set_clim(1e-3, 1)  # one scale for all
    for ax in figure.axes[3:5]:
        ax.remove()
    figure.savefig(folder / name)


def tape_figure(folder):
    x, w = Tensor(3.0, requires_grad=True), Tensor(2.0, requires_grad=True)
    a = x * w
    b = a + x
    text = plot.graphviz(a * b, x=x, w=w, a=a, b=b)
    command = ["dot", "-Tpng", "-Gdpi=130", "-o", folder / "tape.png"]
    subprocess.run(command, input=text.encode(), check=True)


def diagram(size, nodes):
    """Axes with a box for each `name: (x, y, text)`, and a function that draws arrows."""
    ax = Figure(size, layout="constrained").subplots()
    boxes = {}
    for name, (x, y, text) in nodes.items():
        colour = "#fde68a" if text in OPS else "#f1f5f9"
        style = {"boxstyle": "round,pad=0.45", "facecolor": colour, "edgecolor": "0.4"}
        boxes[name] = ax.text(x, y, text, ha="center", va="center", size=13, bbox=style)
        ax.update_datalim([(x, y)])
    ax.margins(0.08, 0.1)
    ax.axis("off")

    def arrow(start, end, label="", back=False):
        """Values go straight, in black. Gradients come back on a curve, in red."""
        a, b = np.array(nodes[start][:2]), np.array(nodes[end][:2])
        colour, level = "C3" if back else "0.15", a[1] == b[1]
        style = {"arrowstyle": "-|>", "color": colour, "lw": 1.4}
        style |= {"patchA": boxes[start].get_bbox_patch(), "patchB": boxes[end].get_bbox_patch()}
        ax.annotate("", b, a, arrowprops=style | {"connectionstyle": f"arc3,rad={-0.3 * back}"})
        shift = ((0, -52) if back else (0, 9)) if level else ((20, 0) if back else (-6, 0))
        align = "center" if level else "left" if back else "right"
        place = {"textcoords": "offset points", "ha": align, "va": "center"}
        ax.annotate(label, (a + b) / 2, shift, color=colour, size=12, **place)

    return ax, arrow


def by_hand_figure(folder):
    """The worked example of BPTT, with the numbers that the library computes."""
    cell = nnrnn.RNNCell(1, 1, nonlinearity="relu", bias=False)
    cell.load_state_dict({"weight_ih": [[2.0]], "weight_hh": [[0.5]]})
    layer, x, target = nnrnn.Recurrent(cell), np.array([2, 2, 1]), np.array([3, 3, 1])
    with nnrnn.record(layer) as traces:
        error = layer(x[None, :, None])[0].reshape(3) - target
        (0.5 * error**2).sum().backward()
    h, dh = traces[""]["h"].ravel(), traces[""].grad["h"].ravel()
    nodes = {}
    for t in range(3):
        nodes["x", t] = t, 0, f"$x_{t} = {x[t]}$"
        nodes["h", t] = t, 1, f"$h_{t} = {h[t]:g}$\n$dh_{t} = {dh[t]:g}$"
        nodes["loss", t] = t, 2, f"loss, with\ntarget {target[t]}"
    ax, arrow = diagram((8.5, 4), nodes)
    for t in range(3):
        arrow(("x", t), ("h", t), r"$\times 2$")
        arrow(("h", t), ("loss", t))
        arrow(("loss", t), ("h", t), f"$dy_{t} = {error.data[t]:g}$", back=True)
        if t:
            arrow(("h", t - 1), ("h", t), r"$\times 0.5$")
            arrow(("h", t), ("h", t - 1), rf"$0.5 \times {dh[t]:g} = {dh[t] / 2:g}$", back=True)
    ax.figure.savefig(folder / "by-hand.png", bbox_inches="tight")


def cell_figure(path, size, nodes, routes, values, gradients):
    """A cell's step. A route goes from node to node, by way of any corners `(x, y)` between."""
    ax, _ = diagram(size, nodes)
    boxes = {name: text.get_bbox_patch() for name, text in zip(nodes, ax.texts, strict=True)}
    for route in routes:
        for start, end in itertools.pairwise(route):
            a, b = (nodes[stop][:2] if stop in nodes else stop for stop in (start, end))
            style = {"arrowstyle": "-|>" if end in nodes else "-", "color": "0.15", "lw": 1.4}
            style |= {"patchA": boxes.get(start), "patchB": boxes.get(end)}
            ax.annotate("", b, a, arrowprops=style | {"shrinkA": 0, "shrinkB": 0})
    for labels, colour in [(values, "0.15"), (gradients, "C3")]:
        for text, (x, y) in labels.items():
            ax.text(x, y, text, color=colour, size=13, ha="center", va="center")
    ax.figure.savefig(path, bbox_inches="tight")


def lstm_figure(folder):
    nodes = {
        "c_prev": (0, 4, "$c_{t-1}$"),
        "keep": (2, 4, TIMES),
        "add": (4, 4, PLUS),
        "c": (6, 4, "$c_t$"),
        "c_next": (8.6, 4, "next step"),
        "write": (4, 3, TIMES),
        "tanh": (6, 3, TANH),
        "show": (6, 2.1, TIMES),
        "h": (7, 2.1, "$h_t$"),
        "h_next": (8.6, 2.1, "next step\nand loss"),
        "f": (2, 1.3, SIGMA),
        "i": (3, 1.3, SIGMA),
        "g": (4, 1.3, TANH),
        "o": (5, 1.3, SIGMA),
        "h_prev": (0, 0.3, "$h_{t-1}$"),
        "x": (3.5, -0.8, "$x_t$"),
        "a": (3.5, 0.3, r"    $x_t U^\top + h_{t-1} W^\top + b$,  cut into four blocks    "),
    }
    routes = [
        ["c_prev", "keep", "add", "c", "c_next"],
        ["c", "tanh", "show", "h", "h_next"],
        ["h_prev", "a"],
        ["x", "a"],
        [(2, 0.53), "f", "keep"],
        [(3, 0.53), "i", (3, 3), "write", "add"],
        [(4, 0.53), "g", "write"],
        [(5, 0.53), "o", (5, 2.1), "show"],
    ]
    values = {"$f$": (1.85, 1.9), "$i$": (2.85, 1.9), "$g$": (3.85, 1.9), "$o$": (4.85, 1.9)}
    values |= {"forget": (2, 4.5), "write": (4, 4.5), "output": (6, 1.6)}
    gradients = {
        r"$\leftarrow dc_t^{next}$": (7.2, 4.25),
        r"$\leftarrow dh_t$": (7.65, 2.35),
        r"$\leftarrow dc_t$": (5, 4.25),
        r"$\leftarrow dc_t \odot f$": (1.05, 4.25),
        r"$\leftarrow da\,W$": (0.85, 0.58),
    }
    cell_figure(folder / "lstm.png", (10, 4.6), nodes, routes, values, gradients)


def gru_figure(folder):
    nodes = {
        "h_prev": (0, 4, "$h_{t-1}$"),
        "keep": (5, 4, TIMES),
        "add": (7, 4, PLUS),
        "h": (8.6, 4, "$h_t$"),
        "for_z": (2, 2.8, r"$x_z + h_{t-1} W_z^\top$"),
        "z": (3.5, 2.8, SIGMA),
        "rest": (5.9, 2.8, ONE_MINUS),
        "write": (7, 2.8, TIMES),
        "for_r": (2, 1.6, r"$x_r + h_{t-1} W_r^\top$"),
        "r": (3.5, 1.6, SIGMA),
        "for_n": (2, 0.4, r"$h_{t-1} W_n^\top$"),
        "reset": (4.4, 0.4, TIMES),
        "x": (5.7, 1.6, "$x_n$"),
        "sum": (5.7, 0.4, PLUS),
        "n": (7, 0.4, TANH),
    }
    routes = [
        ["h_prev", "keep", "add", "h"],
        ["h_prev", (0, 0.4), "for_n", "reset", "sum", "n", "write", "add"],
        [(0, 2.8), "for_z", "z", "rest", "write"],
        [(5, 2.8), "keep"],
        [(0, 1.6), "for_r", "r", (4.4, 1.6), "reset"],
        ["x", "sum"],
    ]
    values = {"$z$": (4.2, 3), "$r$": (4.1, 1.8), "$u$": (5, 0.6), "$n$": (7.15, 1.6)}
    gradients = {r"$\leftarrow dh_t$": (7.8, 4.22), r"$\leftarrow dh_t \odot z$": (2.5, 4.22)}
    cell_figure(folder / "gru.png", (10, 3.8), nodes, routes, values, gradients)


def eigenvalue_figure(folder):
    """The RNN of chapter 6, with its recurrent weights scaled to three spectral radii."""
    rng = np.random.default_rng(0)
    alphabet, ids = np.unique(list(nnrnn.datasets.shakespeare()), return_inverse=True)
    u, w = rng.normal(0, 0.3, (32, len(alphabet))), rng.normal(0, 32**-0.5, (32, 32))
    figure = Figure((10, 3.8), layout="constrained")
    plane, flow = figure.subplots(1, 2, width_ratios=[2, 3])
    circle = np.exp(1j * np.linspace(0, 2 * np.pi))
    plane.plot(circle.real, circle.imag, color="0.5", lw=1)
    layer = nnrnn.Recurrent(nnrnn.RNNCell(len(alphabet), 32, bias=False).astype(np.float64))
    for colour, radius in {"C3": 3.0, "C1": 1.2, "C0": 0.5}.items():
        scaled = w * radius / np.abs(np.linalg.eigvals(w)).max()
        eigenvalues = np.linalg.eigvals(scaled)
        plane.scatter(eigenvalues.real, eigenvalues.imag, 10, colour)
        layer.cell.load_state_dict({"weight_ih": u, "weight_hh": scaled})
        with nnrnn.record(layer) as traces:
            layer(np.eye(len(alphabet))[ids[None, :51]])[0][:, -1].sum().backward()
        norms = traces[""].grad_norm("h")[0, ::-1]
        linear = [np.linalg.matrix_power(scaled, k).sum(axis=0) for k in range(51)]
        flow.semilogy(norms / norms[0], colour, label=rf"$\rho = {radius:g}$")
        flow.semilogy(np.linalg.norm(linear, axis=1) / norms[0], colour, linestyle="--")
    plane.set(title="Eigenvalues, and the unit circle", aspect=1)
    plane.set(xlabel="real part", ylabel="imaginary part")
    flow.set(title="The gradient with tanh (solid) and without (dashed)")
    flow.set(xlabel="steps back from the loss", ylabel="relative norm of dh")
    flow.grid(alpha=0.3)
    flow.legend()
    figure.savefig(folder / "eigenvalues.png")


def explorer_figure(folder, epochs):
    """A screenshot of the page for the character model of chapter 8."""
    text = nnrnn.datasets.shakespeare()
    alphabet, ids = np.unique(list(text), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(ids, 33)[::32]
    windows = windows[: len(windows) * 9 // 10]
    nnrnn.manual_seed(0)
    model = nnrnn.Stack(nnrnn.Embedding(61, 16), nnrnn.LSTM(16, 64, forget_bias=1), Linear(64, 61))
    options = {"optimizer": nnrnn.optim.Adam(model.parameters(), lr=0.01), "progress": False}
    x, y = windows[:, :-1], windows[:, 1:]
    nnrnn.fit(model, x, y, loss=nnrnn.cross_entropy, epochs=epochs, **options)
    passage = text[text.index("But, soft! what light") :][:213]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1040, "height": 890})
        tab.set_content(plot.explore(model, passage, alphabet).html)
        tab.click(f"#token-{passage.index('yonder') + 4}")
        tab.screenshot(path=folder / "explorer.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    rcParams.update({"savefig.dpi": 140, "font.size": 11})

    for draw in (tape_figure, by_hand_figure, lstm_figure, gru_figure, eigenvalue_figure):
        draw(options.folder)
    explorer_figure(options.folder, min(options.epochs, 5))
    adding_figures(options.folder, options.epochs)
    nnrnn.manual_seed(0)
    layer, other = (nnrnn.GRU(3, 8, forget_bias=1.0) for _ in range(2))
    directions = {
        "Forward": (layer, {}),
        "Reverse": (nnrnn.Reverse(other), {}),
        "Bidirectional": (nnrnn.Bidirectional(layer, other), {}),
    }
    influence_figure(options.folder, "directions.png", directions)
    cuts = {f"truncate={k}": (layer, {"truncate": k}) for k in (None, 5, 2)}
    influence_figure(options.folder, "truncation.png", cuts)


if __name__ == "__main__":
    main()
