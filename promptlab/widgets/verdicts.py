"""Step 5: the table and the plots, slices, and blame for a dimension that got worse."""

from functools import partial

import ipywidgets as w

from promptlab.errors import PromptlabError
from promptlab.models.loop import Monitor
from promptlab.report.page import Heading, Text
from promptlab.results.blame import Blame
from promptlab.results.comparison import Comparison
from promptlab.results.comparison_page import statistics
from promptlab.widgets.parts import Field, Job, Panel, View, captioned, row, visible
from promptlab.widgets.state import Bench, Showing
from promptlab.workflows.blaming import blame, plan_blame
from promptlab.workflows.runs import replace_candidate
from promptlab.workflows.study import Study

NO_CHOICE = "(none)"


class TablePanel(Panel):
    def __init__(self, state: Showing) -> None:
        super().__init__()
        self._state, self._drawn = state, object()
        self._standing, self._table, self._slices = View(), View(), View()
        self.rival = Field(self, w.Dropdown(), lambda name: state.show(state.result and state.result[name]))
        self.column = Field(self, w.Dropdown(), lambda _: self._slice())
        self._rivals = row(captioned("Candidate", self.rival.widget, "0 1 240px"))
        self._slicer = row(captioned("Slice by a case column", self.column.widget, "0 1 240px"))
        self.blame = BlamePanel(state) if isinstance(state, Bench) else w.VBox()
        self.lay_out(
            self._standing, self._rivals, self._table, self.blame, self._slicer, self.message, self._slices
        )
        state.follow(self, self._refresh)

    def _refresh(self) -> None:
        result = self._state.result
        self._standing.show(*self._state.standing())
        visible(self._rivals, result and len(result.rivals) > 1)
        visible(self._slicer, result and result.browser.columns)
        if result is not None and result is not self._drawn:
            self._drawn, columns = result, [NO_CHOICE, *result.browser.columns]
            self._table.show(*statistics(result))
            self.rival.mirror(result.candidate, list(result.rivals))
            self.column.mirror(self.column.known if self.column.known in columns else NO_CHOICE, columns)
            self._slice()

    def _slice(self) -> None:
        self._slices.show()
        if self._state.result and (column := self.column.widget.value) != NO_CHOICE:
            # A column that cannot be sliced is no unsaved setting, and must not hold up the next run.
            with self.reporting():
                self._slices.show(*self._state.result.slices(column).blocks(full=False))


class BlamePanel(Panel):
    """A button for each WORSE verdict. It shows the cost, and a second click pays it."""

    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench, self._dimension = bench, ""
        self._shown: Comparison | None = None
        self._found: Blame | None = None
        self.offers, self._cost, self._report = row(), View(), View()
        self.job = Job(self, [self.button("Run blame", lambda: self.job.start(self._run), primary=True)])
        self._controls = self.job.controls
        self.adopt = row(self.button("Use the candidate without it", self._adopt))
        self.lay_out(self.offers, self._cost, self._controls, self.message, self._report, self.adopt)
        bench.follow(self, self._refresh)

    def _refresh(self) -> None:
        result = None if self._bench.stale else self._bench.result
        if (result is None or result is not self._shown) and not self.job.running:
            self._shown = result
            prompted = result and all(
                result.about.prompts.get(side) is not None for side in (result.baseline, result.candidate)
            )
            worse = (
                [name for name, f in result.findings.items() if f.final.verdict == "WORSE"]
                if result and prompted
                else []
            )
            self.offers.children = [
                self.button(f"Which edit harmed {name}?", partial(self._offer, name)) for name in worse
            ]
            self._reset(offered=False)

    def _reset(self, *, offered: bool) -> None:
        self._cost.show()
        self._report.show()
        visible(self._controls, offered)
        visible(self.adopt, False)

    def _offer(self, dimension: str) -> None:
        if self._shown and not self.job.running:
            cost = plan_blame(self._bench.path, dimension, candidate=self._shown.candidate)
            self._dimension = dimension
            self._reset(offered=True)
            self._cost.show(
                Heading(f"Undo each edit in turn, and judge {dimension}"), *cost.blocks(full=False)[:2]
            )

    def _run(self, monitor: Monitor) -> None:
        assert self._shown
        self._bench.save_pending()
        self._found = blame(
            self._bench.path, self._dimension, candidate=self._shown.candidate, progress=monitor
        )
        self._reset(offered=False)
        self._report.show(*self._found.blocks(full=False))
        visible(self.adopt, self._found.suggestion is not None)

    def _adopt(self) -> None:
        assert self._shown and self._found and self._found.suggestion is not None
        if Study(self._bench.path).fingerprint != self._shown.about.fingerprint:
            raise PromptlabError("The settings have changed since blame ran. Remove that edit by hand.")
        replace_candidate(self._bench.path, self._found.suggestion, self._shown.candidate)
        self._bench.reload()
        self.message.show(Text("The candidate no longer has that edit. Run again to check it."))
