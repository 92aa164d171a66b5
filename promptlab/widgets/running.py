"""Step 4: the cost, Run and Stop; and a try on one case."""

import threading

import ipywidgets as w

from promptlab.errors import PromptlabError
from promptlab.models.loop import Monitor
from promptlab.models.senders import import_litellm
from promptlab.report.page import Text
from promptlab.results.comparison_page import banner
from promptlab.results.method import spent
from promptlab.widgets.parts import Field, Job, Panel, View, captioned, row, text_box, visible
from promptlab.widgets.state import Bench
from promptlab.workflows.comparing import compare, plan, try_case
from promptlab.workflows.held_back import choose_part
from promptlab.workflows.study import Study

_CASES_LISTED = 200


class RunPanel(Panel):
    def __init__(self, bench: Bench, *, stop_early: bool) -> None:
        super().__init__()
        self._bench, self._stop_early = bench, stop_early
        self._planning, self._planned = threading.Lock(), object()
        self.run_button = self.button("Run", lambda: self.job.start(self._run), primary=True)
        self._confirm = self.button(
            "Confirm on the held-back cases", lambda: self.job.start(lambda m: self._run(m, confirm=True))
        )
        self.job = Job(self, [self.run_button, self._confirm])
        self.budget = {
            key: Field(self, text_box("no limit"), lambda text, key=key: self._set_budget(key, text))  # type: ignore[misc]
            for key in ("max_cost", "max_calls")
        }
        self._plan, self._request, self._outcome = View(), View(), View()
        self._requests = w.Accordion([self._request], titles=["What the judge is sent"])
        captions = {"max_cost": "Stop at this cost, in dollars", "max_calls": "Stop after this many calls"}
        limits = row(
            *(captioned(captions[key], field.widget, "0 1 200px") for key, field in self.budget.items())
        )
        self.lay_out(self._plan, self._requests, limits, self.job.controls, self.message, self._outcome)
        # The first plan is made at once, so that a saved notebook shows it.
        self._replan(bench.study)
        bench.follow(self, self._refresh)

    def _refresh(self) -> None:
        bench = self._bench
        visible(self._confirm, bench.experiment.held_back)
        for key, field in self.budget.items():
            field.mirror("" if (limit := getattr(bench.experiment, key)) is None else f"{limit:.10g}")
        fresh = bench.result and not bench.stale
        self._outcome.show(
            *(
                [banner(bench.result), *spent(bench.result.about)]
                if bench.result and fresh
                else bench.standing()[-1:] * bench.stale
            )
        )
        if bench.study is not self._planned:
            threading.Thread(target=self._replan, args=(bench.study,), daemon=True).start()

    def _replan(self, study: Study | None) -> None:
        with self._planning:
            if study is not self._bench.study:
                return  # A later edit has its own turn coming.
            self._planned = study
            try:
                found = plan(self._bench.path)
            except PromptlabError as error:
                self._plan.show(Text(str(error), "warning"))
                visible(self._requests, False)
                return
            early = [Text("It stops as soon as the verdicts are settled, so it may need far fewer.", "quiet")]
            self._plan.show(*found.blocks(full=False), *early * self._stop_early)
            self._request.show(*found.requests())
            visible(self._requests, found.judge_requests)
        if (
            study
            and found.calls
            and not all(model.local or model.self_hosted for model in study.models(judged=True))
        ):
            # It takes seconds, which the user would otherwise wait out after pressing Run.
            threading.Thread(target=import_litellm, daemon=True).start()

    def _set_budget(self, key: str, text: str) -> None:
        value = text.strip().lstrip("$")
        number = (
            (float(value) if "." in value else int(value)) if value.replace(".", "", 1).isdecimal() else value
        )
        self._bench.edit(**{key: number if value else None})

    def _run(self, monitor: Monitor, *, confirm: bool = False) -> None:
        self._bench.save_pending()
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
        self._bench, self._answers = bench, View()
        self.case = Field(self, w.Dropdown(), lambda _: self._answers.show())
        self.job = Job(self, [self.button("Try it on this case", lambda: self.job.start(self._try))])
        self.lay_out(row(captioned("Case", self.case.widget)), self.job.controls, self.message, self._answers)
        bench.follow(self, self._refresh)

    def _refresh(self) -> None:
        if study := self._bench.study:
            cases = choose_part(study, confirm=False).cases[:_CASES_LISTED]
            ids, chosen = [case.id for case in cases], self.case.widget.value
            self.case.mirror(
                chosen if chosen in ids else ids[0],
                [(f"{case.id}: {case.question[:90]}", case.id) for case in cases],
            )

    def _try(self, monitor: Monitor) -> None:
        self._bench.save_pending()
        self._answers.show(
            *try_case(self._bench.path, self.case.widget.value, progress=monitor).blocks(full=False)
        )
