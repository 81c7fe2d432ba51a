"""JupyterLab on loopback, in headless Chromium.

To look at a notebook in both themes: `python -m tests.jupyterlab NOTEBOOK FOLDER [--run]`.
"""

import argparse
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest

THEMES = {"light": "JupyterLab Light", "dark": "JupyterLab Dark"}
WIDTH, HEIGHT, TALLEST = 1200, 1600, 16_000
SETTINGS = {
    # Every cell is drawn, even out of view; and nothing is fetched from anywhere else.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


class LabNotebook:
    """A notebook that is open in the browser. `page` is Playwright's."""

    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def run_all(self):
        """Unlike JupyterLab's own command, goes on after a cell that fails."""
        for index in range(self.page.locator(".jp-Notebook .jp-Cell").count()):
            self.run(index)

    def run(self, index):
        self.page.evaluate(
            "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index
        )
        self.command("notebook:run-cell")

    def use_theme(self, theme):
        self.command("apputils:change-theme", theme=THEMES[theme])
        self.page.wait_for_selector(f"body[data-jp-theme-name='{THEMES[theme]}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def screenshots(self, folder, name):
        """Save the whole notebook as NAME-light.png and NAME-dark.png, and return their paths by theme."""
        cells = self.page.locator(".jp-Notebook .jp-Cell")
        top, last = cells.first.bounding_box(), cells.last.bounding_box()
        height = int(last["y"] + last["height"] - top["y"]) + 200
        self.page.set_viewport_size({"width": WIDTH, "height": min(height, TALLEST)})
        paths = {theme: Path(folder) / f"{name}-{theme}.png" for theme in THEMES}
        for theme, path in paths.items():
            self.use_theme(theme)
            cells.first.scroll_into_view_if_needed()
            self.page.locator(".jp-NotebookPanel").screenshot(path=path)
        self.page.set_viewport_size({"width": WIDTH, "height": HEIGHT})
        return paths


@contextmanager
def open_in_jupyterlab(notebook):
    """Open a copy of `notebook`, a path or a list of cells' sources, with its kernel ready."""
    playwright = pytest.importorskip("playwright.sync_api")
    pytest.importorskip("jupyterlab")
    with tempfile.TemporaryDirectory() as folder, playwright.sync_playwright() as driver:
        home = Path(folder)
        _copy(notebook, home / "notebook.ipynb")
        with _server(home) as (address, token):
            # Without a Chromium on the path, Playwright uses the one that `playwright install` fetched.
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
            page.set_default_timeout(60_000)
            page.goto(f"{address}lab/tree/notebook.ipynb?token={token}")
            kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
            page.wait_for_selector("#jupyterlab-splash", state="detached")
            page.evaluate("jupyterapp.shell.collapseLeft()")
            yield LabNotebook(page)
            browser.close()


def _copy(notebook, target):
    if isinstance(notebook, list):
        document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in notebook])
        document.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(document, target)
    else:
        shutil.copy(notebook, target)


@contextmanager
def _server(home):
    for plugin, values in SETTINGS.items():
        path = home / f".settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    folders = {
        "JUPYTER_CONFIG_DIR": ".config",
        "JUPYTER_DATA_DIR": ".data",
        "JUPYTER_RUNTIME_DIR": ".runtime",
        "JUPYTERLAB_SETTINGS_DIR": ".settings",
        "JUPYTERLAB_WORKSPACES_DIR": ".workspaces",
        "IPYTHONDIR": ".ipython",
    }
    environment = {name: str(home / folder) for name, folder in folders.items()} | {"JUPYTER_TOKEN": token}
    options = "--no-browser --allow-root --ip=127.0.0.1 --port=0 --expose-app-in-browser"
    options += " --LabApp.extension_manager=readonly"
    with open(home / ".log", "w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options.split()]
        server = subprocess.Popen(command, cwd=home, env=os.environ | environment, stdout=log, stderr=log)
    try:
        yield _wait_for_address(server, home), token
    finally:
        server.terminate()
        server.wait()


def _wait_for_address(server, home):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        for record in home.glob(".runtime/jpserver-*.json"):
            if (text := record.read_text()).rstrip().endswith("}"):
                return json.loads(text)["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / '.log').read_text()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Take screenshots of a notebook, light and dark.")
    parser.add_argument("notebook", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", action="store_true", help="run its cells first")
    options = parser.parse_args()
    with open_in_jupyterlab(options.notebook) as lab:
        if options.run:
            lab.run_all()
        print(*lab.screenshots(options.folder, options.notebook.stem).values(), sep="\n")
