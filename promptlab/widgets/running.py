"""Step 4: the cost, Run and Stop; a try on one case; and the history of attempts."""

import threading
from functools import partial

import ipywidgets as w

from promptlab import PromptlabError, compare, go_back, history, plan, promote
from promptlab.models.loop import Monitor
from promptlab.models.senders import import_litellm
from promptlab.redaction import redact
from promptlab.report.page import Diff, Text
from promptlab.run.rubric import Rubric
from promptlab.suggest.diff import word_diff
from promptlab.widgets.dimensions import store
from promptlab.widgets.parts import Field, Job, Panel, View, captioned, row, text_box, visible
from promptlab.widgets.state import STALE, Bench
from promptlab.workflows.comparing import choose_part, try_case

_CASES_LISTED = 200
_LIMITS = {"max_cost": "Stop at this cost, in dollars", "max_calls": "Stop after this many calls"}


class RunPanel(Panel):
    def __init__(self, bench: Bench, *, stop_early: bool) -> None:
        super().__init__()
        self._bench = bench
        self._stop_early = stop_early
        self._planning = threading.Lock()
        self.run_button = self.button("Run", lambda: self.job.start(self._run), primary=True)
        self._confirm = self.button(
            "Confirm on the held-back cases", lambda: self.job.start(lambda m: self._run(m, confirm=True))
        )
        self.job = Job(self, [self.run_button, self._confirm])
        self.budget = {
            key: Field(self, text_box("no limit"), partial(self._set_budget, key)) for key in _LIMITS
        }
        self._plan, self._request, self._outcome = View(), View(), View()
        self._requests = w.Accordion([self._request], titles=["What the judge is sent"])
        limits = row(
            *(captioned(_LIMITS[key], field.widget, "0 1 200px") for key, field in self.budget.items())
        )
        self.lay_out(self._plan, self._requests, limits, self.job.controls, self.message, self._outcome)
        self.follow(bench, "readings", self._refresh)
        self.follow(bench, "result", self._refresh)
        # The first plan is made at once, so that a saved notebook shows it.
        self._replan(bench.rubric)
        bench.observe(self._replan_soon, "readings")

    def _refresh(self) -> None:
        bench = self._bench
        visible(self._confirm, bench.experiment.held_back)
        for key, field in self.budget.items():
            limit = getattr(bench.experiment, key)
            field.mirror("" if limit is None else f"{limit:.10g}")
        if bench.stale:
            self._outcome.show(STALE)
        elif bench.result:
            self._outcome.show(bench.result.banner(), *bench.result.spent())

    def _replan_soon(self, _: object) -> None:
        threading.Thread(target=self._replan, args=(self._bench.rubric,), daemon=True).start()

    def _replan(self, rubric: Rubric | None) -> None:
        with self._planning:
            if rubric is not self._bench.rubric:
                return  # A later edit has its own turn coming.
            try:
                found = plan(self._bench.path)
            except PromptlabError as error:
                self._plan.show(Text(str(error), "warning"))
                visible(self._requests, False)
                return
            blocks = found.blocks(full=False)
            if self._stop_early:
                blocks.append(
                    Text("It stops as soon as the verdicts are settled, so it may need far fewer.", "quiet")
                )
            self._plan.show(*blocks)
            self._request.show(*found.requests())
            visible(self._requests, found.judge_requests)
        models = [rubric.setup.experiment.model, rubric.setup.judge.model] if rubric else []
        if found.calls and not all(model.local or model.self_hosted for model in models):
            # It takes seconds, which the user would otherwise wait out after pressing Run.
            threading.Thread(target=import_litellm, daemon=True).start()

    def _set_budget(self, key: str, text: str) -> None:
        value: str | float = text.strip().lstrip("$")
        if str(value).isdecimal():
            value = int(value)
        elif str(value).replace(".", "", 1).isdecimal():
            value = float(value)
        self._bench.edit(**{key: None if value == "" else value})

    def _run(self, monitor: Monitor, *, confirm: bool = False) -> None:
        self._bench.save_pending()
        rubric = Rubric(self._bench.path)
        # Suggestions follow the wording, so the next edit could drop the dimension that this run finds worse.
        if rubric.dimensions and not rubric.setup.experiment.dimensions:
            store(self._bench, rubric.dimensions)
        result = None
        try:
            result = compare(self._bench.path, stop_early=self._stop_early, confirm=confirm, progress=monitor)
        finally:
            self._bench.reload(result)
        if result.calls_failed:
            raise PromptlabError(result.outage)


class OneCasePanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self._answers = View()
        self.case = Field(self, w.Dropdown(), lambda _: self._answers.show())
        self.job = Job(self, [self.button("Try it on this case", lambda: self.job.start(self._try))])
        self.lay_out(row(captioned("Case", self.case.widget)), self.job.controls, self.message, self._answers)
        self.follow(bench, "readings", self._refresh)

    def _refresh(self) -> None:
        if rubric := self._bench.rubric:
            cases = choose_part(rubric.setup, confirm=False).cases[:_CASES_LISTED]
            ids = [case.id for case in cases]
            chosen = self.case.widget.value
            self.case.mirror(
                chosen if chosen in ids else ids[0],
                [(f"{case.id}: {redact(case.question)[:90]}", case.id) for case in cases],
            )

    def _try(self, monitor: Monitor) -> None:
        self._bench.save_pending()
        self._answers.show(
            *try_case(self._bench.path, self.case.widget.value, progress=monitor).blocks(full=False)
        )


class HistoryPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self._table, self._diff = View(), View()
        self.attempt = Field(self, w.Dropdown(), lambda _: self._show_diff())
        self.back = self.button("Go back to this prompt", self._go_back)
        self.promote = self.button("Promote it to baseline", self._promote)
        self._controls = row(captioned("Attempt", self.attempt.widget, "0 1 240px"), self.back, self.promote)
        self.lay_out(self._table, self._controls, self.message, self._diff)
        self.follow(bench, "readings", self._refresh)

    def _refresh(self) -> None:
        self._history = history(self._bench.experiment)
        self._table.show(*self._history.blocks(full=False))
        visible(self._controls, len(self._history))
        if len(self._history) != len(self.attempt.widget.options):
            options = [
                (f"{a.number}: {a.result['decision']}", a.number) for a in reversed(self._history.attempts)
            ]
            self.attempt.mirror(len(options) or None, options)
            self._show_diff()

    def _show_diff(self) -> None:
        self._diff.show()
        if len(self._history):
            old, new = self._history[self.attempt.widget.value].prompts
            if old is not None and new is not None:
                self._diff.show(Diff(word_diff(old, new)))

    def _go_back(self) -> None:
        go_back(self._bench.path, self.attempt.widget.value)
        self._done("candidate")

    def _promote(self) -> None:
        promote(self._bench.path, self.attempt.widget.value)
        self._done("baseline")

    def _done(self, side: str) -> None:
        self._bench.reload()
        self.message.show(Text(f"The prompt of attempt {self.attempt.widget.value} is now the {side}."))
