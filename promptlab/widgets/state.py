"""What the panels share. The files are the truth; this only holds the last reading of them."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from promptlab.errors import PromptlabError
from promptlab.inputs.comparisons import load_labels
from promptlab.inputs.editing import edit
from promptlab.inputs.experiment import Experiment
from promptlab.report.page import Block, Text
from promptlab.results.comparison import Comparison
from promptlab.widgets.parts import Panel
from promptlab.workflows.runs import history, load_run
from promptlab.workflows.study import Study

_TYPING_PAUSE = 0.5


class Showing:
    """A result on show, and the panels that follow it. Exports go to files that start with ``stem``."""

    def __init__(self, stem: Path, result: Comparison | None = None) -> None:
        self.stem, self.result = stem, result
        self.stale = False
        self.lock = threading.RLock()
        self._followers: list[tuple[Panel, Callable[[], None]]] = []

    def follow(self, panel: Panel, refresh: Callable[[], None]) -> None:
        with self.lock, panel.reporting():
            self._followers.append((panel, refresh))
            refresh()

    def show(self, result: Comparison | None) -> None:
        with self.lock:
            self.result = result
            for panel, refresh in self._followers:
                with panel.reporting():
                    refresh()

    def standing(self) -> list[Block]:
        """What to say above a result that is absent or out of date."""
        if self.result is None:
            return [Text("There is no result yet. Press Run.", "quiet")]
        return [Text("Stale: the settings have changed since this run. Run again.", "warning")] * self.stale


class Bench(Showing):
    """An experiment file, its latest run, and whether the two still match."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.with_name(f"{path.stem}-report"))
        self.path = path
        self.experiment = Experiment.load(path)
        self.study: Study | None = None
        self.problem = ""
        self._labels_seen: object = False
        self._timer: threading.Timer | None = None

    def edit(self, **changes: Any) -> None:
        with self.lock:
            try:
                edit(self.path, **changes)
            finally:
                self.reload()

    def save_pending(self) -> None:
        """Before a paid run: it must use what the boxes show, such as a budget."""
        with self.lock:
            for panel, _ in self._followers:
                panel.save_pending()

    def reload_soon(self) -> None:
        """After a keystroke: reading thousands of cases again can wait for a pause."""
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(_TYPING_PAUSE, self.reload)
        self._timer.daemon = True
        self._timer.start()

    def reload(self, result: Comparison | None = None) -> None:
        with self.lock:
            self.study, self.problem, result = None, "", result or self.result
            try:
                self.experiment = Experiment.load(self.path)
                try:
                    self.study = Study(self.experiment)
                finally:
                    result = self._latest(result)
            except PromptlabError as error:
                self.problem = str(error)
            self.stale = result is not None and (
                self.study is None or self.study.fingerprint != result.about.fingerprint
            )
            self.show(result)

    def standing(self) -> list[Block]:
        return [*self.trouble(), *super().standing()]

    def trouble(self) -> list[Block]:
        return [Text(self.problem, "warning")] if self.problem else []

    def _latest(self, shown: Comparison | None) -> Comparison | None:
        """A cell or the command line may have run it since, and another notebook may have added labels."""
        attempts = [attempt for attempt in history(self.experiment) if not attempt.is_gate]
        if attempts and (
            shown is None or (shown.path != attempts[-1].path and shown.about.time < attempts[-1].about.time)
        ):
            found = load_run(self.experiment, attempts[-1].number)
            shown = found if isinstance(found, Comparison) else shown
        path = self.experiment.labels_path
        stamp = path.exists() and path.stat().st_mtime_ns
        if shown and stamp != self._labels_seen:
            shown = replace(shown, labels=load_labels(path) if stamp else None)
        self._labels_seen = stamp
        return shown
