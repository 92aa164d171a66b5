"""Real JupyterLab on 127.0.0.1, driven through Chromium."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = 120_000
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}

expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        (pytest.fail if os.environ.get("PROMPTLAB_REQUIRE_BROWSER") else pytest.skip)(
            "Chromium is not installed"
        )
    # Chromium refuses to start its sandbox as root.
    sandbox = not (hasattr(os, "geteuid") and os.geteuid() == 0)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET, chromium_sandbox=sandbox)
        yield browser
        browser.close()


@contextmanager
def jupyterlab(root, home):
    """Serves ``root`` with its own settings in ``home``, and yields the server's details."""
    for name, values in _SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    folders = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "PROMPTLAB_DIMENSIONS": "dimensions.yaml",
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    with (home / "lab.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options, "--LabApp.extension_manager=readonly"],
            cwd=root,
            env=os.environ | {name: str(home / folder) for name, folder in folders.items()},
            stdout=log,
            stderr=log,
        )
    try:
        details = home / "runtime" / f"jpserver-{process.pid}.json"
        while "is running at" not in (home / "lab.log").read_text() or not details.exists():
            assert process.poll() is None, (home / "lab.log").read_text()
            time.sleep(0.2)
        yield json.loads(details.read_text())
    finally:
        process.terminate()
        process.wait(30)


class Notebook:
    def __init__(self, browser, server, path, height=1400):
        self.page = browser.new_page(viewport={"width": 1280, "height": height})
        self.page.set_default_timeout(PATIENCE)
        self.page.goto(f"{server['url']}lab/tree/{path}?reset&token={server['token']}")
        self._settle()
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def run_all(self):
        self.command("notebook:run-all-cells")
        expect(self.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
        assert (
            self.page.locator(
                '[data-mime-type="application/vnd.jupyter.stderr"]', has_text="Error"
            ).all_inner_texts()
            == []
        )

    def restart(self):
        self.command("notebook:clear-all-cell-outputs")
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self._settle()

    def output(self, source):
        """The output of the cell whose code holds this text."""
        editor = self.page.locator(".jp-InputArea-editor", has_text=source)
        return self.page.locator(".jp-CodeCell", has=editor).last.locator(".jp-OutputArea")

    def _settle(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(
            f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'"
        )


def press(area, label):
    area.get_by_role("button", name=label, exact=True).click()
