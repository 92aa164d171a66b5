"""What the panels share. The files are the truth; this only holds the last reading of them."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import traitlets
from IPython.core.getipython import get_ipython

from promptlab import Comparison, Experiment, PromptlabError, history, load_run
from promptlab.files import digest
from promptlab.inputs.editing import edit
from promptlab.report.page import Text
from promptlab.run.rubric import Rubric
from promptlab.widgets.parts import Panel, View
from promptlab.workflows.runs import labelled
from promptlab.workflows.scoring import Scoring

P = TypeVar("P", bound=Panel)

STALE = Text("Stale: the settings or your code have changed since this run. Run again.", "warning")
_TYPING_PAUSE = 0.5


class Showing(traitlets.HasTraits):
    """A result on show. Exports go to files that start with ``stem``."""

    result = traitlets.Instance(Comparison, allow_none=True)
    scoring = traitlets.Instance(Scoring, allow_none=True)
    """With no baseline, this takes the place of ``result``."""

    def __init__(self, stem: Path, result: Comparison | None = None) -> None:
        super().__init__(result=result)
        self.stem = stem
        self.standing = View()
        """What to say above a result that is absent or out of date."""

    @property
    def latest(self) -> Comparison | Scoring | None:
        return self.result or self.scoring


class Bench(Showing):
    """An experiment file, its latest run, and whether the two still match."""

    readings = traitlets.Int()
    """How often the files have been read. Panels that mirror them follow this."""
    edition = traitlets.Unicode()
    """It changes when the files or the result do. What was said of them before may no longer be true."""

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

    def panel(self, kind: Callable[..., P], **options: Any) -> P:
        key = (kind, *options.values())
        with self.lock:
            if key not in self.panels:
                self.panels[key] = kind(self, **options)
        return cast(P, self.panels[key])

    def edit(self, **changes: Any) -> None:
        with self.lock:
            try:
                edit(self.path, **changes)
            finally:
                self.reload()

    def save_pending(self) -> None:
        """Before a paid run: it must use what the boxes show, such as a budget."""
        with self.lock:
            for panel in list(self.panels.values()):
                panel.save_pending()
            self.reload()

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
                    self.rubric = self._read()
                finally:
                    result = self._latest(result) if self.experiment.baseline else None
                    self.scoring = None if self.experiment.baseline else self._latest_scoring()
            except PromptlabError as error:
                self.trouble = [Text(str(error), "warning")]
            latest = result or self.scoring
            self.stale = latest is not None and self.is_stale(latest)
            notes = list(self.trouble)
            if latest is None:
                notes.append(Text("There is no result yet. Press Run.", "quiet"))
            elif self.stale:
                notes.append(STALE)
            self.standing.show(*notes)
            stamps = [path.stat().st_mtime_ns for path in self.experiment.files if path.exists()]
            self.edition = digest([stamps, latest and latest.about.time])
            self.result = result
            self.readings += 1

    def _read(self) -> Rubric:
        if not self.experiment.has_cases:
            raise PromptlabError("There are no cases yet. Press “Upload cases”, or “Write more cases”.")
        return Rubric(self.experiment)

    def is_stale(self, result: Comparison | Scoring) -> bool:
        if self.rubric is None:
            return True
        return self.rubric.is_stale(result.about, alone=isinstance(result, Scoring))

    def _latest_scoring(self) -> Scoring | None:
        saved = [attempt for attempt in history(self.experiment) if attempt.kind == "scoring"]
        if not saved or (self.scoring and self.scoring.about.time >= saved[-1].about.time):
            return self.scoring
        found = load_run(saved[-1].path)
        assert isinstance(found, Scoring)
        return found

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


# A cell that is run again gets the same panels, so a run in progress keeps its Stop button.
_benches: dict[Path, Bench] = {}


def bench_for(path: Path) -> Bench:
    if path.resolve() not in _benches:
        _benches[path.resolve()] = Bench(path)
    return _benches[path.resolve()]


def unattended() -> bool:
    """Whether nobody can press Run. papermill and ``jupyter execute`` tell the kernel that none can type."""
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is not None and not kernel.get_parent().get("content", {}).get("allow_stdin", True)
