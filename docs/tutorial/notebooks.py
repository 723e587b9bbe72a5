"""Write each chapter of the course as a Jupyter notebook: `python docs/tutorial/notebooks.py`."""

import argparse
import base64
import re
from pathlib import Path

import jupytext

HERE = Path(__file__).resolve().parent
CHAPTERS = sorted(HERE.glob("[0-9]*.md"))
OUTPUT = re.compile(r"(?ms)^<!-- output -->\n```text\n.*?^```\n\n?")
EXCERPT = re.compile(r"(?ms)^<!-- source: \S+ -->\n```(python\n.*?)^```$")
LINK = re.compile(r"\]\(([\w./-]+\.(?:md|py|png))(#[\w-]+)?\)")
PROBLEMS = HERE.parents[1] / "examples" / "exercises" / "problems.py"
GRADING = re.compile(r"(?m)^```console\n((?:.* answers\.py.*\n)+)```$")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook_of(chapter):
    """The notebook's text. Its links to other files work from a folder at the top of the clone."""
    text = OUTPUT.sub("", chapter.read_text("utf-8"))
    text = EXCERPT.sub(r"~~~\1~~~", text)  # Jupytext makes code cells only from backtick fences
    text = GRADING.sub(lambda commands: exercise_cells(chapter, commands[1]), text)
    notebook = jupytext.reads(text, "md")
    notebook.metadata = {"kernelspec": KERNEL}
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            relink(cell)
    return jupytext.writes(notebook, "ipynb")


def exercise_cells(chapter, commands):
    """A cell that holds the chapter's part of problems.py and saves it, and one that grades it."""
    number, file = int(chapter.stem[:2]), f"exercise_{chapter.stem[:2]}.py"
    preamble, *sections = re.split(r"(?m)^(?=# Chapter \d)", PROBLEMS.read_text("utf-8"))
    own = [section for section in sections if section.startswith(f"# Chapter {number}.")]
    code = preamble.split('"""', 2)[2] + "".join(own)  # without the file's docstring
    commands = commands.replace("answers.py", file)
    grading = re.sub(r"(?m)^(?=.)", "!", commands.replace(" examples/", " ../examples/"))
    return (
        "In this notebook, write your answer in the next cell. Run it to save it, and run the cell "
        "after it for the grade. That needs the notebook to be in the clone's `notebooks` folder."
        f"\n\n```python\n%%writefile {file}\n{code.strip()}\n```\n\n```python\n{grading}```"
    )


def relink(cell):
    """Attach the cell's figures to it, and point its links to chapters at their notebooks."""

    def replace(link):
        target, anchor = HERE / link[1], link[2] or ""
        if target.suffix == ".png":
            picture = {"image/png": base64.b64encode(target.read_bytes()).decode()}
            cell.setdefault("attachments", {})[target.name] = picture
            return f"](attachment:{target.name})"
        if target in CHAPTERS:
            return f"]({target.stem}.ipynb)"
        return f"](../{target.resolve().relative_to(HERE.parents[1]).as_posix()}{anchor})"

    cell.source = LINK.sub(replace, cell.source)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=HERE.parents[1] / "notebooks")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for chapter in CHAPTERS:
        path = folder / f"{chapter.stem}.ipynb"
        if path.exists():
            print(f"kept {path}, which may hold your work; delete it to get a new one")
        else:
            path.write_text(notebook_of(chapter), "utf-8")
            print(f"wrote {path}")


if __name__ == "__main__":
    main()
