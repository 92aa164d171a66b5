"""Blind labelling: two unnamed answers, and no sign of what the judge said."""

import ipywidgets as w

from promptlab import Comparison, PromptlabError, load_run
from promptlab.files import StrPath
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.report.page import Card, Cards, Text, count
from promptlab.stats.calibration import MIN_LABELS
from promptlab.widgets.parts import Choices, Field, Pager, Panel, View, captioned, row, visible
from promptlab.workflows.labelling import BlindPair, LabelBook

_CHOICES = {"left": "◀ Left is better", "tie": "Tie", "right": "Right is better ▶"}


class Labeller(Panel):
    """Label an experiment's latest run, or any result that has its answers. Each label is saved at once."""

    def __init__(self, source: ExperimentLike | Comparison, labels: StrPath | None = None) -> None:
        super().__init__()
        result = source if isinstance(source, Comparison) else load_run(source, kind="comparison")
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
        self.dimension = Field(self, w.Dropdown(options=names), lambda _: self._go_on())
        self.pager = Pager(self, self._draw)
        self.choices = Choices(self, _CHOICES, self._choose)
        self.undo = self.button("Undo", self._undo)
        self._progress = View(flex="1 1 240px")
        self._pair = View()
        # The buttons come before the texts, so that they stay put from one case to the next.
        self.lay_out(
            row(captioned("Dimension", self.dimension.widget, "0 1 240px"), self._progress),
            row(*self.choices.values(), self.undo, self.pager.controls),
            self.message,
            self._pair,
        )
        self.handler(self._go_on)()

    def _go_on(self) -> None:
        """The pager runs over the labelled cases, so that a label can be changed, and ends on the next."""
        dimension = self.dimension.widget.value
        order = self._book.order(dimension)
        waiting = [case for case in order if not self._book.has_label(dimension, case)]
        self._cases = [case for case in order if self._book.has_label(dimension, case)] + waiting[:1]
        self._finished = not waiting
        self.pager.position = len(self._cases) - 1
        self._draw()

    def _draw(self) -> None:
        dimension = self.dimension.widget.value
        result = self._book.result
        done = sum(name == dimension for name, _ in result.matched_labels.sample)
        goal = (
            f"{MIN_LABELS - done} more, and they correct the verdict."
            if done < MIN_LABELS
            else "They correct the verdict; more make it sharper."
        )
        if self._finished:
            goal = "Every case has a label."
        self._progress.show(Text(f"{count(done, 'label')} saved. {goal}", "quiet"))
        self.undo.disabled = not self._book.added(dimension)
        self.pager.fit(len(self._cases), "No case was judged.")
        # If this case cannot be shown, the last one must not stay under live buttons.
        self._current: BlindPair | None = None
        self._pair.show()
        try:
            if self._cases:
                self._current = self._book.pair(dimension, self._cases[self.pager.position])
        finally:
            for button in self.choices.values():
                visible(button, self._current)
        if self._current is None:
            return
        case, choice = self._current.id, self._current.choice
        said = [Text(f"Its label is “{_CHOICES[choice]}”. Choose again to change it.")] if choice else []
        sides = [("Left", self._current.left), ("Right", self._current.right)]
        given = [("Criterion", self._criteria.get(dimension) or dimension), *result.browser.given(case)]
        folded, transcripts = result.browser.context(case), result.browser.transcripts(case)
        self._pair.show(*said, Cards([Card(case, [], given, sides, folded=folded, transcripts=transcripts)]))

    def _choose(self, choice: str) -> None:
        if self._current:
            try:
                self._book.choose(self.dimension.widget.value, self._current, choice)
            finally:
                self._go_on()

    def _undo(self) -> None:
        self._book.undo(self.dimension.widget.value)
        self._go_on()
