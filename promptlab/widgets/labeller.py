"""Blind labelling: two unnamed answers, and no sign of what the judge said."""

import ipywidgets as w

from promptlab import Comparison, PromptlabError, load_run
from promptlab.files import StrPath
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.report.page import Block, Card, Cards, Text, count
from promptlab.stats.calibration import MIN_LABELS
from promptlab.widgets.parts import Field, Pager, Panel, View, row
from promptlab.workflows.labelling import LabelBook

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
        self.dimension = Field(self, "Dimension", w.Dropdown(options=names), lambda _: self._go_on())
        self.pager = Pager(self, self._card, "No case was judged.")
        self.choices, self._pair = self.pager.choices, self.pager.card
        self.undo = self.button("Undo", self._undo)
        self._progress = View(flex="1 1 240px")
        buttons = row(*self.pager.offer(_CHOICES, self._choose), self.undo, self.pager.controls)
        # The buttons come before the texts, so that they stay put from one case to the next.
        self.lay_out(row(self.dimension, self._progress), buttons, self.message, self._pair)
        self.attempt_to(self._go_on)

    def _go_on(self) -> None:
        """The pager runs over the labelled cases, so that a label can be changed, and ends on the next."""
        dimension = self.dimension.value
        order = self._book.order(dimension)
        labelled = [case for case in order if self._book.has_label(dimension, case)]
        waiting = [case for case in order if not self._book.has_label(dimension, case)]
        done = sum(name == dimension for name, _ in self._book.result.matched_labels.sample)
        if not waiting:
            goal = "Every case has a label."
        elif done < MIN_LABELS:
            goal = f"{MIN_LABELS - done} more, and they correct the verdict."
        else:
            goal = "They correct the verdict; more make it sharper."
        self._progress.show(Text(f"{count(done, 'label')} saved. {goal}", "quiet"))
        self.undo.disabled = not self._book.added(dimension)
        self.pager.show([*labelled, *waiting[:1]], len(labelled))

    def _card(self, case: str) -> list[Block]:
        dimension, browser = self.dimension.value, self._book.result.browser
        self._shown = pair = self._book.pair(dimension, case)
        given = [("Criterion", self._criteria.get(dimension) or dimension), *browser.given(case)]
        sides = [("Left", pair.left), ("Right", pair.right)]
        card = Card(
            case, [], given, sides, folded=browser.context(case), transcripts=browser.transcripts(case)
        )
        if pair.choice:
            return [
                Text(f"Its label is “{_CHOICES[pair.choice]}”. Choose again to change it."),
                Cards([card]),
            ]
        return [Cards([card])]

    def _choose(self, case: str, choice: str) -> None:
        try:
            self._book.choose(self.dimension.value, self._shown, choice)
        finally:
            self._go_on()

    def _undo(self) -> None:
        self._book.undo(self.dimension.value)
        self._go_on()
