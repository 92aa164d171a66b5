"""Reviewing a run of the gate: thresholds, distributions, the queue, and accepting it."""

from datetime import datetime
from functools import partial

import ipywidgets as w
import traitlets

from promptlab import Experiment, PromptlabError, RegressionRun, accept, load_run
from promptlab.files import StrPath
from promptlab.inputs.editing import edit
from promptlab.report.page import Cards, Heading, Text
from promptlab.widgets.parts import Exports, Field, Pager, Panel, View, captioned, row, visible

_SLIDERS = {
    "acceptable_variance": "A pair drifts below",
    "min_mean": "Block a mean below",
    "max_ks": "Review a KS above",
    "max_std_increase": "Review if the spread grows by",
}


class GateReview(Panel):
    """A run under the experiment's thresholds, by default the latest. The sliders edit the file."""

    run = traitlets.Instance(RegressionRun)

    def __init__(self, path: StrPath, run: RegressionRun | None = None) -> None:
        super().__init__()
        experiment = Experiment.load(path)
        found = run or load_run(experiment)
        if not isinstance(found, RegressionRun):
            raise PromptlabError(f"The latest run of {experiment.name} is a comparison. Run the gate first.")
        self._path = experiment.folder / experiment.name
        self.run = found.with_thresholds(**experiment.thresholds.model_dump())
        self.sliders = {
            key: Field(
                self, w.FloatSlider(max=1, step=0.01, continuous_update=False), partial(self._set, key)
            )
            for key in _SLIDERS
        }
        self._verdict, self._plot, self._card, self._accepted = View(), View(), View(), View()
        self.pager = Pager(self, self._draw_queue)
        self.note = w.Text(placeholder="Why this run is acceptable")
        self.note.observe(lambda _: self._offer(), "value")
        self.accept = self.button("Accept as the baseline", self._ask)
        self.confirm = self.button("Yes, replace the baseline", self._accept)
        self.cancel = self.button("Cancel", self._offer)
        self._question = View()
        self._second_step = w.VBox([self._question, row(self.confirm, self.cancel)])
        self.exports = Exports(self, self._path.with_name(f"{self._path.stem}-report"), self, "run")
        self.lay_out(
            row(
                *(captioned(_SLIDERS[key], field.widget, "1 1 200px") for key, field in self.sliders.items())
            ),
            View(
                Text(f"The sliders are saved in {experiment.name}, so CI decides as you see here.", "quiet")
            ),
            self._verdict,
            self._plot,
            View(Heading("Review queue")),
            self.pager.controls,
            self._card,
            row(captioned("Reviewer's note", self.note), self.accept),
            self._second_step,
            self.message,
            self._accepted,
            self.exports.controls,
        )
        self._draw(replot=True)
        # The run in hand may have been accepted since it was made.
        saved = load_run(found.path) if found.path and found.path.exists() else found
        assert isinstance(saved, RegressionRun)
        self._show_acceptances(saved)

    def _draw(self, *, replot: bool) -> None:
        for key, field in self.sliders.items():
            field.mirror(getattr(self.run.thresholds, key))
        self._verdict.show(*self.run.verdict())
        self._draw_queue()
        self._offer()
        if replot:
            self._plot.show(*self.run.plot())

    def _draw_queue(self) -> None:
        self.pager.fit(len(self.run.queue), "No pair is flagged or borderline.")
        self._card.show(Cards(self.run.cards(self.pager.position, self.pager.position + 1)))

    def _set(self, key: str, value: float) -> None:
        thresholds = Experiment.load(self._path).thresholds.model_dump(exclude_unset=True)
        thresholds[key] = round(value, 4)
        self.run = self.run.with_thresholds(**edit(self._path, thresholds=thresholds).thresholds.model_dump())
        self._draw(replot=key == "acceptable_variance")

    def _offer(self) -> None:
        self.accept.disabled = False
        visible(self._second_step, False)

    def _ask(self) -> None:
        if self.accept.disabled:
            return  # The second half of a double click.
        decision = self.run.decision
        if decision == "PASS":
            self._accept()
            return
        if not self.note.value.strip():
            raise PromptlabError(f"This run is decided {decision}. Say in the note why it is acceptable.")
        warning = f"This run is decided {decision}. As the baseline, it is what later runs are held against."
        self._question.show(Text(warning, "warning"))
        visible(self._second_step, True)

    def _accept(self) -> None:
        if self.accept.disabled:
            return
        accepted = accept(self._path, self.run, self.note.value)
        self.accept.disabled = True
        visible(self._second_step, False)
        self._show_acceptances(accepted)
        self.message.show(Text(f"This run is now the baseline. Commit its file. {accepted.acceptance}"))

    def _show_acceptances(self, run: RegressionRun) -> None:
        lines = [_told("This run", entry) for entry in run.acceptances]
        if run.baseline:
            subject = f"Its baseline, the run of {run.baseline.about.when},"
            lines += [_told(subject, entry) for entry in run.baseline.acceptances]
        self._accepted.show(*lines)


def _told(subject: str, acceptance: dict[str, str]) -> Text:
    day = datetime.fromisoformat(acceptance["time"]).date()
    note = acceptance["note"] or "No note."
    return Text(f"{subject} was decided {acceptance['decision']} and accepted on {day}: {note}")
