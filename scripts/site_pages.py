"""MkDocs hooks for the pages that are not in docs/.

Those are the README and its neighbours, the reference, which is drawn from the docstrings, and a
page for each other file that the manual links to.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
NEIGHBOURS = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changelog.md",
}
LINK = re.compile(r"\[([^\]]*)\]\((?!https?:)([^)#]+)(#[^)]*)?\)")


def page_of(path):
    if path.parent == ROOT / "docs":
        return path.name
    return NEIGHBOURS.get(path) or f"files/{path.relative_to(ROOT).as_posix().lstrip('.')}.md"


def linked_from(path):
    return {(path.parent / target).resolve() for _, target, _ in LINK.findall(text_of(path))}


def text_of(path):
    return path.read_text("utf-8")


def with_site_links(path):
    """A page's text, with links that lead to other pages. A link to a folder becomes text."""

    def relink(match):
        label, target, anchor = match.groups("")
        linked = (path.parent / target).resolve()
        if linked.is_dir():
            return label
        relative = os.path.relpath(page_of(linked), os.path.dirname(page_of(path)) or ".")
        return f"[{label}]({Path(relative).as_posix()}{anchor})"

    return LINK.sub(relink, text_of(path))


def reference():
    import devctx

    names = [f"devctx.{name}" for name in devctx.__all__]
    names += [f"devctx.testing.{name}" for name in devctx.testing.__all__]
    names += ["devctx.workers.pools.initializer", "devctx.workers.dask_plugin.DaskPlugin"]
    names += [f"devctx.cuda.{name}" for name in devctx.cuda.__all__]
    return "# API reference\n\n" + "".join(f"::: {name}\n\n" for name in names)


def on_files(files, config):
    manual = {*NEIGHBOURS, *(ROOT / "docs").glob("*.md")}
    waiting, seen = list(manual), set(manual)
    while waiting:
        path = waiting.pop()
        if path.suffix == ".md":
            text = with_site_links(path)
            # MkDocs serves the images in docs/ itself.
            new = {x for x in linked_from(path) - seen if x.is_file() and x.suffix != ".png"}
            waiting += new
            seen |= new
        else:
            text = f"# {path.name}\n\n`````{path.suffix[1:]}\n{text_of(path)}`````\n"
        if existing := files.get_file_from_path(page_of(path)):
            files.remove(existing)
        inclusion = InclusionLevel.INCLUDED if path in manual else InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page_of(path), content=text, inclusion=inclusion))
    files.append(File.generated(config, "reference.md", content=reference()))
    return files
