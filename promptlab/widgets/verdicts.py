"""Steps 5 and 6: the table and the plots, slices and blame; and a browser for the cases behind them."""

from functools import partial

import ipywidgets as w

from promptlab import Comparison, PromptlabError, blame
from promptlab.models.loop import Monitor
from promptlab.report.page import Cards, Heading, Text
from promptlab.widgets.improving import CasesPanel
from promptlab.widgets.parts import Choices, Exports, Field, Job, Pager, Panel, View, captioned, row, visible
from promptlab.widgets.state import Bench, Showing
from promptlab.workflows.blame import plan_blame
from promptlab.workflows.labelling import LabelBook
from promptlab.workflows.runs import replace_candidate
from promptlab.workflows.themes import next_step, saved_themes

_OUTCOMES = {
    "Candidate lost or failed": "failures",
    "Still failing": "failing",
    "Candidate won": "win",
    "Tie": "tie",
    "Orders disagreed": "flipped",
    "Missing": "missing",
    "All": "all",
}
_WINNERS = {"baseline": "Baseline", "tie": "Tie", "candidate": "Candidate"}
_NO_CHOICE = "(none)"
_ANY = "(any)"
_VALUES_LISTED = 500


class TablePanel(Panel):
    def __init__(self, state: Showing) -> None:
        super().__init__()
        self._state = state
        self._drawn: object = None
        self._table, self._slices = View(), View()
        self.rival = Field(self, w.Dropdown(), self._pick_rival)
        self.column = Field(self, w.Dropdown(), lambda _: self._slice())
        self._rivals = row(captioned("Candidate", self.rival.widget, "0 1 240px"))
        self._slicer = row(captioned("Slice by a case column", self.column.widget, "0 1 240px"))
        self.blame = BlamePanel(state) if isinstance(state, Bench) else w.VBox()
        self.more_cases = CasesPanel(state) if isinstance(state, Bench) else w.VBox()
        self.lay_out(
            state.standing,
            self._rivals,
            self._table,
            self.more_cases,
            self.blame,
            self._slicer,
            self.message,
            self._slices,
        )
        self.follow(state, ["result", "scoring"], self._refresh)

    def _pick_rival(self, name: str) -> None:
        assert self._state.result
        self._state.result = self._state.result[name]

    def _refresh(self) -> None:
        result = self._state.result
        visible(self._rivals, result and len(result.by_candidate) > 1)
        visible(self._slicer, result and result.browser.columns)
        figures = result and (
            result.about.time,
            result.candidate,
            result.matched_labels.sample,
            result.decision,
        )
        if result is None:
            self._table.show(*(self._state.scoring.blocks(full=False) if self._state.scoring else []))
            self._slices.show()
        # A label from the list of failures changes no figure, and the plots take a second.
        elif figures != self._drawn:
            self._table.show(*result.statistics(), *next_step(result, command=False))
            self.rival.mirror(result.candidate, list(result.by_candidate))
            self.column.relist([_NO_CHOICE, *result.browser.columns])
            self._slice()
        self._drawn = figures

    def _slice(self) -> None:
        self._slices.show()
        if self._state.result and (column := self.column.widget.value) != _NO_CHOICE:
            # A column that cannot be sliced is no unsaved setting, and must not hold up the next run.
            with self.reporting():
                self._slices.show(*self._state.result.slices(column).blocks(full=False))


class BlamePanel(Panel):
    """A button for each WORSE verdict. It shows the cost, and a second click pays it."""

    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self._dimension = ""
        self._shown: Comparison | None = None
        self._suggestion: str | None = None
        self.offers = row()
        self._cost, self._report = View(), View()
        self.job = Job(self, [self.button("Run blame", lambda: self.job.start(self._run), primary=True)])
        self.adopt = row(self.button("Use the candidate without it", self._adopt))
        self.lay_out(self.offers, self._cost, self.job.controls, self.message, self._report, self.adopt)
        self.watch(bench, self._refresh)
        self.follow(bench, "result", self._refresh)

    def _refresh(self) -> None:
        result = None if self._bench.stale else self._bench.result
        if (result is None or result is not self._shown) and not self.job.running:
            self._shown = result
            worse = _blamable(result) if result else []
            self.offers.children = [
                self.button(f"Which edit harmed {name}?", partial(self._offer, name)) for name in worse
            ]
            self._reset(offered=False)

    def _reset(self, *, offered: bool) -> None:
        self._cost.show()
        self._report.show()
        visible(self.job.controls, offered)
        visible(self.adopt, False)

    def _offer(self, dimension: str) -> None:
        if self._shown and not self.job.running:
            cost = plan_blame(self._bench.path, dimension, candidate=self._shown.candidate)
            self._dimension = dimension
            self._reset(offered=True)
            self._cost.show(
                Heading(f"Undo each edit in turn, and judge {dimension}"), *cost.blocks(full=False)
            )

    def _run(self, monitor: Monitor) -> None:
        assert self._shown
        self._bench.save_pending()
        found = blame(self._bench.path, self._dimension, candidate=self._shown.candidate, progress=monitor)
        self._suggestion = found.suggestion
        self._reset(offered=False)
        self._report.show(*found.blocks(full=False))
        visible(self.adopt, found.suggestion is not None)

    def _adopt(self) -> None:
        blamed = self._shown
        assert blamed and self._suggestion is not None
        self._bench.reload()
        if self._bench.is_stale(blamed):
            raise PromptlabError("The settings have changed since blame ran. Remove that edit by hand.")
        replace_candidate(self._bench.path, self._suggestion, blamed.candidate)
        self._bench.reload()
        self.message.show(Text("The candidate no longer has that edit. Run again to check it."))


