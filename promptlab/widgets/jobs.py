"""Paid work with its plan, progress and Stop; and the steps after a verdict, each of which is such a job."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ipywidgets as w
import traitlets

from promptlab import Comparison, PromptlabError, blame, explain, generate_cases, improve
from promptlab.models.loop import Monitor
from promptlab.report.page import Block, Heading, Text
from promptlab.run.plan import Plan
from promptlab.run.setup import Setup
from promptlab.widgets.bench import Bench, BenchPanel
from promptlab.widgets.parts import Field, View, row, visible
from promptlab.workflows.blame import Blame, plan_blame
from promptlab.workflows.explaining import Explanation, plan_explain, watch_theme
from promptlab.workflows.generating import GeneratedCases, add_cases, plan_cases
from promptlab.workflows.improving import Improvement, plan_improve
from promptlab.workflows.runs import replace_candidate
from promptlab.workflows.themes import wants_cases

COUNTING = Text("Counting the calls…", "quiet")

Work = Callable[[Monitor], object]
Offers = dict[str, dict[str, Any]]
Actions = dict[str, Callable[[], object]]


class Job:
    """Buttons that start work on a thread. The click returns at once, so that Stop gets through."""

    def __init__(self, panel: BenchPanel, works: Mapping[str, Work]) -> None:
        self._panel = panel
        self._monitor: Monitor | None = None
        self._planning = threading.Lock()
        self.thread: threading.Thread | None = None
        self.planner: threading.Thread | None = None
        self.plan, self.status = View(), View(flex="1 1 240px")
        self.buttons = [panel.button(label, partial(self._start, work)) for label, work in works.items()]
        self.buttons[0].button_style = "primary"
        self._stop_button = panel.button("Stop", self._stop)
        self._bar = w.IntProgress(layout={"width": "180px"})
        self.controls = row(*self.buttons, self._stop_button, self._bar, self.status, middle=True)
        self._set(None)
        for button in self.buttons:
            traitlets.dlink((self._stop_button, "disabled"), (button, "disabled"), lambda idle: not idle)

    @property
    def running(self) -> bool:
        return self._monitor is not None

    def replan(self, plan: Callable[[], Sequence[Block]], *, wait: bool) -> None:
        """Work out on a thread what it would take. Only the newest request is shown."""
        self.planner = threading.Thread(target=self._show_plan, args=(plan, wait), daemon=True)
        self.planner.start()
        if wait:
            self.planner.join()

    def _show_plan(self, plan: Callable[[], Sequence[Block]], at_once: bool) -> None:
        if not at_once:
            # Python runs one thread at a time, so the panels are first left to catch up with the files.
            with self._panel.bench.lock:
                pass
        with self._planning:
            if self.planner is not threading.current_thread():
                return
            try:
                blocks = plan()
            except PromptlabError as error:
                blocks = [Text(str(error), "warning")]
            if self.planner is threading.current_thread():
                self.plan.show(*blocks)

    def _start(self, work: Work) -> None:
        if not self.running:
            self._set(monitor := Monitor(self._show_progress))
            self.status.show(Text("Starting…", "quiet"))
            self.thread = threading.Thread(target=self._run, args=(work, monitor), daemon=True)
            self.thread.start()

    def _stop(self) -> None:
        if self._monitor:
            self._monitor.stop()

    def _run(self, work: Work, monitor: Monitor) -> None:
        with self._panel.reporting():
            self._panel.bench.save_pending()
            work(monitor)
        self.status.show()
        self._set(None)

    def _set(self, monitor: Monitor | None) -> None:
        self._monitor = monitor
        self._bar.value = 0
        visible(self._bar, monitor)
        self._stop_button.disabled = monitor is None

    def _show_progress(self, monitor: Monitor) -> None:
        self._bar.value = 100 * monitor.done // max(monitor.total, 1)
        self.status.show(Text(f"{monitor.done:,} of {monitor.total:,} cases · {monitor.status}", "quiet"))


class _Step(BenchPanel):
    """One click shows the plan, a second pays for it, and then buttons act on what was found.

    ``plan`` and ``work`` are given the experiment's path and the options of the offer that was taken.
    """

    def __init__(self, bench: Bench, plan: Callable[..., Plan], work: Callable[..., Any]) -> None:
        super().__init__(bench)
        self._plan, self._work = plan, work
        self._seen: object = None
        self.offer, self.report, self.actions = row(), View(), row()
        self.job = Job(self, {"Run it": self._run})
        self._planned = w.VBox([self.job.plan, self.job.controls])
        self.lay_out(self.offer, self._planned, self.message, self.report, self.actions)
        self.follow(bench, "latest", self.refresh)
        # A plan holds only for the files that it was worked out from.
        self.follow(bench, "edition", lambda: visible(self._planned, self.job.running))

    def _offers(self) -> Offers:
        """Each button's label, and its options."""
        raise NotImplementedError

    def _actions(self, found: Any) -> Actions:
        raise NotImplementedError

    @property
    def _candidate(self) -> str | None:
        shown = self.bench.comparison
        return shown.candidate if shown and shown.candidate in self.bench.experiment.contenders else None

    def refresh(self) -> None:
        labels = list(self._offers())
        if labels != [button.description for button in self.offer.children]:
            self.offer.children = [self.button(label, partial(self._take, label)) for label in labels]
        run = self.bench.latest and self.bench.latest.about.time, self._candidate
        if run != self._seen and not self.job.running:
            self._clear()
        self._seen = run

    def _clear(self) -> None:
        visible(self._planned, False)
        self.report.show()
        self.actions.children = []

    def _take(self, label: str) -> None:
        if not self.job.running:
            self._clear()
            self._options = self._offers()[label]
            self._offered_on = self.bench.latest
            visible(self.job.controls, False)
            self.job.plan.show(COUNTING)
            visible(self._planned, True)
            self.job.replan(partial(self._count, label, self._options), wait=False)

    def _count(self, label: str, options: dict[str, Any]) -> list[Block]:
        plan = self._plan(self.bench.path, **options)
        visible(self.job.controls, options is self._options)
        return [Heading(label), *plan.blocks(full=False)]

    def _run(self, monitor: Monitor) -> None:
        found = self._work(self.bench.path, **self._options, progress=monitor)
        self.bench.reload()
        visible(self._planned, False)
        self.report.show(*found.blocks(full=False))
        actions = self._actions(found).items()
        self.actions.children = [self.button(label, partial(self._act, do)) for label, do in actions]

    def _act(self, action: Callable[[], object]) -> None:
        with self.bench.lock:
            action()
            self.bench.reload()
        self.message.show(Text("It is saved in the experiment. Run again to check it."))


