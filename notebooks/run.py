"""Executes a notebook in a real kernel and prints what it showed.

python notebooks/run.py NOTEBOOK [--page FILE.html] [--save]
"""

import argparse
import re
import sysconfig
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert import HTMLExporter

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    NotebookClient(
        notebook, timeout=600, record_timing=False, store_widget_state=False, coalesce_streams=True
    ).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop(_WIDGET, None)  # Without a kernel its plain form is all that can show.
    return notebook


def text_of(notebook: nbformat.NotebookNode) -> str:
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pieces = [
        each.get("text") or "\n".join(each.get("traceback", ())) or each.data.get("text/plain", "")
        for each in outputs
    ]
    return _COLOUR.sub("", "\n".join(piece.rstrip() + "\n" for piece in pieces if piece.strip()))


def _without_local_paths(text: str) -> str:
    """Tracebacks name the folder where libraries are installed, which means nothing to another reader."""
    return text.replace(sysconfig.get_path("purelib"), "...")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--page", type=Path, help="also write it as a web page")
    parser.add_argument("--save", action="store_true", help="store the outputs in the notebook")
    options = parser.parse_args()
    executed = execute(nbformat.read(options.notebook, as_version=4))
    print(text_of(executed))
    if options.save:
        options.notebook.write_text(_without_local_paths(nbformat.writes(executed)) + "\n", encoding="utf-8")
    if options.page:
        options.page.parent.mkdir(parents=True, exist_ok=True)
        options.page.write_text(HTMLExporter().from_notebook_node(executed)[0], encoding="utf-8")
        print(f"The page with the plots is {options.page.resolve()}")
