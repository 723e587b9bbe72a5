import base64
import json
import re
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import nnrnn
from nnrnn import GRU, LSTM, Embedding, Linear, Network, Stack, plot

TEXT = "to be, or\nnot to be"
ALPHABET = sorted(set(TEXT))
IDS = np.array([[ALPHABET.index(character) for character in TEXT]])
VISIBLE = str.maketrans("\n ", "↵␣")
MARKUP = ["</script>", "<!--", "<b>bold</b>", "&amp;", "\"'\\", "{{data}}", "é😀", "\u2028"]


def language_model(size=None, layers=1):
    size = size or len(ALPHABET)
    return Stack(Embedding(size, 3), LSTM(3, 4, layers), nnrnn.Dropout(0.5), Linear(4, size))


def data_of(page):
    return json.loads(re.search(r'"application/json">(.*?)</script>', page.html)[1])


def unpacked(text, rows):
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(rows, -1)


def test_influence_is_the_gradient_of_the_likeliest_log_odds(engine):
    model = engine(Stack(GRU(len(ALPHABET), 4), Linear(4, len(ALPHABET))).astype(np.float64))
    x = np.eye(len(ALPHABET))[IDS[0]]
    likeliest = model(x[None])[0].data[0].argmax(axis=-1)

    def log_odds(batch):
        p = softmax(model(batch)[0].data, axis=-1)[:, np.arange(len(TEXT)), likeliest]
        return np.log(p / (1 - p))

    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    jacobian = (log_odds(x + nudges) - log_odds(x - nudges)).reshape(*x.shape, -1) / 2e-6
    shown = unpacked(data_of(plot.explore(model, TEXT, ALPHABET))["influence"], len(TEXT))
    assert_allclose(shown, np.linalg.norm(jacobian, axis=1).T, rtol=1e-4, atol=1e-8)


def test_a_certain_prediction_still_has_influences():
    model = language_model()
    model[3].load_state_dict(
        {"weight": model[3].weight.data, "bias": 999 * np.eye(len(ALPHABET))[0]}
    )
    data = data_of(plot.explore(model, TEXT, ALPHABET))
    assert data["predictions"][0][0] == [ALPHABET[0], 1]
    assert unpacked(data["influence"], len(TEXT)).diagonal().all()


def test_the_model_runs_in_eval_mode_and_is_left_as_it_was():
    model = language_model(layers=2)
    assert plot.explore(model, TEXT, ALPHABET) == plot.explore(model, TEXT, ALPHABET)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_every_form_of_vocabulary_gives_the_same_page():
    model, by_token = language_model(), {token: i for i, token in enumerate(ALPHABET)}
    forms = ALPHABET, "".join(ALPHABET), np.array(ALPHABET), dict(reversed(by_token.items()))
    assert len({plot.explore(model, TEXT, form) for form in forms}) == 1


def test_layers_and_the_rows_of_our_own_steps_have_plain_names():
    class Mine(nnrnn.LSTMCell):
        def step(self, x, state):
            return state, nnrnn.Saved(f=x)

    size = len(ALPHABET)
    model = Stack(GRU(size, 2, bidirectional=True), LSTM(4, 2, zoneout=0.1), Mine(2, size))
    layers = data_of(plot.explore(model, TEXT, ALPHABET))["layers"]
    labels = ["1 of 4: GRU", "2 of 4: GRU, reading backwards", "3 of 4: LSTM", "4 of 4: Mine"]
    assert [layer["label"] for layer in layers] == labels
    gru, _, lstm, mine = (list(dict(layer["rows"])) for layer in layers)
    assert "update gate z" in gru
    assert "forget gate f" in lstm
    assert mine == ["h", "c", "f"]


