"""What the panels share. The files are the truth; this only holds the last reading of them."""

import threading
from pathlib import Path
from typing import Any

import traitlets

from promptlab import Comparison, Experiment, PromptlabError, history, load_run
from promptlab.inputs.editing import edit
from promptlab.report.html import fragment
from promptlab.report.page import Text
from promptlab.run.rubric import Rubric
from promptlab.widgets.parts import Panel, View
from promptlab.workflows.runs import labelled

STALE = Text("Stale: the settings or your code have changed since this run. Run again.", "warning")
_TYPING_PAUSE = 0.5


class Showing(traitlets.HasTraits):
    """A result on show. Exports go to files that start with ``stem``."""

    result = traitlets.Instance(Comparison, allow_none=True)
    standing = traitlets.Unicode()
    """What to say above a result that is absent or out of date, as HTML."""

    def __init__(self, stem: Path, result: Comparison | None = None) -> None:
        super().__init__(result=result)
        self.stem = stem

    def standing_view(self) -> View:
        view = View()
        traitlets.dlink((self, "standing"), (view, "value"))
        return view


class Bench(Showing):
    """An experiment file, its latest run, and whether the two still match."""

    readings = traitlets.Int()
    """How often the files have been read. Panels that mirror them follow this."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.with_name(f"{path.stem}-report"))
        self.path = path
        self.experiment = Experiment.load(path)
        self.rubric: Rubric | None = None
        self.trouble: list[Text] = []
        self.stale = False
        self.panels: dict[object, Panel] = {}
        self.lock = threading.RLock()
        self._labels_seen: int | None = None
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
            for panel in self.panels.values():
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
            result = result or self.result
            self.rubric = None
            self.trouble = []
            try:
                self.experiment = Experiment.load(self.path)
                try:
                    self.rubric = Rubric(self.experiment)
                finally:
                    result = self._latest(result)
            except PromptlabError as error:
                self.trouble = [Text(str(error), "warning")]
            self.stale = result is not None and self.is_stale(result)
            notes = list(self.trouble)
            if result is None:
                notes.append(Text("There is no result yet. Press Run.", "quiet"))
            elif self.stale:
                notes.append(STALE)
            self.standing = fragment(notes) if notes else ""
            self.result = result
            self.readings += 1

    def is_stale(self, result: Comparison) -> bool:
        return self.rubric is None or self.rubric.is_stale(result.about)

    def _latest(self, shown: Comparison | None) -> Comparison | None:
        """A cell or the command line may have run it since, and another notebook may have added labels."""
        attempts = [attempt for attempt in history(self.experiment) if attempt.kind == "comparison"]
        path = self.experiment.labels_path
        stamp = path.stat().st_mtime_ns if path.exists() else None
        last = attempts[-1] if attempts else None
        if last and (shown is None or (shown.path != last.path and shown.about.time < last.about.time)):
            found = load_run(self.experiment, last.number)
            assert isinstance(found, Comparison)
            shown = found
        elif shown and stamp != self._labels_seen:
            shown = labelled(shown, self.experiment)
        self._labels_seen = stamp
        return shown
