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
from promptlab.widgets.dimensions import store
from promptlab.widgets.models import ModelPanel, set_verdict
from promptlab.widgets.parts import (
    Field,
    Job,
    Panel,
    PlanView,
    View,
    captioned,
    check_box,
    number_in,
    row,
    text_box,
    visible,
)
from promptlab.widgets.state import STALE, Bench
from promptlab.workflows.comparing import try_case
from promptlab.workflows.runs import drafts, replace_candidate

STOP_EARLY_FROM = 200
_CASES_LISTED = 200
_LIMITS = {"max_cost": "Stop at this cost, in dollars", "max_calls": "Stop after this many calls"}


class RunPanel(Panel):
    """Only Run spends, and it does what the plan on show says."""

    def __init__(self, bench: Bench, *, stop_early: bool | None) -> None:
        super().__init__()
        self._bench = bench
        self._stop_early = stop_early
        self.run_button = self.button("Run", lambda: self.job.start(self.run), primary=True)
        self.finish = self.button("Finish the rest", self._finish)
        self.job = Job(self, [self.run_button, self.finish])
        self.budget = {
            key: Field(self, text_box("no limit"), partial(self._set_budget, key)) for key in _LIMITS
        }
        self.early = Field(self, check_box("Stop early, once the verdicts are settled"), self._set_early)
        self.hold = Field(
            self, check_box("Hold some cases back"), lambda on: bench.edit(held_back=on or None)
        )
        self.confirm = Field(self, check_box("Confirm on the held-back cases"), self._choose)
        self.again = Field(self, check_box("Fetch everything again"), self._choose)
        self.by_odds = self.button(
            "The judge mostly flips: go by its odds instead", lambda: set_verdict(bench, "probability")
        )
        self._prices = w.VBox([bench.panel(ModelPanel)])
        visible(self._prices, False)
        self.plan, self._request, self._outcome = PlanView(), View(), View()
        self._requests = w.Accordion([self._request], titles=["What the judge is sent"])
        self.lay_out(
            row(*(captioned(_LIMITS[key], field.widget, "0 1 200px") for key, field in self.budget.items())),
            row(*(field.widget for field in (self.early, self.hold, self.confirm, self.again))),
            self.job.controls,
            self.message,
            self._outcome,
            row(self.by_odds),
            self.plan,
            self._prices,
            self._requests,
        )
        self.watch(bench, self._refresh)
        self.follow(bench, "result", self._show_outcome)

    @property
    def _options(self) -> dict[str, Any]:
        return {"confirm": self.confirm.widget.value, "refresh": self.again.widget.value}

    def _refresh(self) -> None:
        experiment, rubric = self._bench.experiment, self._bench.rubric
        for key, field in self.budget.items():
            limit = getattr(experiment, key)
            field.mirror("" if limit is None else f"{limit:.10g}")
        many = rubric is not None and len(rubric.setup.frame) >= STOP_EARLY_FROM
        self.early.mirror(many if self._stop_early is None else self._stop_early)
        visible(self.early.widget, experiment.baseline)
        self.hold.mirror(bool(experiment.held_back))
        visible(self.confirm.widget, experiment.held_back)
        if not experiment.held_back:
            self.confirm.mirror(False)
        self._show_outcome()
        self.plan.update(self._planned)

    def _show_outcome(self) -> None:
        bench = self._bench
        result = None if bench.stale else bench.result
        if bench.stale:
            self._outcome.show(STALE)
        elif result:
            part = [Text("This is on the held-back cases.", "quiet")] if self._confirmed else []
            self._outcome.show(result.banner(), *part, *result.spent())
        else:
            self._outcome.show(*(bench.scoring.blocks(full=False)[:1] if bench.scoring else []))
        stopped = result is not None and result.run.scores["sampling"].isin(STOP_REASONS).any()
        visible(self.finish, stopped and not any(self._options.values()))
        visible(self.by_odds, result and result.audit.offers_probability)

    @property
    def _confirmed(self) -> bool:
        latest = self._bench.latest
        return latest is not None and latest.about.part == "held-back" and not self._bench.stale

    def _planned(self) -> list[Block]:
        visible(self._requests, False)
        experiment, rubric = self._bench.experiment, self._bench.rubric
        if rubric is None:
            return list(self._bench.trouble)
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
        self.plan.show(Text("Counting the calls…", "quiet"))
        self._refresh()

    def _set_early(self, early: bool) -> None:
        self._stop_early = early

    def _set_budget(self, key: str, text: str) -> None:
        self._bench.edit(**{key: number_in(text)})

    def _finish(self) -> None:
        self.job.start(partial(self.run, whole=True))

    def run(self, monitor: Monitor, *, whole: bool = False) -> None:
        bench, options = self._bench, self._options
        bench.save_pending()
        rubric = bench.rubric or Rubric(bench.path)
        # Suggestions follow the wording, so the next edit could drop the dimension that this run finds worse.
        if rubric.dimensions and not bench.experiment.dimensions:
            store(bench, rubric.dimensions)
        # The held-back cases get one look, so it takes them all.
        early = self.early.widget.value and not whole and not options["confirm"]
        result = None
        try:
            if bench.experiment.baseline:
                result = compare(bench.path, stop_early=early, progress=monitor, **options)
            else:
                bench.scoring = score(bench.path, progress=monitor, **options)
            # Left ticked, they would pay again, or wear out the held-back cases, at the next click.
            self.confirm.mirror(False)
            self.again.mirror(False)
        finally:
            bench.reload(result)
        if bench.latest and bench.latest.calls_failed:
            raise PromptlabError(bench.latest.outage)


class OneCasePanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self._answers = View()
        self._listed: object = None
        self.case = Field(self, w.Dropdown(), lambda _: self._answers.show())
        self.job = Job(self, [self.button("Try it on this case", lambda: self.job.start(self._try))])
        self.lay_out(row(captioned("Case", self.case.widget)), self.job.controls, self.message, self._answers)
        self.watch(bench, self._refresh)
        self.follow(bench, "edition", self._answers.show)

    def _refresh(self) -> None:
        if rubric := self._bench.rubric:
            # Listing thousands of cases again would take most of every edit's time.
            listed = (
                self._bench.experiment.held_back,
                rubric.setup.frame.filter(["id", "input"]).to_numpy().tolist(),
            )
            if listed == self._listed:
                return
            cases = choose_part(rubric.setup, confirm=False).cases[:_CASES_LISTED]
            self._listed = listed
            ids = [case.id for case in cases]
            chosen = self.case.widget.value
            self.case.mirror(
                chosen if chosen in ids else ids[0],
                [(f"{case.id}: {redact(case.question)[:90]}", case.id) for case in cases],
            )

    def _try(self, monitor: Monitor) -> None:
        self._bench.save_pending()
        asked = self._bench.edition, self.case.widget.value
        found = try_case(self._bench.path, self.case.widget.value, progress=monitor)
        if asked == (self._bench.edition, self.case.widget.value):
            self._answers.show(*found.blocks(full=False))


class HistoryPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self._table, self._diff = View(), View()
        self.attempt = Field(self, w.Dropdown(), lambda _: self._show_diff())
        self.back = self.button("Go back to this prompt", self._go_back)
        self.promote = self.button("Promote it to baseline", self._promote)
        self._controls = row(captioned("Attempt", self.attempt.widget, "0 1 280px"), self.back, self.promote)
        self.lay_out(self._table, self._controls, self.message, self._diff)
        self.watch(bench, self._refresh)

    def _refresh(self) -> None:
        self._history = history(self._bench.experiment)
        options: list[tuple[str, int | Path]] = [
            (f"{a.number}: {a.result['decision']}", a.number) for a in reversed(self._history.attempts)
        ]
        rows = []
        for path in drafts(self._bench.experiment):
            when = f"{datetime.fromtimestamp(path.stat().st_mtime, UTC):%Y-%m-%d %H:%M} UTC"
            options.append((f"Draft of {when}", path))
            rows.append([read_text(path)[:160], when])
        unrun = [Table(["A draft that was never run", "Set aside"], rows)] if rows else []
        self._table.show(*self._history.blocks(full=False), *unrun)
        visible(self._controls, options)
        if tuple(options) != tuple(self.attempt.widget.options):
            # A search's rounds are edits that it only tried, so none is one click from being the candidate.
            rounds = [attempt.number for attempt in self._history if attempt.kind == "search"]
            self.attempt.mirror(next((value for _, value in options if value not in rounds), None), options)
        self._show_diff()

    def _show_diff(self) -> None:
        chosen = self.attempt.widget.value
        visible(self.back, chosen)
        visible(self.promote, isinstance(chosen, int) and self._history[chosen].kind == "comparison")
        old = new = None
        if isinstance(chosen, Path):
            old, new = self._bench.experiment.draft(BASELINE), read_text(chosen)
        elif chosen:
            old, new = self._history[chosen].prompts
        self._diff.show(*([] if old is None or new is None else [Diff(word_diff(old, new))]))

    def _go_back(self) -> None:
        chosen = self.attempt.widget.value
        if isinstance(chosen, Path):
            replace_candidate(self._bench.path, read_text(chosen))
        else:
            go_back(self._bench.path, chosen)
        self._done(chosen, "candidate")

    def _promote(self) -> None:
        promote(self._bench.path, self.attempt.widget.value)
        self._done(self.attempt.widget.value, "baseline")

    def _done(self, chosen: int | Path, side: str) -> None:
        self._bench.reload()
        name = "That draft" if isinstance(chosen, Path) else f"The prompt of attempt {chosen}"
        self.message.show(Text(f"{name} is now the {side}."))
