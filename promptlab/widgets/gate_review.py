"""Running the gate and reviewing it: thresholds, distributions, the queue, and accepting the run."""

import json
from datetime import datetime
from functools import partial
from typing import Literal, cast

import ipywidgets as w

from promptlab import Experiment, PromptlabError, RegressionRun, accept, gate, history, load_run
from promptlab.errors import listing
from promptlab.files import StrPath, digest, state_folder, write_atomically
from promptlab.inputs.experiment import as_experiment
from promptlab.models.loop import Monitor
from promptlab.report.page import Block, Cards, Heading, Text
from promptlab.widgets.bench import BenchPanel, bench_for
from promptlab.widgets.jobs import Job
from promptlab.widgets.parts import Exports, Field, Pager, View, row, visible
from promptlab.workflows.gating import is_current, plan_gate

_CALLS = {"acceptable": "This answer is acceptable", "wrong": "It is wrong"}
_SLIDERS = {
    "acceptable_variance": "A pair drifts below",
    "min_mean": "Block a mean below",
    "max_ks": "Review a KS above",
    "max_std_increase": "Review if the spread grows by",
}


class GateReview(BenchPanel):
    """The plan, Run, and a run to review: by default the latest. The sliders edit the file."""

    def __init__(self, path: StrPath, run: RegressionRun | None = None) -> None:
        experiment = as_experiment(path)
        super().__init__(bench_for(experiment.folder / experiment.name))
        if run is None and any(attempt.kind == "gate" for attempt in history(experiment)):
            run = cast(RegressionRun, load_run(experiment, kind="gate"))
        self.run = run
        self._drawn: RegressionRun | None = None
        self._decisions = state_folder(experiment.folder) / "reviews" / f"{self.bench.path.stem}.json"
        self.job = Job(self, {"Run the gate": self._run})
        self.sliders = {}
        for key, caption in _SLIDERS.items():
            slider = w.FloatSlider(max=1, step=0.01, continuous_update=False)
            self.sliders[key] = Field(self, caption, slider, partial(self._set, key), 200, grow=True)
        self._standing, self._verdict, self._plot = View(), View(), View()
        self._accepted, self._question = View(), View()
        self.pager = Pager(self, self._card, "No pair needs reading.")
        self.note = w.Text(placeholder="Why this run is acceptable")
        self.accept = self.button("Accept as the baseline", self._ask)
        self.confirm = self.button("Yes, replace the baseline", self._accept)
        self._second_step = w.VBox([self._question, row(self.confirm, self.button("Cancel", self._offer))])
        self.exports = Exports(self, self.bench.stem)
        result = [self._standing, self._verdict, row(*self.sliders.values()), self._plot]
        calls = row(self.pager.controls, *self.pager.offer(_CALLS, self._decide))
        queue = [View(Heading("Review queue")), calls, self.pager.card]
        note = Field(self, "Reviewer's note", self.note, lambda _: self._offer(), grow=True)
        self._review = w.VBox([*result, *queue, row(note, self.accept), self._second_step, self._accepted])
        self.bench.reload()
        self.lay_out(self.job.controls, self.job.plan, self._review, self.message, self.exports.controls)

    def refresh(self) -> None:
        bench = self.bench
        # The first plan is waited for, so that a saved notebook shows it.
        self.job.replan(self._planned, wait=self.job.planner is None)
        if self.run:
            self.run = self.run.with_thresholds(**bench.experiment.thresholds.model_dump())
        visible(self._review, self.run)
        self.exports.offer(self.run)
        if self.run is None:
            return
        if self.run is not self._drawn:
            self._draw(self.run)
        name = bench.path.name
        self._standing.show(Text(f"This run tested other settings or code than {name} has now.", "warning"))
        if bench.rubric and is_current(bench.rubric, self.run):
            self._standing.show(Text(f"CI tests the same system, with the sliders in {name}.", "quiet"))

    def _draw(self, run: RegressionRun) -> None:
        before, self._drawn = self._drawn, run
        for key, field in self.sliders.items():
            field.mirror(getattr(run.thresholds, key))
        self._verdict.show(*run.verdict())
        # A decision holds in later runs, for as long as the answer is the same.
        pairs = run.queue[["question", "references", "answer"]].to_numpy().tolist()
        self._keys = list(map(digest, pairs))
        self.pager.show(range(len(pairs)), self.pager.position)
        self._offer()
        if before is None or before.about is not run.about:
            self._plot.show(*run.plot())
            # The run in hand may have been accepted since it was made.
            saved = load_run(run.path) if run.path and run.path.exists() else run
            self._show_acceptances(cast(RegressionRun, saved))
        elif before.thresholds.acceptable_variance != run.thresholds.acceptable_variance:
            self._plot.show(*run.plot())

    @property
    def _baseline_is_absent(self) -> bool:
        experiment = self.bench.experiment
        return bool(experiment.baseline_run and not (experiment.folder / experiment.baseline_run).exists())

    def _planned(self) -> list[Block]:
        if self.bench.trouble:
            return list(self.bench.trouble)
        blocks = plan_gate(self.bench.experiment).bill()
        if self._baseline_is_absent:
            absent = f"The baseline, {self.bench.experiment.baseline_run}, does not exist."
            blocks.append(Text(f"{absent} Restore it, or run the gate and accept a first one.", "warning"))
        return blocks

    def _run(self, monitor: Monitor) -> None:
        baseline: Literal[False] | None = False if self._baseline_is_absent else None
        self.run = gate(self.bench.path, baseline=baseline, progress=monitor)
        self.pager.position = 0
        self.bench.reload()

    def _set(self, key: str, value: float) -> None:
        thresholds = Experiment.load(self.bench.path).thresholds.model_dump(exclude_unset=True)
        self.bench.edit(thresholds=thresholds | {key: round(value, 4)})

    def _stored(self) -> dict[str, str]:
        return json.loads(self._decisions.read_bytes()) if self._decisions.exists() else {}

    def _said(self) -> list[str | None]:
        """What the reviewer said of each pair in the queue."""
        return list(map(self._stored().get, self._keys))

    def _card(self, position: int) -> list[Block]:
        assert self.run
        said = Text(f"This pair: {self._said()[position] or 'undecided'}. {self._tally()}", "quiet")
        return [said, Cards(self.run.cards(position, position + 1))]

    def _decide(self, position: int, decision: str) -> None:
        write_atomically(self._decisions, json.dumps(self._stored() | {self._keys[position]: decision}))
        self.pager.show(self.pager.items, position + 1)
        self._offer()

    def _tally(self) -> str:
        assert self.run
        said = self._said()
        wrong = [case for case, call in zip(self.run.queue["id"], said, strict=True) if call == "wrong"]
        counts = f"{said.count('acceptable')} acceptable, {said.count(None)} undecided"
        return f"Of the queue: {counts}; wrong: {listing(wrong)}."

    def _offer(self) -> None:
        self.accept.disabled = False
        visible(self._second_step, False)

    def _ask(self) -> None:
        if self.accept.disabled or self.run is None:
            return  # The second half of a double click.
        decision = self.run.decision
        if decision == "PASS" and "wrong" not in self._said():
            self._accept()
            return
        if not self.note.value.strip():
            raise PromptlabError(f"This run is decided {decision}. Say in the note why it is acceptable.")
        warning = f"This run is decided {decision}. As the baseline, it is what later runs are held against."
        self._question.show(Text(f"{warning} {self._tally()}", "warning"))
        visible(self._second_step, True)

    def _accept(self) -> None:
        if self.accept.disabled or self.run is None:
            return
        # The baseline goes into git, and takes the reviewer's decisions with it.
        tally = self._tally() if any(self._said()) else ""
        accepted = accept(self.bench.path, self.run, f"{self.note.value} {tally}".strip())
        self.bench.reload()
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
