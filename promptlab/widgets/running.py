"""Step 4: the cost, Run and Stop; a try on one case; and the history of attempts."""

import threading
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as w

from promptlab import PromptlabError, compare, go_back, history, plan, plan_score, promote, score
from promptlab.cases.text import read_text
from promptlab.inputs.experiment import BASELINE
from promptlab.models.loop import Monitor
from promptlab.models.senders import import_litellm
from promptlab.redaction import redact
from promptlab.report.page import Block, Diff, Heading, Table, Text
from promptlab.run.held_back import choose_part
from promptlab.run.rubric import Rubric
from promptlab.stats.verdicts import STOP_REASONS
from promptlab.suggest.diff import word_diff
from promptlab.widgets.bench import STALE, Bench, BenchPanel, Latest
from promptlab.widgets.dimensions import store
from promptlab.widgets.jobs import COUNTING, Job
from promptlab.widgets.models import ModelPanel, set_verdict
from promptlab.widgets.parts import Field, View, as_typed, check_box, number_in, row, text_box, visible
from promptlab.workflows.comparing import try_case
from promptlab.workflows.runs import drafts, replace_candidate

STOP_EARLY_FROM = 200
_CASES_LISTED = 200
_LIMITS = {"max_cost": "Stop at this cost, in dollars", "max_calls": "Stop after this many calls"}


