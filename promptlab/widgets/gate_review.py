"""Running the gate and reviewing it: thresholds, distributions, the queue, and accepting the run."""

import json
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

import ipywidgets as w

from promptlab import Experiment, PromptlabError, RegressionRun, accept, gate, history, load_run
from promptlab.errors import listing
from promptlab.files import StrPath, digest, state_folder, write_atomically
from promptlab.inputs.experiment import as_experiment
from promptlab.models.loop import Monitor
from promptlab.report.page import Block, Cards, Heading, Text
from promptlab.widgets.parts import (
    Choices,
    Exports,
    Field,
    Job,
    Pager,
    Panel,
    PlanView,
    View,
    captioned,
    row,
    visible,
)
from promptlab.widgets.state import bench_for
from promptlab.workflows.gating import is_current, plan_gate

_CALLS = {"acceptable": "This answer is acceptable", "wrong": "It is wrong"}
_SLIDERS = {
    "acceptable_variance": "A pair drifts below",
    "min_mean": "Block a mean below",
    "max_ks": "Review a KS above",
    "max_std_increase": "Review if the spread grows by",
}


class Decisions:
    """What the reviewer said of each pair. It holds in later runs, for as long as the answer is the same."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def of(self, run: RegressionRun) -> list[str | None]:
        said = self._read()
        return [said.get(key) for key in _keys(run)]

    def add(self, run: RegressionRun, position: int, decision: str) -> None:
        write_atomically(self._path, json.dumps(self._read() | {_keys(run)[position]: decision}))

    def _read(self) -> dict[str, str]:
        return json.loads(self._path.read_bytes()) if self._path.exists() else {}


@lru_cache(maxsize=1)
def _keys(run: RegressionRun) -> list[str]:
    return [digest(pair) for pair in run.queue[["question", "references", "answer"]].to_numpy().tolist()]


class GateReview(Panel):
    """The plan, Run, and a run to review: by default the latest. The sliders edit the file."""

    def __init__(self, path: StrPath, run: RegressionRun | None = None) -> None:
        super().__init__()
        experiment = as_experiment(path)
        self._bench = bench = bench_for(experiment.folder / experiment.name)
        self._decisions = Decisions(state_folder(experiment.folder) / "reviews" / f"{bench.path.stem}.json")
        if run is None and any(attempt.kind == "gate" for attempt in history(experiment)):
            run = cast(RegressionRun, load_run(experiment, kind="gate"))
        self.run_button = self.button("Run the gate", lambda: self.job.start(self._run), primary=True)
        self.job = Job(self, [self.run_button])
        self.sliders = {
            key: Field(
                self, w.FloatSlider(max=1, step=0.01, continuous_update=False), partial(self._set, key)
            )
            for key in _SLIDERS
        }
        self.plan, self._standing, self._verdict, self._plot = PlanView(), View(), View(), View()
        self._card, self._accepted, self._question = View(), View(), View()
        self.pager = Pager(self, self._draw_queue)
        self.calls = Choices(self, _CALLS, self._decide)
        self.note = w.Text(placeholder="Why this run is acceptable")
        self.note.observe(lambda _: self._offer(), "value")
        self.accept = self.button("Accept as the baseline", self._ask)
        self.confirm = self.button("Yes, replace the baseline", self._accept)
        self._second_step = w.VBox([self._question, row(self.confirm, self.button("Cancel", self._offer))])
        self.exports = Exports(self, bench.stem, lambda: self.run)
        sliders = (captioned(_SLIDERS[key], field.widget, "1 1 200px") for key, field in self.sliders.items())
        result = [self._standing, self._verdict, row(*sliders), self._plot, View(Heading("Review queue"))]
        queue = [row(self.pager.controls, *self.calls.values()), self._card]
        accepting = [row(captioned("Reviewer's note", self.note), self.accept), self._second_step]
        self._review = w.VBox([*result, *queue, *accepting, self._accepted])
        self.lay_out(self.job.controls, self.plan, self._review, self.message, self.exports.controls)
        self.run = run
        self._drawn: RegressionRun | None = None
        bench.reload()
        self.watch(bench, self._refresh)

    def _refresh(self) -> None:
        bench = self._bench
        self.plan.update(self._planned)
        visible(self._review, self.run)
        visible(self.exports.controls, self.run)
        if self.run is None:
            return
        self.run = self.run.with_thresholds(**bench.experiment.thresholds.model_dump())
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
        self._draw_queue()
        self._offer()
        self.exports.forget()
        if before is None or before.about is not run.about:
            self._plot.show(*run.plot())
            # The run in hand may have been accepted since it was made.
            saved = load_run(run.path) if run.path and run.path.exists() else run
            self._show_acceptances(cast(RegressionRun, saved))
        elif before.thresholds.acceptable_variance != run.thresholds.acceptable_variance:
            self._plot.show(*run.plot())

    @property
    def _baseline_is_absent(self) -> bool:
        experiment = self._bench.experiment
        return bool(experiment.baseline_run and not (experiment.folder / experiment.baseline_run).exists())

    def _planned(self) -> list[Block]:
        if self._bench.trouble:
            return list(self._bench.trouble)
        blocks = plan_gate(self._bench.experiment).bill()
        if self._baseline_is_absent:
            absent = f"The baseline, {self._bench.experiment.baseline_run}, does not exist."
            blocks.append(Text(f"{absent} Restore it, or run the gate and accept a first one.", "warning"))
        return blocks

    def _run(self, monitor: Monitor) -> None:
        self._bench.save_pending()
        self.run = gate(
            self._bench.path, baseline=False if self._baseline_is_absent else None, progress=monitor
        )
        self.pager.position = 0
        self._bench.reload()

    def _draw_queue(self) -> None:
        assert self.run
        said, at = self._decisions.of(self.run), self.pager
        at.fit(len(said), "No pair needs reading.")
        for button in self.calls.values():
            visible(button, said)
        lines = []
        if said:
            lines.append(Text(f"This pair: {said[at.position] or 'undecided'}. {self._tally()}", "quiet"))
        self._card.show(*lines, Cards(self.run.cards(at.position, at.position + 1)))

    def _decide(self, decision: str) -> None:
        assert self.run
        self._decisions.add(self.run, self.pager.position, decision)
        self.pager.position += 1
        self._draw_queue()
        self._offer()

    def _tally(self) -> str:
        assert self.run
        said = self._decisions.of(self.run)
        wrong = [
            case for case, decision in zip(self.run.queue["id"], said, strict=True) if decision == "wrong"
        ]
        counts = f"{said.count('acceptable')} acceptable, {said.count(None)} undecided"
        return f"Of the queue: {counts}; wrong: {listing(wrong)}."

    def _set(self, key: str, value: float) -> None:
        thresholds = Experiment.load(self._bench.path).thresholds.model_dump(exclude_unset=True)
        self._bench.edit(thresholds=thresholds | {key: round(value, 4)})

    def _offer(self) -> None:
        self.accept.disabled = False
        visible(self._second_step, False)

    def _ask(self) -> None:
        if self.accept.disabled or self.run is None:
            return  # The second half of a double click.
        decision = self.run.decision
        if decision == "PASS" and "wrong" not in self._decisions.of(self.run):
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
        tally = self._tally() if any(self._decisions.of(self.run)) else ""
        accepted = accept(self._bench.path, self.run, f"{self.note.value} {tally}".strip())
        self._bench.reload()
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
