"""The docs say what the code does.

Every `python` block of a page runs, in order, in one namespace and an empty folder. A comment on
the line above a block ties its text to the truth:

    <!-- source: nnrnn/loop/bptt.py:backward -->        a copy of that definition; it is not run
    <!-- output -->                                     what the block before it prints

After a change to the source, `python tests/test_docs.py` rewrites both kinds.
"""

import ast
import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import types
from pathlib import Path

import matplotlib
import pytest

import nnrnn

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CHAPTERS = sorted(ROOT.glob("docs/tutorial/[0-9]*.md"))
STALE = "out of date: run `python tests/test_docs.py`, then reread the text around each change"

BLOCK = re.compile(
    r"^(?: *<!-- (?:source: (?P<source>\S+)|(?P<output>output)) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*).*\n(?P<body>(?:.*\n)*?) *```$",
    re.MULTILINE,
)
OPTIONAL = re.compile(r"\b(?:import|from) (torch|jax|onnxruntime|dask|pandas|safetensors)\b")
COMPILES = re.compile(r"\.compile\(|check_cell\((?!.*compiled=False)")


def definition(reference):
    """The text of `path:Class.method`, with its decorators, under a line that says what it is."""
    path, name = reference.split(":")
    text = (ROOT / path).read_text("utf-8")
    node = ast.parse(text)
    for part in name.split("."):
        members = {getattr(child, "name", None): child for child in node.body}
        assert part in members, f"the docs show {reference}, which does not exist"
        node = members[part]
    start = min(item.lineno for item in (node, *node.decorator_list))
    code = textwrap.dedent("\n".join(text.splitlines()[start - 1 : node.end_lineno]))
    if docstring := ast.get_docstring(node):  # the page explains the code, so keep one paragraph
        first = re.sub(r"\s+", " ", docstring.split("\n\n")[0])
        code = re.sub(r'(?s)""".*?"""', lambda _: f'"""{first}"""', code, count=1)
    return f"# From {path}: to read, not to run.\n{code}\n"


def with_bodies(text, body_for):
    """`text` with each block's body replaced, wherever `body_for(block)` is not None."""

    def replace(block):
        if (body := body_for(block)) is None:
            return block[0]
        body = textwrap.indent(body, block["indent"])
        return text[block.start() : block.start("body")] + body + block["indent"] + "```"

    return BLOCK.sub(replace, text)


def with_sources(page):
    return with_bodies(page.read_text("utf-8"), lambda b: b["source"] and definition(b["source"]))


def runs(block):
    return block["language"] in ("python", "py") and not block["source"]


def with_outputs(page):
    """Run the page as a script. Tracebacks give its own line numbers."""
    text, script, printed = page.read_text("utf-8"), types.ModuleType("__main__"), []
    script.__file__ = str(page)

    def run(block):
        if runs(block):
            code = "\n" * text.count("\n", 0, block.start("body")) + textwrap.dedent(block["body"])
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                exec(compile(code, page, "exec"), vars(script))
            printed.append("".join(f"{line.rstrip()}\n" for line in stdout.getvalue().splitlines()))
        return block["output"] and printed[-1]

    nnrnn.manual_seed(0)
    matplotlib.use("agg")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setitem(sys.modules, "__main__", script)
        try:
            return with_bodies(text, run)
        finally:
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close("all")


def code_of(page):
    return "".join(b["body"] for b in BLOCK.finditer(page.read_text("utf-8")) if runs(b))


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def slow_if_heavy(page):
    heavy = OPTIONAL.search(code_of(page)) or COMPILES.search(code_of(page))
    return pytest.param(page, marks=[pytest.mark.slow] if heavy else [])


@pytest.mark.parametrize("page", [slow_if_heavy(p) for p in PAGES if code_of(p)], ids=name_of)
def test_the_code_runs_and_prints_what_the_page_shows(page):
    for module in OPTIONAL.findall(code_of(page)):
        pytest.importorskip(module)
    assert with_outputs(page) == page.read_text("utf-8"), STALE


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_library_code_on_the_page_equals_the_source(page):
    text = page.read_text("utf-8")
    assert with_sources(page) == text, STALE
    tied = [block for block in BLOCK.finditer(text) if block["source"] or block["output"]]
    assert len(tied) == len(re.findall(r"(?m)^ *<!-- *(?:source|output)", text)), "a stray marker"


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def broken_links(page):
    for link in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            yield link
        elif anchor and target.suffix == ".md":
            headings = re.findall(r"(?m)^#+ (.*)", prose(target).lower())
            if anchor not in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]:
                yield link


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("examples/**/*.md"))], ids=name_of)
def test_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_stale_page_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n[a](#title) [b](#other) [c](gone.md) [d](https://example.org)\n"
        "<!-- source: tests/test_docs.py:name_of -->\n```python\nold\n```\n"
        "```python\nprint(6 * 7)\n```\n<!-- output -->\n```text\n41\n```\n"
    )
    assert "not to run.\ndef name_of(page):\n    return" in with_sources(page)
    assert with_outputs(page) == page.read_text().replace("41", "42")
    assert list(broken_links(page)) == ["#other", "gone.md"]


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_one_script_draws_every_figure(tmp_path):
    pytest.importorskip("playwright")
    if not (shutil.which("dot") and shutil.which("chromium")):
        pytest.skip("Graphviz or Chromium is not installed")
    python("docs/figures/make.py", "--epochs", "1", "--folder", tmp_path)
    drawn = {path.name for path in tmp_path.iterdir()}
    assert drawn == {path.name for path in ROOT.glob("docs/figures/*.png")}


