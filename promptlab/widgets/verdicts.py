"""Steps 5 and 6: the table, the plots and slices; and a browser for the cases behind them."""

from pathlib import Path

import ipywidgets as w

from promptlab import Comparison
from promptlab.report.page import Block, Cards, Text
from promptlab.widgets.bench import Bench, Showing
from promptlab.widgets.jobs import BlamePanel, CasesPanel
from promptlab.widgets.parts import Exports, Field, Pager, Panel, View, row, visible
from promptlab.workflows.labelling import LabelBook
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


class Explorer(Panel):
    """Steps 5 and 6 for any result, such as one from ``analyze``. Exports start with ``stem``."""

    def __init__(self, result: Comparison, stem: str = "report") -> None:
        super().__init__()
        state = Showing(Path(stem).absolute(), result)
        self.table = TablePanel(state)
        self.failures = FailurePanel(state)
        self.lay_out(self.table, self.failures)


class TablePanel(Panel):
    def __init__(self, state: Showing) -> None:
        super().__init__()
        self._state = state
        self._drawn: object = None
        self._table, self._slices = View(), View()
        self.rival = Field(self, "Candidate", w.Dropdown(), self._pick_rival)
        self.column = Field(self, "Slice by a case column", w.Dropdown(), lambda _: self._slice())
        self.blame = BlamePanel(state) if isinstance(state, Bench) else w.VBox()
        self.more_cases = CasesPanel(state) if isinstance(state, Bench) else w.VBox()
        verdicts = [state.standing, self.rival, self._table]
        self.lay_out(*verdicts, self.more_cases, self.blame, self.column, self.message, self._slices)
        self.follow(state, "latest", self._refresh)

    def _pick_rival(self, name: str) -> None:
        assert self._state.comparison
        self._state.latest = self._state.comparison[name]

    def _refresh(self) -> None:
        result = self._state.comparison
        visible(self.rival, result and len(result.by_candidate) > 1)
        visible(self.column, result and result.browser.columns)
        if result is None:
            self._table.show(*(self._state.latest.blocks(full=False) if self._state.latest else []))
            self._slices.show()
            self._drawn = None
            return
        figures = result.about.time, result.candidate, result.matched_labels.sample, result.decision
        # A label from the list of failures changes no figure, and the plots take a second.
        if figures != self._drawn:
            self._table.show(*result.statistics(), *next_step(result, command=False))
            self.rival.mirror(result.candidate, list(result.by_candidate))
            self.column.relist([_NO_CHOICE, *result.browser.columns])
            self._slice()
            self._drawn = figures

    def _slice(self) -> None:
        self._slices.show()
        if self._state.comparison and self.column.value != _NO_CHOICE:
            # A column that cannot be sliced is no unsaved setting, and must not hold up the next run.
            with self.reporting():
                self._slices.show(*self._state.comparison.slices(self.column.value).blocks(full=False))


class FailurePanel(Panel):
    def __init__(self, state: Showing) -> None:
        super().__init__()
        self._state = state
        self._drawn: Comparison | None = None
        self._summary, self._question = View(), View()
        self.dimension = self._filter_by("Dimension", w.Dropdown())
        self.outcome = self._filter_by("Outcome", w.Dropdown(options=_OUTCOMES))
        self.column = self._filter_by("Case column", w.Dropdown())
        self.value = self._filter_by("Its value", w.Dropdown())
        self.theme = self._filter_by("Theme", w.Dropdown())
        self.search = self._filter_by("Search", w.Text(placeholder="input or answer"))
        self.pager = Pager(self, self._card, "No case matches.")
        self._calls = row(self._question, *self.pager.offer(_WINNERS, self._label), middle=True)
        self.exports = Exports(self, state.stem)
        filters = row(self.dimension, self.outcome, self.column, self.value, self.theme, self.search)
        self._browser = w.VBox([filters, self.pager.controls, self.pager.card, self._calls])
        self.lay_out(state.standing, self._summary, self._browser, self.exports.controls)
        self.follow(state, "latest", self._refresh)
        self.follow(state, "readings", self._list_themes)

    def _filter_by(self, caption: str, widget: w.ValueWidget) -> Field:
        return Field(self, caption, widget, lambda _: self._filter(), 130, grow=True)

    def _list_themes(self) -> None:
        self._themes = {theme.name: theme.cases for theme in saved_themes(self._drawn)} if self._drawn else {}
        self.theme.relist([_ANY, *self._themes])
        visible(self.theme, self._themes)

    def _refresh(self) -> None:
        result = self._state.comparison
        self.message.show()
        self.exports.offer(self._state.latest)
        visible(self._browser, result)
        if result is None:
            alone = Text("The table shows the first failures, and the report has them all.", "quiet")
            self._summary.show(*([alone] if self._state.latest else []))
            return
        same_run = self._drawn is not None and self._drawn.about is result.about
        self._drawn = result
        self._summary.show(result.banner(), *result.remarks())
        self.dimension.relist([_ANY, *result.findings])
        self.column.relist([_ANY, *result.browser.columns])
        self._list_themes()
        self._filter(self.pager.position if same_run else 0)

    def _filter(self, position: int = 0) -> None:
        assert self._drawn
        browser, column = self._drawn.browser, self.column.value
        values = [] if column == _ANY else sorted(browser.values(column).unique())
        self.value.relist([_ANY, *values[:_VALUES_LISTED]])
        self.value.widget.disabled = column == _ANY
        self._rows = browser.select(
            None if self.dimension.value == _ANY else self.dimension.value,
            self.outcome.value,
            None if self.value.value == _ANY else (column, self.value.value),
            self.search.value,
        )
        if self.theme.value != _ANY:
            self._rows = self._rows[self._rows["id"].isin(self._themes[self.theme.value])]
        self._ids = self._rows["id"].unique().tolist()
        visible(self._calls, False)
        self.pager.show(self._ids, position)

    def _card(self, case: str) -> list[Block]:
        assert self._drawn
        shown = self._rows[self._rows["id"] == case]
        judged = shown[(shown["outcome"] != "missing") & ~shown["dimension"].isin(self._drawn.measures)]
        visible(self._calls, len(judged) and isinstance(self._state, Bench))
        if len(judged):
            self._asked = judged["dimension"].iloc[0]
            self._question.show(Text(f"Which is better on {self._asked}, in your view?", "quiet"))
        return [Cards(self._drawn.browser.cards(shown))]

    def _label(self, case: str, winner: str) -> None:
        assert self._drawn and isinstance(self._state, Bench)
        book = LabelBook(self._drawn, self._state.experiment.labels_path)
        book.add(self._asked, case, winner)
        self._state.latest = book.result