class BlamePanel(_Step):
    """It offers itself for each WORSE verdict."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, plan_blame, blame)

    def _offers(self) -> Offers:
        result = self.bench.comparison
        worse = _blamable(result) if result and not self.bench.stale else []
        return {
            f"Which edit harmed {name}?": {"dimension": name, "candidate": self._candidate} for name in worse
        }

    def _actions(self, found: Blame) -> Actions:
        def adopt() -> None:
            assert self._offered_on and found.suggestion is not None
            self.bench.reload()
            if self.bench.is_stale(self._offered_on):
                raise PromptlabError("The settings have changed since blame ran. Remove that edit by hand.")
            replace_candidate(self.bench.path, found.suggestion, found.candidate)
            self._clear()

        return {} if found.suggestion is None else {"Use the candidate without it": adopt}


def _blamable(result: Comparison) -> list[str]:
    old, new = (result.about.prompts.get(side) for side in (result.baseline, result.candidate))
    if old is None or new is None or old == new:
        return []  # There is no edit to undo.
    # Blame asks the judge, which cannot trace a loss that only people's labels show.
    return [name for name, f in result.findings.items() if f.final.verdict == f.raw.verdict == "WORSE"]


class ExplainPanel(_Step):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, plan_explain, explain)

    def _offers(self) -> Offers:
        return {"Explain what changed": {"candidate": self._candidate}}

    def _actions(self, found: Explanation) -> Actions:
        # A button typesets dollar signs.
        return {
            f"Watch “{theme.name.replace('$', '＄')}”": partial(watch_theme, self.bench.path, theme)
            for theme in found.themes
        }


class ImprovePanel(_Step):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, plan_improve, improve)

    def _offers(self) -> Offers:
        return {"Search for a better prompt": {"candidate": self._candidate}}

    def _actions(self, found: Improvement) -> Actions:
        def adopt() -> None:
            name = self.bench.experiment.contender(self._options["candidate"])
            if Setup(self.bench.path).prompts.get(name) not in (found.start, found.best):
                raise PromptlabError("The candidate has changed since the search. Make this edit by hand.")
            replace_candidate(self.bench.path, found.best, name)

        return {} if found.prompt in (None, found.start) else {"Use this prompt": adopt}


class CasesPanel(_Step):
    """It offers itself where there are no cases, or where more would tell."""

    _LABEL = "Write more cases"

    def __init__(self, bench: Bench) -> None:
        box = w.BoundedIntText(30, min=1, max=1000)
        self.number = Field(self, "How many", box, lambda _: self._take(self._LABEL), 80)
        super().__init__(bench, plan_cases, generate_cases)
        self._planned.children = (self.number, *self._planned.children)

    def _offers(self) -> Offers:
        result = self.bench.comparison
        wanted = not self.bench.experiment.has_cases or (result and wants_cases(result))
        return {self._LABEL: {"n": self.number.value}} if wanted else {}

    def _actions(self, found: GeneratedCases) -> Actions:
        # An experiment that had no cases has these already.
        if found.path in self.bench.experiment.files:
            return {}
        return {"Add them to my cases": partial(add_cases, self.bench.path, found.path)}