def _blamable(result: Comparison) -> list[str]:
    if any(result.about.prompts.get(side) is None for side in (result.baseline, result.candidate)):
        return []
    if result.about.prompts[result.baseline] == result.about.prompts[result.candidate]:
        return []  # Only the model differs, so there is no edit to undo.
    # Blame asks the judge, which cannot trace a loss that only people's labels show.
    return [name for name, f in result.findings.items() if f.final.verdict == f.raw.verdict == "WORSE"]


class FailurePanel(Panel):
    def __init__(self, state: Showing) -> None:
        super().__init__()
        self._state = state
        self._drawn: Comparison | None = None
        self._summary, self._card, self._question = View(), View(), View()
        self.dimension, self.column, self.value, self.theme = (
            Field(self, w.Dropdown(), lambda _: self._filter()) for _ in range(4)
        )
        self.outcome = Field(self, w.Dropdown(options=_OUTCOMES), lambda _: self._filter())
        self.search = Field(self, w.Text(placeholder="input or answer"), lambda _: self._filter())
        self.pager = Pager(self, self._draw)
        self.calls = Choices(self, _WINNERS, self._label)
        self._calls = row(self._question, *self.calls.values(), middle=True)
        self.exports = Exports(self, state.stem, lambda: state.latest)
        filters = {
            "Dimension": self.dimension,
            "Outcome": self.outcome,
            "Case column": self.column,
            "Its value": self.value,
            "Theme": self.theme,
            "Search": self.search,
        }
        self._browser = w.VBox(
            [
                row(*(captioned(name, field.widget, "1 1 130px") for name, field in filters.items())),
                self.pager.controls,
                self._card,
                self._calls,
            ],
        )
        self.lay_out(state.standing, self._summary, self._browser, self.exports.controls)
        self.follow(state, ["result", "scoring"], self._refresh)
        self.follow(state, "readings", self._list_themes)

    def _list_themes(self) -> None:
        self._themes = {theme.name: theme.cases for theme in saved_themes(self._drawn)} if self._drawn else {}
        self.theme.relist([_ANY, *self._themes])

    def _refresh(self) -> None:
        result = self._state.result
        self.message.show()
        self.exports.forget()
        visible(self._browser, result)
        visible(self.exports.controls, self._state.latest)
        if result is None:
            alone = Text("The table shows the first failures, and the report has them all.", "quiet")
            self._summary.show(*([alone] if self._state.scoring else []))
        else:
            same_run = self._drawn is not None and self._drawn.about is result.about
            self._drawn = result
            self._summary.show(result.banner(), *result.remarks())
            self.dimension.relist([_ANY, *result.findings])
            self.column.relist([_ANY, *result.browser.columns])
            self._list_themes()
            self._filter(self.pager.position if same_run else 0)

    def _filter(self, position: int = 0) -> None:
        assert self._drawn
        browser = self._drawn.browser
        column = self.column.widget.value
        values = [] if column == _ANY else sorted(browser.values(column).unique())
        self.value.relist([_ANY, *values[:_VALUES_LISTED]])
        self.value.widget.disabled = column == _ANY
        dimension = self.dimension.widget.value
        value = self.value.widget.value
        self._rows = browser.select(
            None if dimension == _ANY else dimension,
            self.outcome.widget.value,
            None if value == _ANY else (column, value),
            self.search.widget.value,
        )
        if self.theme.widget.value != _ANY:
            self._rows = self._rows[self._rows["id"].isin(self._themes[self.theme.widget.value])]
        self._ids = self._rows["id"].unique()
        self.pager.position = position
        self._draw()

    def _draw(self) -> None:
        assert self._drawn
        self.pager.fit(len(self._ids), "No case matches.")
        shown = self._rows[self._rows["id"].isin(self._ids[self.pager.position : self.pager.position + 1])]
        self._card.show(Cards(self._drawn.browser.cards(shown)))
        judged = shown[(shown["outcome"] != "missing") & ~shown["dimension"].isin(self._drawn.measures)]
        visible(self._calls, len(judged) and isinstance(self._state, Bench))
        if len(judged):
            self._asked = judged.iloc[0]
            self._question.show(
                Text(f"Which is better on {self._asked['dimension']}, in your view?", "quiet")
            )

    def _label(self, winner: str) -> None:
        assert self._drawn and isinstance(self._state, Bench)
        book = LabelBook(self._drawn, self._state.experiment.labels_path)
        book.add(self._asked["dimension"], self._asked["id"], winner)
        self._state.result = book.result
