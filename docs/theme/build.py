"""Build the site: `python docs/theme/build.py`. To read it, run `python -m http.server -d site`.

The pages are written to be read in a clone, where a link can lead to any file. So this script
copies them, makes a page of each file that they link to, and has Zensical build that copy.
"""

import argparse
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

THEME = Path(__file__).resolve().parent
DOCS, ROOT = THEME.parent, THEME.parents[1]
README = ROOT / "README.md"
NOTEBOOKS = runpy.run_path(str(DOCS / "tutorial" / "notebooks.py"))
CHAPTERS, PROBLEMS = NOTEBOOKS["CHAPTERS"], NOTEBOOKS["PROBLEMS"]

LINK = re.compile(r"(!?)\[([^\[\]]+)\]\(([^)\s:#]+)(#[^)\s]*)?\)")
EXCERPT = re.compile(r"(<!-- source: \S+ -->\n)```python")
SCREENSHOT = re.compile(r"!\[[^\]]*\]\((\S*figures/)explorer\.png\)")
NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"


def place(path):
    """Where a file of the repository is on the site, or None if it is not there."""
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS) and path.suffix in (".md", ".png"):
        return path.relative_to(DOCS).as_posix()
    if path.suffix in (".py", ".md", ".toml") and path.is_relative_to(ROOT):
        return f"source/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"
    return None


def navigation():
    """The pages of the README's table, in its order, with the chapters under the course."""
    table = README.read_text("utf-8").split("\n## Pages\n")[1].split("\n## ")[0]
    entries = [{"Home": "index.md"}]
    for first_column in re.findall(r"(?m)^\|([^|]*)\|", table):
        for _, title, link, _ in LINK.findall(first_column):
            target = place(ROOT / link)
            if target == "tutorial/index.md":
                target = [{"Start here": target}, *map(place, CHAPTERS)]
            entries.append({title[0].upper() + title[1:]: target})
    return entries


def source_page(path):
    """A file's code. The exercises get a heading for each chapter, for links to land on."""
    parts = re.split(r"(?m)^(?=# Chapter \d)", path.read_text("utf-8"))
    page = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    for part in parts:
        if (chapter := re.match(r"# Chapter \d+", part)) and f"#{chapter[0]}\n" not in page:
            page += f"#{chapter[0]}\n\n"
        page += f"````{path.suffix[1:]}\n{part.rstrip()}\n````\n\n"
    return page


def markdown_page(path, linked):
    """A page's text for the site. The files that it links to are added to `linked`."""

    def relink(link):
        mark, label, target, anchor = link[1], link[2], (path.parent / link[3]).resolve(), link[4]
        if not target.exists():
            return link[0]  # for Zensical to report
        if place(target) is None:
            return label
        if target not in linked:
            linked.append(target)
        if target == PROBLEMS and path in CHAPTERS:
            anchor = f"#chapter-{int(path.stem[:2])}"
        relative = Path(os.path.relpath(place(target), Path(place(path)).parent)).as_posix()
        return f"{mark}[{label}]({relative}{anchor or ''})"

    text = LINK.sub(relink, path.read_text("utf-8"))
    text = EXCERPT.sub(r"\1``` { .python .excerpt .no-copy }", text)
    text = SCREENSHOT.sub(r"\g<0>\n\n[Open this page and try it](\1romeo.html)", text)
    if path in CHAPTERS:
        download = (
            f"[Download this chapter as a notebook]({path.stem}.ipynb){{ data-search-exclude }}"
        )
        text = text.replace("\n", f"\n\n{download}\n", 1)
    return text


def copy_pages(folder):
    """Write the site's pages into `folder`. Only the manual and the course can be searched."""
    files = [README, *sorted(DOCS.rglob("*.md"))]
    for path in files:  # which grows as links are found
        copy = folder / place(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            shutil.copy(path, copy)
            continue
        text = markdown_page(path, files) if path.suffix == ".md" else source_page(path)
        is_searched = not place(path).startswith("source/") and path.stem != "answers"
        copy.write_text(text if is_searched else NOT_SEARCHED + text, "utf-8")
    for chapter in CHAPTERS:
        notebook = (folder / place(chapter)).with_suffix(".ipynb")
        notebook.write_text(NOTEBOOKS["notebook_of"](chapter), "utf-8")


def run(*arguments, folder):
    """Run Python in `folder`, where it imports this clone's package and the theme's extension."""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{THEME}"}
    subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True)


def build(site):
    with tempfile.TemporaryDirectory() as project:
        project = Path(project)
        copy_pages(project / "docs")
        shutil.copytree(THEME / "assets", project / "docs" / "assets")
        chapter = (DOCS / "tutorial" / "08-forget-gate.md").read_text("utf-8")
        code = "".join(re.findall(r"(?ms)(?<!-->\n)^```python\n(.*?)^```$", chapter))
        run("-c", code, folder=project / "docs" / "figures")  # which saves its explorer there
        settings = (THEME / "site.yml").read_text("utf-8")
        (project / "site.yml").write_text(f"{settings}nav: {json.dumps(navigation())}\n", "utf-8")
        run("-m", "zensical", "build", "--strict", "--config-file", "site.yml", folder=project)
        shutil.copytree(project / "site", site, dirs_exist_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "site")
    build(parser.parse_args().folder)
