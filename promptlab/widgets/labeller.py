"""Blind labelling: two unnamed answers, and no sign of what the judge said."""

from functools import partial

import ipywidgets as w

from promptlab.errors import PromptlabError
from promptlab.files import StrPath
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.report.page import Card, Cards, Text, count
from promptlab.results.comparison import Comparison
from promptlab.stats.calibration import MIN_LABELS
from promptlab.widgets.parts import Field, Panel, View, captioned, row
from promptlab.workflows.labelling import LabelBook
from promptlab.workflows.runs import load_run

_CHOICES = {"left": "◀ Left is better", "tie": "Tie", "right": "Right is better ▶"}


class Labeller(Panel):
    """Label an experiment's latest run, or any result that has its answers. Each label is saved at once."""

    def __init__(self, source: ExperimentLike | Comparison, labels: StrPath | None = None) -> None:
        super().__init__()
        result = source if isinstance(source, Comparison) else load_run(source)
        if not isinstance(result, Comparison):
            raise PromptlabError(
                "Labels compare two answers, and the latest run is the gate's. Run a comparison first."
            )
        if labels is None:
            labels = "labels.jsonl" if isinstance(source, Comparison) else as_experiment(source).labels_path
        self._book = LabelBook(result, labels)
        self._criteria = {d["id"]: d.get("description", "") for d in result.about.dimensions}
        rules = {d["id"] for d in result.about.dimensions if d.get("rule")}
        names = [name for name in result.findings if name not in rules] or list(result.findings)
        self.dimension = Field(self, w.Dropdown(options=names), lambda _: self._draw())
        self.choices = {
            choice: self.button(label, partial(self._choose, choice), primary=choice != "tie")
            for choice, label in _CHOICES.items()
        }
        self.undo = self.button("Undo", self._undo)
        self._progress, self._pair = View(flex="1 1 240px"), View()
        # The buttons come before the texts, so that they stay put from one case to the next.
        self.lay_out(
            row(captioned("Dimension", self.dimension.widget, "0 1 240px"), self._progress),
            row(*self.choices.values(), self.undo),
            self.message,
            self._pair,
        )
        self._draw()

    def _draw(self) -> None:
        dimension, result = self.dimension.widget.value, self._book.result
        self._current = self._book.upcoming(dimension)
        done = sum(name == dimension for name, _ in result.matched_labels.sample)
        goal = (
            f"{MIN_LABELS - done} more, and they correct the verdict."
            if done < MIN_LABELS
            else "They correct the verdict; more make it sharper."
        )
        self._progress.show(Text(f"{count(done, 'label')} saved. {goal}", "quiet"))
        self.undo.disabled = not self._book.can_undo
        for button in self.choices.values():
            button.disabled = self._current is None
        if self._current is None:
            self._pair.show(Text("Every case has a label."))
            return
        case, sides = self._current.id, [("Left", self._current.left), ("Right", self._current.right)]
        given = [("Criterion", self._criteria.get(dimension) or dimension), *result.browser.given(case)]
        self._pair.show(Cards([Card(case, [], given, sides, folded=result.browser.context(case))]))

    def _choose(self, choice: str) -> None:
        if self._current:
            self._book.choose(self.dimension.widget.value, self._current, choice)
            self._draw()

    def _undo(self) -> None:
        self._book.undo()
        self._draw()