def test_the_readmes_table_is_the_map_of_every_page():
    table = (ROOT / "README.md").read_text("utf-8").split("\n## Pages\n")[1]
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in table
    ] == []


def run_notebook(path, folder):
    """What each code cell prints."""
    run = "import sys, nbclient, nbformat\n"
    run += "print(nbformat.writes(nbclient.execute(nbformat.read(sys.argv[1], 4))))"
    cells = json.loads(python("-c", run, path, cwd=folder))["cells"]
    return [str(cell["outputs"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.slow
def test_the_tour_runs(tmp_path):
    pytest.importorskip("nbclient")
    run_notebook(ROOT / "examples/tour.ipynb", tmp_path)


@pytest.fixture(scope="module")
def notebooks(tmp_path_factory):
    pytest.importorskip("jupytext")
    folder = tmp_path_factory.mktemp("notebooks")
    python("docs/tutorial/notebooks.py", "--folder", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("chapter", CHAPTERS, ids=name_of)
def test_the_chapter_runs_as_a_notebook(chapter, notebooks, tmp_path):
    pytest.importorskip("nbclient")
    path = notebooks / f"{chapter.stem}.ipynb"
    cells = json.loads(path.read_text("utf-8"))["cells"]
    code = ["".join(cell["source"]) + "\n" for cell in cells if cell["cell_type"] == "code"]
    (answer,) = [number for number, cell in enumerate(code) if cell.startswith("%%writefile")]
    assert "".join(code[:answer] + code[answer + 2 :]) == code_of(chapter)
    figures = sum(len(cell.get("attachments", ())) for cell in cells)
    assert figures == prose(chapter).count("![")
    shutil.copytree(ROOT / "examples/exercises", tmp_path / "examples/exercises")
    (tmp_path / "notebooks").mkdir()
    printed = run_notebook(path, tmp_path / "notebooks")
    assert re.search(r"0 of \d pass", printed[answer + 1]), "it is graded, and is not yet done"


@pytest.mark.slow
def test_writing_the_notebooks_again_keeps_a_students_work(tmp_path):
    pytest.importorskip("jupytext")
    (tmp_path / "01-tape.ipynb").write_text("mine")
    python("docs/tutorial/notebooks.py", "--folder", tmp_path)
    assert (tmp_path / "01-tape.ipynb").read_text() == "mine"


@pytest.mark.parametrize("chapter", CHAPTERS, ids=name_of)
def test_the_chapter_is_listed_and_has_an_exercise_and_further_reading(chapter):
    text = chapter.read_text("utf-8")
    assert f"]({chapter.name})" in (chapter.parent / "index.md").read_text("utf-8")
    assert re.search(r"## Further reading\n\n- ", text)
    exercise = re.search(r"exercises/grade.py answers.py (\w+)", text)[1]
    table = (ROOT / "examples/exercises/README.md").read_text("utf-8")
    assert re.search(rf"{chapter.name}(#exercise)?\) \| `{exercise}` \|", table)


@pytest.mark.parametrize("chapter", CHAPTERS, ids=name_of)
def test_each_of_the_chapters_questions_has_an_answer(chapter):
    def numbers(page, heading):
        section = prose(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]
        return re.findall(r"(?m)^(\d)\. ", section)

    title = prose(chapter).splitlines()[0].removeprefix("# ")
    questions = numbers(chapter, "Questions")
    assert questions in (["1", "2"], ["1", "2", "3"])
    assert numbers(chapter.parent / "answers.md", title) == questions


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        before = page.read_text("utf-8")
        page.write_text(with_sources(page), "utf-8")
        if "<!-- output -->" in before:
            page.write_text(with_outputs(page), "utf-8")
        if page.read_text("utf-8") != before:
            print("rewrote", name_of(page))
