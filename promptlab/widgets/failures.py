"""Step 6: the summary, and a browser for the cases behind it."""

from functools import partial

import ipywidgets as w

from promptlab.report.page import Cards, Text
from promptlab.results.comparison import Comparison
from promptlab.results.comparison_page import banner, remarks
from promptlab.widgets.exporting import Exports
from promptlab.widgets.parts import Field, Pager, Panel, View, captioned, row, visible
from promptlab.widgets.state import Bench, Showing
from promptlab.workflows.labelling import LabelBook

_OUTCOMES = {
    "Candidate lost or failed": "failures",
    "Candidate won": "win",
    "Tie": "tie",
    "Orders disagreed": "flipped",
    "Missing": "missing",
    "All": "all",
}
_ANY = "(any)"
_VALUES_LISTED = 500


class FailurePanel(Panel):
    def __init__(self, state: Showing) -> None:
        super().__init__()
        self._state = state
        self._drawn: Comparison | None = None
        self._standing, self._summary, self._card, self._question = View(), View(), View(), View()
        self.dimension, self.column, self.value = (
            Field(self, w.Dropdown(), lambda _: self._filter()) for _ in range(3)
        )
        self.outcome = Field(self, w.Dropdown(options=_OUTCOMES), lambda _: self._filter())
        self.search = Field(self, w.Text(placeholder="input or answer"), lambda _: self._filter())
        self.pager = Pager(self, self._draw)
        sides = ("baseline", "tie", "candidate")
        self.calls = {side: self.button(side.capitalize(), partial(self._label, side)) for side in sides}
        self._calls = row(self._question, *self.calls.values(), middle=True)
        self.exports = Exports(self, state.stem, lambda: state.result)
        filters = {
            "Dimension": self.dimension,
            "Outcome": self.outcome,
            "Case column": self.column,
            "Its value": self.value,
            "Search": self.search,
        }
        self._browser = w.VBox(
            [
                row(*(captioned(name, field.widget, "1 1 130px") for name, field in filters.items())),
                self.pager.controls,
                self._card,
                self._calls,
                self.exports.controls,
            ],
        )
        self.lay_out(self._standing, self._summary, self._browser)
        state.follow(self, self._refresh)

    def _refresh(self) -> None:
        result = self._state.result
        self._standing.show(*self._state.standing())
        visible(self._browser, result)
        if result is not None and result is not self._drawn:
            same_run = self._drawn is not None and self._drawn.judgments is result.judgments
            self._drawn = result
            self._summary.show(banner(result), *remarks(result))
            _relist(self.dimension, list(result.findings))
            _relist(self.column, result.browser.columns)
            self._filter(self.pager.position if same_run else 0)

    def _filter(self, position: int = 0) -> None:
        assert self._drawn
        browser, column = self._drawn.browser, self.column.widget.value
        _relist(
            self.value, [] if column == _ANY else sorted(browser.values(column).unique())[:_VALUES_LISTED]
        )
        self.value.widget.disabled = column == _ANY
        dimension, value = self.dimension.widget.value, self.value.widget.value
        self._rows = browser.select(
            None if dimension == _ANY else dimension,
            self.outcome.widget.value,
            None if value == _ANY else (column, value),
            self.search.widget.value,
        )
        self._ids, self.pager.position = self._rows["id"].unique(), position
        self._draw()

    def _draw(self) -> None:
        assert self._drawn
        self.pager.fit(len(self._ids), "No case matches.")
        shown = self._rows[self._rows["id"].isin(self._ids[self.pager.position : self.pager.position + 1])]
        self._card.show(Cards(self._drawn.browser.cards(shown)))
        self._labelled = shown[shown["outcome"] != "missing"].head(1).to_dict("records")
        visible(self._calls, self._labelled and isinstance(self._state, Bench))
        self._question.show(
            *(
                Text(f"Which is better on {row['dimension']}, in your view?", "quiet")
                for row in self._labelled
            )
        )

    def _label(self, winner: str) -> None:
        assert self._drawn and isinstance(self._state, Bench)
        book = LabelBook(self._drawn, self._state.experiment.labels_path)
        book.add(self._labelled[0]["dimension"], self._labelled[0]["id"], winner)
        self._state.show(book.result)


def _relist(field: Field, values: list[str]) -> None:
    field.mirror(field.widget.value if field.widget.value in values else _ANY, [_ANY, *values])
