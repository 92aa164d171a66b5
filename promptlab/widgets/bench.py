"""What the panels share. The files are the truth; this only holds the last reading of them."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import ipywidgets as w
import traitlets

from promptlab import Comparison, Experiment, PromptlabError, history, load_run
from promptlab.files import digest
from promptlab.inputs.editing import edit
from promptlab.report.page import Text
from promptlab.run.rubric import Rubric
from promptlab.widgets.parts import Field, Panel, View
from promptlab.workflows.runs import labelled
from promptlab.workflows.scoring import Scoring

Latest = Comparison | Scoring | None

STALE = Text("Stale: the settings or your code have changed since this run. Run again.", "warning")
_TYPING_PAUSE = 0.5


class Showing(traitlets.HasTraits):
    """A result on show. Exports go to files that start with ``stem``."""

    latest: Latest = traitlets.Any()  # type: ignore[assignment]
    """A comparison, or with no baseline a scoring."""

    def __init__(self, stem: Path, latest: Latest = None) -> None:
        super().__init__(latest=latest)
        self.stem = stem
        self.standing = View()
        """What to say above a result that is absent or out of date."""

    @property
    def comparison(self) -> Comparison | None:
        return self.latest if isinstance(self.latest, Comparison) else None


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
        self.stop_early: bool | None = None
        self.lock = threading.RLock()
        self._panels: dict[object, Panel] = {}
        self._labels_seen: int | None = None
        self._timer: threading.Timer | None = None

    def panel[P: Panel](self, kind: Callable[[Bench], P]) -> P:
        with self.lock:
            if kind not in self._panels:
                self._panels[kind] = kind(self)
        return cast(P, self._panels[kind])

    def edit(self, **changes: Any) -> None:
        with self.lock:
            try:
                edit(self.path, **changes)
            finally:
                self.reload()

    def save_pending(self) -> None:
        """A paid run must use what the boxes show, such as a budget. Save that, or raise why it cannot be."""
        with self.lock:
            for panel in list(self._panels.values()):
                for field in panel.unsaved():
                    field.store()
            # Otherwise the plan would be worked out again beside the run, and halve its speed.
            self.reload(only_if_changed=True)

    def reload_soon(self) -> None:
        """After a keystroke: reading thousands of cases again can wait for a pause."""
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(_TYPING_PAUSE, self.reload)
        self._timer.daemon = True
        self._timer.start()

    def reload(self, latest: Latest = None, *, only_if_changed: bool = False) -> None:
        with self.lock:
            latest = latest or self.latest
            self.rubric = None
            self.trouble = []
            try:
                self.experiment = Experiment.load(self.path)
                try:
                    self.rubric = self._read()
                finally:
                    latest = self._newest(latest)
            except PromptlabError as error:
                self.trouble = [Text(str(error), "warning")]
            self.stale = latest is not None and self.is_stale(latest)
            notes = list(self.trouble)
            if latest is None:
                notes.append(Text("There is no result yet. Press Run.", "quiet"))
            elif self.stale:
                notes.append(STALE)
            self.standing.show(*notes)
            stamps = [path.stat().st_mtime_ns for path in self.experiment.files if path.exists()]
            before = self.edition
            self.edition = digest([stamps, latest and latest.about.time])
            self.latest = latest
            if self.edition != before or not only_if_changed:
                self.readings += 1

    def _read(self) -> Rubric:
        if not self.experiment.has_cases:
            raise PromptlabError("There are no cases yet. Press “Upload cases”, or “Write more cases”.")
        return Rubric(self.experiment)

    def is_stale(self, result: Comparison | Scoring) -> bool:
        return self.rubric is None or self.rubric.is_stale(result.about, alone=isinstance(result, Scoring))

    def _newest(self, shown: Latest) -> Latest:
        """A cell or the command line may have run it since, and another notebook may have added labels."""
        kind, view = ("comparison", Comparison) if self.experiment.baseline else ("scoring", Scoring)
        if not isinstance(shown, view):
            shown = None
        attempts = [attempt for attempt in history(self.experiment) if attempt.kind == kind]
        last = attempts[-1] if attempts else None
        path = self.experiment.labels_path
        stamp = path.stat().st_mtime_ns if path.exists() else None
        if last and (shown is None or (shown.path != last.path and shown.about.time < last.about.time)):
            shown = cast(Latest, load_run(self.experiment, last.number))
        elif isinstance(shown, Comparison) and stamp != self._labels_seen:
            shown = labelled(shown, self.experiment)
        self._labels_seen = stamp
        return shown


class BenchPanel(Panel):
    """A panel that mirrors an experiment: once it is laid out, each reading of the files refreshes it."""

    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self.bench = bench

    def refresh(self) -> None:
        raise NotImplementedError

    def lay_out(self, *children: w.Widget) -> None:
        super().lay_out(*children)
        self.follow(self.bench, "edition", self._forget)
        self.follow(self.bench, "readings", self.refresh)

    def _forget(self) -> None:
        """A message lasts until the experiment changes, or while a box still shows its cause."""
        if self.message.value and not self.unsaved():
            self.message.show()

    def bind(
        self,
        key: str,
        caption: str,
        widget: w.ValueWidget,
        read: Callable[[Any], object] = lambda value: value or None,
        show: Callable[[Any], object] = lambda value: value or "",
        **size: Any,
    ) -> Field:
        """A field for a key of the experiment file. ``read`` turns what it shows into what is stored."""
        field = Field(self, caption, widget, lambda value: self.bench.edit(**{key: read(value)}), **size)
        self.follow(self.bench, "readings", lambda: field.mirror(show(getattr(self.bench.experiment, key))))
        return field


# A cell that is run again gets the same panels, so a run in progress keeps its Stop button.
_benches: dict[Path, Bench] = {}


def bench_for(path: Path) -> Bench:
    if path.resolve() not in _benches:
        _benches[path.resolve()] = Bench(path)
    return _benches[path.resolve()]
