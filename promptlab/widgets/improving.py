"""After a verdict: explain it, improve the prompt, or have more cases written. Each shows its cost first."""

from collections.abc import Callable
from functools import partial

import ipywidgets as w

from promptlab import PromptlabError, explain, generate_cases, improve
from promptlab.models.loop import Monitor
from promptlab.report.page import Text
from promptlab.report.result import Presentable
from promptlab.run.plan import Plan
from promptlab.run.setup import Setup
from promptlab.widgets.parts import Job, Panel, View, row, visible
from promptlab.widgets.state import Bench
from promptlab.workflows.explaining import plan_explain, watch_theme
from promptlab.workflows.generating import add_cases, plan_cases
from promptlab.workflows.improving import plan_improve
from promptlab.workflows.runs import replace_candidate
from promptlab.workflows.themes import wants_cases

Actions = dict[str, Callable[[], object]]


class _Step(Panel):
    """One click shows the plan, a second pays for it, and then buttons act on the result."""

    label = ""

    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench, self.report, self.actions = bench, View(), row()
        self.offer = row(self.button(self.label, self._offer))
        self.job = Job(self, [self.button("Run it", lambda: self.job.start(self._run), primary=True)])
        visible(self.job.controls, False)
        self.lay_out(self.offer, self.report, self.job.controls, self.actions)

    def _plan(self) -> Plan:
        raise NotImplementedError

    def _work(self, monitor: Monitor) -> tuple[Presentable, Actions]:
        raise NotImplementedError

    def _offer(self) -> None:
        if not self.job.running:
            shown = self._bench.result.candidate if self._bench.result else None
            self._candidate = shown if shown in self._bench.experiment.contenders else None
            self.report.show(*self._plan().blocks(full=False))
            self.actions.children = []
            visible(self.job.controls, True)

    def _run(self, monitor: Monitor) -> None:
        self._bench.save_pending()
        result, actions = self._work(monitor)
        self.report.show(*result.blocks(full=False))
        visible(self.job.controls, False)
        self.actions.children = [self.button(label, partial(self._act, do)) for label, do in actions.items()]
        self._bench.reload()

    def _act(self, action: Callable[[], object]) -> None:
        with self._bench.lock:
            action()
            self._bench.reload()
        self.message.show(Text("It is saved in the experiment."))


class ExplainPanel(_Step):
    label = "Explain what changed"

    def _plan(self) -> Plan:
        return plan_explain(self._bench.path, candidate=self._candidate)

    def _work(self, monitor: Monitor) -> tuple[Presentable, Actions]:
        found = explain(self._bench.path, candidate=self._candidate, progress=monitor)
        # A button typesets dollar signs.
        labels = [f"Watch “{theme.name.replace('$', '＄')}”" for theme in found.themes]
        watches = [partial(watch_theme, self._bench.path, theme) for theme in found.themes]
        return found, dict(zip(labels, watches, strict=True))


class ImprovePanel(_Step):
    label = "Search for a better prompt"

    def _plan(self) -> Plan:
        return plan_improve(self._bench.path, candidate=self._candidate)

    def _work(self, monitor: Monitor) -> tuple[Presentable, Actions]:
        path, name = self._bench.path, self._bench.experiment.contender(self._candidate)
        found = improve(path, candidate=name, progress=monitor)

        def take() -> None:
            if Setup(path).prompts.get(name) not in (found.start, found.best):
                raise PromptlabError("The candidate has changed since the search. Make this edit by hand.")
            replace_candidate(path, found.best, name)

        return found, {} if found.prompt in (None, found.start) else {"Use this prompt": take}


class CasesPanel(_Step):
    """It offers itself where there are no cases, or where more would tell."""

    label = "Write more cases"

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.number = w.BoundedIntText(30, min=1, max=1000, layout={"width": "80px"})
        self.number.observe(self.handler(self._offer), "value")
        self.offer.children += (self.number,)
        self.follow(bench, "readings", self._refresh)

    def _refresh(self) -> None:
        result = self._bench.result
        visible(self.offer, not self._bench.experiment.has_cases or (result and wants_cases(result)))

    def _plan(self) -> Plan:
        return plan_cases(self._bench.path, self.number.value)

    def _work(self, monitor: Monitor) -> tuple[Presentable, Actions]:
        path, had_cases = self._bench.path, self._bench.experiment.has_cases
        found = generate_cases(path, self.number.value, progress=monitor)
        return found, {"Add them to my cases": partial(add_cases, path, found.path)} if had_cases else {}