class RunPanel(BenchPanel):
    """Only Run spends, and it does what the plan on show says."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.job = Job(self, {"Run": self.run, "Finish the rest": partial(self.run, whole=True)})
        self.run_button, self.finish = self.job.buttons
        self.budget = {
            key: self.bind(key, caption, text_box("no limit"), number_in, as_typed, width=200)
            for key, caption in _LIMITS.items()
        }
        self.early = Field(self, "", check_box("Stop early, once the verdicts are settled"), self._set_early)
        self.hold = self.bind("held_back", "", check_box("Hold some cases back"), show=bool)
        self.confirm = Field(self, "", check_box("Confirm on the held-back cases"), self._choose)
        self.again = Field(self, "", check_box("Fetch everything again"), self._choose)
        self.by_odds = self.button(
            "The judge mostly flips: go by its odds instead", lambda: set_verdict(bench, "probability")
        )
        self._prices = w.VBox([bench.panel(ModelPanel)], layout={"display": "none"})
        self._request, self._outcome = View(), View()
        self._requests = w.Accordion([self._request], titles=["What the judge is sent"])
        self.lay_out(
            row(*self.budget.values()),
            row(self.early, self.hold, self.confirm, self.again),
            self.job.controls,
            self.message,
            self._outcome,
            row(self.by_odds),
            self.job.plan,
            self._prices,
            self._requests,
        )
        self.follow(bench, "latest", self._show_outcome)

    @property
    def _options(self) -> dict[str, Any]:
        return {"confirm": self.confirm.value, "refresh": self.again.value}

    def refresh(self) -> None:
        experiment, rubric = self.bench.experiment, self.bench.rubric
        many = rubric is not None and len(rubric.setup.frame) >= STOP_EARLY_FROM
        self.early.mirror(many if self.bench.stop_early is None else self.bench.stop_early)
        visible(self.early, experiment.baseline)
        visible(self.confirm, experiment.held_back)
        if not experiment.held_back:
            self.confirm.mirror(False)
        self._show_outcome()
        # The first plan is waited for, so that a saved notebook shows it.
        self.job.replan(self._planned, wait=self.job.planner is None)

    def _show_outcome(self) -> None:
        bench = self.bench
        result = None if bench.stale else bench.comparison
        if bench.stale:
            self._outcome.show(STALE)
        elif result:
            part = [Text("This is on the held-back cases.", "quiet")] if self._confirmed else []
            self._outcome.show(result.banner(), *part, *result.spent())
        else:
            self._outcome.show(*(bench.latest.blocks(full=False)[:1] if bench.latest else []))
        stopped = result is not None and result.run.scores["sampling"].isin(STOP_REASONS).any()
        visible(self.finish, stopped and not any(self._options.values()))
        visible(self.by_odds, result and result.audit.offers_probability)

    @property
    def _confirmed(self) -> bool:
        latest = self.bench.latest
        return latest is not None and latest.about.part == "held-back" and not self.bench.stale

    def _planned(self) -> list[Block]:
        visible(self._requests, False)
        if self.bench.trouble:
            return list(self.bench.trouble)
        experiment = self.bench.experiment
        found = (plan if experiment.baseline else plan_score)(experiment, **self._options)
        self._request.show(*found.requests())
        visible(self._requests, found.judge_requests)
        if self._confirmed:
            found.notes[:] = [note for note in found.notes if not note.startswith("Unconfirmed")]
        blocks = [Heading("What Run will take"), *found.blocks(full=False)]
        unpriced = experiment.max_cost is not None and found.cost is None
        visible(self._prices, unpriced)
        if unpriced:
            blocks.append(Text("A limit in dollars needs each model's price. Give it here.", "warning"))
        models = [*map(experiment.model_of, experiment.sources), experiment.judge_model]
        if found.calls and any("/" in m.name and not (m.local or m.self_hosted) for m in models):
            # It takes seconds, which the user would otherwise wait out after pressing Run.
            threading.Thread(target=import_litellm, daemon=True).start()
        return blocks

    def _choose(self, _: bool) -> None:
        self.job.plan.show(COUNTING)
        self.refresh()

    def _set_early(self, early: bool) -> None:
        self.bench.stop_early = early

    def run(self, monitor: Monitor, *, whole: bool = False) -> None:
        bench, options = self.bench, self._options
        rubric = bench.rubric or Rubric(bench.path)
        # Suggestions follow the wording, so the next edit could drop the dimension that this run finds worse.
        if rubric.dimensions and not bench.experiment.dimensions:
            store(bench, rubric.dimensions)
        # The held-back cases get one look, so it takes them all.
        early = self.early.value and not whole and not options["confirm"]
        result: Latest = None
        try:
            if bench.experiment.baseline:
                result = compare(bench.path, stop_early=early, progress=monitor, **options)
            else:
                result = score(bench.path, progress=monitor, **options)
            # Left ticked, they would pay again, or wear out the held-back cases, at the next click.
            self.confirm.mirror(False)
            self.again.mirror(False)
        finally:
            bench.reload(result)
        if result.calls_failed:
            raise PromptlabError(result.outage)


class OneCasePanel(BenchPanel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self._answers = View()
        self._listed: object = None
        self.case = Field(self, "Case", w.Dropdown(), lambda _: self._answers.show(), 720)
        self.job = Job(self, {"Try it on this case": self._try})
        self.lay_out(self.case, self.job.controls, self.message, self._answers)
        self.follow(bench, "edition", self._answers.show)

    def refresh(self) -> None:
        if (rubric := self.bench.rubric) is None:
            return
        inputs = rubric.setup.frame.filter(["id", "input"]).to_numpy().tolist()
        listed = self.bench.experiment.held_back, inputs
        # Listing thousands of cases again would take most of every edit's time.
        if listed != self._listed:
            cases = choose_part(rubric.setup, confirm=False).cases[:_CASES_LISTED]
            self._listed = listed
            ids = [case.id for case in cases]
            options = [(f"{case.id}: {redact(case.question)[:90]}", case.id) for case in cases]
            self.case.mirror(self.case.value if self.case.value in ids else ids[0], options)

    def _try(self, monitor: Monitor) -> None:
        asked = self.bench.edition, self.case.value
        found = try_case(self.bench.path, self.case.value, progress=monitor)
        if asked == (self.bench.edition, self.case.value):
            self._answers.show(*found.blocks(full=False))


class HistoryPanel(BenchPanel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self._table, self._diff = View(), View()
        self.attempt = Field(self, "Attempt", w.Dropdown(), lambda _: self._show_diff(), 280)
        self.back = self.button("Go back to this prompt", self._go_back)
        self.promote = self.button("Promote it to baseline", self._promote)
        self.lay_out(self._table, row(self.attempt, self.back, self.promote), self.message, self._diff)

    def refresh(self) -> None:
        self._history = history(self.bench.experiment)
        options: list[tuple[str, int | Path]] = [
            (f"{a.number}: {a.result['decision']}", a.number) for a in reversed(self._history.attempts)
        ]
        rows = []
        for path in drafts(self.bench.experiment):
            when = f"{datetime.fromtimestamp(path.stat().st_mtime, UTC):%Y-%m-%d %H:%M} UTC"
            options.append((f"Draft of {when}", path))
            rows.append([read_text(path)[:160], when])
        unrun = [Table(["A draft that was never run", "Set aside"], rows)] if rows else []
        self._table.show(*self._history.blocks(full=False), *unrun)
        visible(self.attempt, options)
        if tuple(options) != tuple(self.attempt.widget.options):
            # A search's rounds are edits that it only tried, so none is one click from being the candidate.
            rounds = [attempt.number for attempt in self._history if attempt.kind == "search"]
            self.attempt.mirror(next((value for _, value in options if value not in rounds), None), options)
        self._show_diff()

    def _show_diff(self) -> None:
        chosen = self.attempt.value
        old = new = None
        if isinstance(chosen, Path):
            old, new = self.bench.experiment.draft(BASELINE), read_text(chosen)
        elif chosen:
            old, new = self._history[chosen].prompts
        self._diff.show(*([] if old is None or new is None else [Diff(word_diff(old, new))]))
        # Answers from a column or a function leave no prompt to go back to.
        visible(self.back, new is not None)
        compared = isinstance(chosen, int) and self._history[chosen].kind == "comparison"
        visible(self.promote, compared and new is not None)

    def _go_back(self) -> None:
        chosen = self.attempt.value
        if isinstance(chosen, Path):
            replace_candidate(self.bench.path, read_text(chosen))
            self._done("That draft is now the candidate.")
        else:
            go_back(self.bench.path, chosen)
            self._done(f"The prompt of attempt {chosen} is now the candidate.")

    def _promote(self) -> None:
        promote(self.bench.path, self.attempt.value)
        self._done(f"The prompt of attempt {self.attempt.value} is now the baseline.")

    def _done(self, message: str) -> None:
        self.bench.reload()
        self.message.show(Text(message))
