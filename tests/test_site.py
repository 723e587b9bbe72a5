"""The site that docs/theme/build.py makes, as files and in a browser."""

import html
import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import nnrnn

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("zensical")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, ROOT / "docs/theme/build.py", "--folder", folder], check=True)
    return folder


def page(site, name):
    return (site / name / "index.html").read_text("utf-8")


def test_formulas_are_mathml_in_characters_that_the_font_has(site):
    from fontTools.ttLib import TTFont

    with TTFont(site / "assets/course-math.woff") as font:
        known = set(map(chr, font.getBestCmap()))
    assert "<math" in page(site, "tutorial/04-bptt")
    for path in site.glob("tutorial/**/index.html"):
        text = path.read_text("utf-8")
        assert not re.search(r"\$\$|\\odot|\\frac", text), f"{path} has a formula as raw text"
        assert not re.search(r'(?:src|stylesheet" href)="(?:https?:)?//', text), "needs a network"
        formulas = re.sub(r"<[^>]*>", "", "".join(re.findall(r"(?s)<math.*?</math>", text)))
        assert set(html.unescape(formulas)) - known - set("\n\u2061") == set(), path


def test_search_finds_the_guides_and_no_source_file_or_answer(site):
    items = json.loads((site / "search.json").read_text("utf-8"))["items"]
    pages = {item["location"].partition("#")[0] for item in items}
    assert {"scan/", "tutorial/04-bptt/"} <= pages
    assert (site / "source/examples/exercises/solutions.py").exists()
    assert [name for name in pages if name.startswith("source/") or "answers" in name] == []


def test_the_reference_has_every_public_name_and_shows_how_to_call_a_layer(site):
    api = page(site, "api")
    documented = set(re.findall(r'id="nnrnn\.(?:\w+\.)*(\w+)"', api))
    public = [*nnrnn.__all__, *nnrnn.plot.__all__, *nnrnn.dynamics.__all__]
    modules = {name for name, value in vars(nnrnn).items() if isinstance(value, types.ModuleType)}
    assert set(public) - modules - documented == set()

    text = re.sub(r"<[^>]*>", "", api)
    assert re.search(r"(?s)\nLSTM\(\n +input_size,\n.{,3000}?forward\(\n +x,\n", text)
    returns = re.findall(r"(?s)Returns:</span></p>\s*<ul>(.*?)</ul>", api)
    assert {entry.count('<li class="doc-section-item') for entry in returns} == {1}


def test_a_chapter_has_its_notebook_and_marks_its_quotations(site):
    assert "excerpt" in page(site, "tutorial/04-bptt")
    assert (site / "tutorial/04-bptt.ipynb").exists()


@pytest.fixture(scope="module")
def phone(site):
    playwright = pytest.importorskip("playwright.sync_api")
    if (path := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path)
        yield browser.new_page(viewport={"width": 375, "height": 700}, offline=True)


def test_on_a_phone_a_formula_that_is_cut_off_says_so(site, phone):
    phone.goto((site / "tutorial/04-bptt/index.html").as_uri())
    phone.wait_for_selector(".formula.cut")
    assert phone.evaluate("[...document.fonts].map(font => font.status)") == ["loaded"]
    formulas = phone.locator("div.formula").evaluate_all(
        "all => all.map(e => "
        "[e.scrollWidth > e.clientWidth + 1, getComputedStyle(e, '::after').content])"
    )
    assert {(is_cut, "Scroll" in sign) for is_cut, sign in formulas} == {
        (True, True),
        (False, False),
    }


def test_chapter_8_links_to_its_exercise_and_to_a_live_explorer(site, phone):
    def follow(text):
        phone.goto((site / "tutorial/08-forget-gate/index.html").as_uri())
        link = phone.locator(f"article a:has-text('{text}')").first.evaluate("a => a.href")
        phone.goto(link.replace("/#", "/index.html#"))

    follow("problems.py")
    assert "def memory_backward" in phone.text_content(":target + *")
    follow("try it")
    phone.click("#token-39")
    assert "position 39" in phone.text_content("#position")