def test_mistakes_are_named(monkeypatch):
    model, diverged = language_model(), language_model()
    diverged.load_state_dict({name: v * np.nan for name, v in diverged.state_dict().items()})
    for words, call in {
        "Module": lambda: plot.explore({}, TEXT, ALPHABET),
        "list of strings": lambda: plot.explore(model, IDS[0], ALPHABET),
        "but has 0": lambda: plot.explore(model, "", ALPHABET),
        "but has 1001": lambda: plot.explore(model, "t" * 1001, ALPHABET),
        "'Z', which is not": lambda: plot.explore(model, "toZ", ALPHABET),
        "no order": lambda: plot.explore(model, TEXT, set(ALPHABET)),
        "repeats": lambda: plot.explore(model, TEXT, TEXT),
        "from 0 to 1": lambda: plot.explore(model, "to", {"t": 1, "o": 2}),
        "Pass classes=": lambda: plot.explore(model, TEXT, ALPHABET, classes=["no", "yes"]),
        "diverge": lambda: plot.explore(diverged, TEXT, ALPHABET),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    monkeypatch.setattr(plot.explorer, "MAX_VALUES", 100)
    with pytest.raises(ValueError, match="shorter text"):
        plot.explore(model, TEXT, ALPHABET)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (path := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Open a page from a file, offline. Any error, and any request for more, fails the test."""
    tab, problems, path = browser.new_page(offline=True), [], tmp_path / "page.html"
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))

    def open_page(page):
        page.save(path)
        tab.goto(path.as_uri())
        return tab

    yield open_page
    tab.close()
    assert problems == []


def opacities(tab, selector):
    colours = tab.locator(selector).evaluate_all("all => all.map(e => e.style.backgroundColor)")
    return np.array([float([*re.findall(r"[\d.]+", colour), 1][3]) for colour in colours])


def column(tab, selector):
    names, entries = (tab.locator(f"#gates {s}").all_text_contents() for s in (".name", selector))
    return dict(zip(names, entries, strict=True))


@pytest.mark.slow
def test_after_back_the_table_is_that_of_the_layer_in_the_menu(show):
    tab = show(plot.explore(language_model(layers=2), TEXT, ALPHABET))
    tables = [column(tab, ".value")]
    tab.select_option("#layer", index=1)
    tables.append(column(tab, ".value"))
    assert tables[0] != tables[1]
    tab.goto("about:blank")
    tab.go_back()
    assert column(tab, ".value") == tables[tab.locator("#layer").evaluate("e => e.selectedIndex")]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["click", "Escape"])
def test_a_click_pins_the_position_until_it_is_let_go(show, release):
    tab = show(plot.explore(language_model(), TEXT, ALPHABET))
    tab.click("#token-3")
    for target in ("#token-12", "#gates tbody td[data-position='9'] >> nth=0", "#unit"):
        tab.hover(target)
        assert "position 3," in tab.text_content("#position")
    tab.click("#token-3") if release == "click" else tab.keyboard.press(release)
    tab.hover("#token-0")
    assert "position 0," in tab.text_content("#position")


@pytest.mark.slow
@pytest.mark.parametrize("width", [375, 1100])
def test_nothing_moves_as_the_pointer_does_and_each_row_states_its_scale(show, width):
    model, text = language_model(), TEXT * 6
    model[1][0].cell.bias.data[:] = 9  # so the cell state counts the steps
    tab = show(plot.explore(model, text, ALPHABET))
    tab.set_viewport_size({"width": width, "height": 1400})
    places = set()
    for t in (0, 2, 9, 60, len(text) - 1):
        tab.hover(f"#token-{t}")
        cells = tab.locator("#gates tbody td >> nth=0"), tab.locator("#strongest")
        places.add(str([cell.bounding_box() for cell in cells]))
    assert len(places) == 1
    scales = column(tab, ".limit")
    assert scales["forget gate f"] == "scale ±1"
    assert scales["cell state c"] == f"scale ±{column(tab, '.value')['cell state c']}"
    assert tab.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.slow
def test_pointing_shows_a_prediction_and_what_it_depends_on(show):
    model = language_model().eval()
    page = plot.explore(model, TEXT, ALPHABET)
    tab = show(page)
    tab.hover("#token-6")
    assert tab.text_content("#position") == "at position 6, where it reads “␣”"
    logits = model(IDS)[0].data[0, 6]
    best, likeliest = softmax(logits).max(), ALPHABET[logits.argmax()]
    assert likeliest != " "
    assert tab.text_content("#likeliest") == f"Predicts “{likeliest.translate(VISIBLE)}”"
    assert tab.locator("#prediction td").nth(1).text_content() == f"{best:.1%}"
    norms = unpacked(data_of(page)["influence"], len(TEXT))[6]
    assert norms[:7].all()
    assert not norms[7:].any()
    assert_allclose(opacities(tab, "#text span"), np.sqrt(norms / norms.max()), atol=0.01)


@pytest.mark.slow
def test_the_keyboard_picks_a_position_a_layer_and_a_unit(show):
    model = language_model(layers=2).eval()
    tab = show(plot.explore(model, TEXT, ALPHABET))
    position = ["Tab", "Home", "ArrowLeft", "ArrowRight", "ArrowRight"]
    for key in [*position, "Tab", "ArrowDown", "Tab", "End", "ArrowLeft"]:
        tab.keyboard.press(key)
    assert tab.get_attribute("#text", "aria-activedescendant") == "token-2"

    with nnrnn.record(model) as traces:
        model(IDS)
    trace = list(traces.values())[1]
    rows = {name.split()[-1]: value for name, value in column(tab, ".value").items()}
    assert {*"hcifgo"} <= set(rows)
    assert rows == {name: f"{trace[name][0, 2, 2]:.2f}" for name in rows}
    forget = f"#gates tbody tr:nth-child({list(rows).index('f') + 1}) td"
    assert_allclose(opacities(tab, forget), trace["f"][0, :, 2], atol=0.01)


@pytest.mark.slow
def test_a_classifier_has_one_prediction_for_the_whole_text(show):
    model = Network(GRU(2, 3, bidirectional=True), Linear(6, 2))
    tab = show(plot.explore(model, ["so", "so", "good"], ["good", "so"], classes=["no", "yes"]))
    tab.hover("#token-0")
    assert tab.text_content("#position") == "for the whole text"
    assert sorted(tab.locator("#prediction td:first-child").all_text_contents()) == ["no", "yes"]
    assert opacities(tab, "#text span").all()


@pytest.mark.slow
@pytest.mark.parametrize("in_notebook", [False, True])
def test_text_stays_text(show, in_notebook):
    page = plot.explore(language_model(len(MARKUP)), MARKUP, MARKUP)
    if in_notebook:
        tab = show(plot.Page(f'<meta charset="utf-8">{page._repr_html_()}')).frame_locator("iframe")
    else:
        tab = show(page)
    tab.locator("#token-2").hover()
    assert tab.locator("#text span").all_text_contents() == MARKUP
    assert tab.locator("#gates thead th").all_text_contents() == MARKUP
    assert tab.locator("#position").text_content().endswith(f"“{MARKUP[2]}”")
    assert tab.locator("b:not(caption > b)").count() == 0
