"""Reviewing a run of the gate: thresholds, distributions, the queue, and accepting it."""

from dataclasses import replace
from functools import partial

import ipywidgets as w

from promptlab.errors import PromptlabError
from promptlab.files import StrPath
from promptlab.inputs.editing import edit
from promptlab.inputs.experiment import Experiment
from promptlab.report.page import Cards, Heading, Text
from promptlab.results.regression import RegressionRun
from promptlab.results.regression_page import plot, queue_cards, verdict
from promptlab.widgets.exporting import Exports
from promptlab.widgets.parts import Field, Pager, Panel, View, captioned, row
from promptlab.workflows.gating import accept
from promptlab.workflows.runs import load_run

_SLIDERS = {
    "acceptable_variance": "A pair drifts below",
    "min_mean": "Block a mean below",
    "max_ks": "Review a KS above",
    "max_std_increase": "Review if the spread grows by",
}


class GateReview(Panel):
    """A run under the experiment's thresholds, by default the latest. The sliders edit the file."""

    def __init__(self, path: StrPath, run: RegressionRun | None = None) -> None:
        super().__init__()
        experiment = Experiment.load(path)
        found = run or load_run(experiment)
        if not isinstance(found, RegressionRun):
            raise PromptlabError(f"The latest run of {experiment.name} is a comparison. Run the gate first.")
        self._path, self.run = (
            experiment.folder / experiment.name,
            replace(found, thresholds=experiment.thresholds),
        )
        self.sliders = {
            key: Field(
                self, w.FloatSlider(max=1, step=0.01, continuous_update=False), partial(self._set, key)
            )
            for key in _SLIDERS
        }
        self._verdict, self._plot, self._card = View(), View(), View()
        self.pager, self.note = (
            Pager(self, self._draw_queue),
            w.Text(placeholder="Why this run is acceptable"),
        )
        self.accept = self.button("Accept as the baseline", self._accept)
        exports = Exports(self, self._path.with_name(f"{self._path.stem}-report"), lambda: self.run)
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
            self.message,
            exports.controls,
        )
        self._draw(replot=True)

    def _draw(self, *, replot: bool) -> None:
        for key, field in self.sliders.items():
            field.mirror(getattr(self.run.thresholds, key))
        self._verdict.show(*verdict(self.run))
        self._draw_queue()
        if replot:
            self._plot.show(*plot(self.run))

    def _draw_queue(self) -> None:
        self.pager.fit(len(self.run.queue), "No pair is flagged or borderline.")
        self._card.show(Cards(queue_cards(self.run, self.pager.position, self.pager.position + 1)))

    def _set(self, key: str, value: float) -> None:
        thresholds = Experiment.load(self._path).thresholds.model_dump(exclude_unset=True) | {
            key: round(value, 4)
        }
        self.run = replace(self.run, thresholds=edit(self._path, thresholds=thresholds).thresholds)
        self._draw(replot=key == "acceptable_variance")

    def _accept(self) -> None:
        accepted = accept(self._path, self.run, self.note.value)
        self.message.show(Text(f"This run is now the baseline. Commit its file. {accepted.acceptance}"))
