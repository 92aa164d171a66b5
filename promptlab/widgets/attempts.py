"""The history of attempts: look at one, go back to it, or make it the baseline."""

import ipywidgets as w

from promptlab.inputs.diff import word_diff
from promptlab.report.page import Diff, Text
from promptlab.widgets.parts import Field, Panel, View, captioned, row, visible
from promptlab.widgets.state import Bench
from promptlab.workflows.runs import go_back, history, promote


class HistoryPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench, self._table, self._diff = bench, View(), View()
        self.attempt = Field(self, w.Dropdown(), lambda _: self._show_diff())
        self.back = self.button("Go back to this prompt", self._go_back)
        self.promote = self.button("Promote it to baseline", self._promote)
        self._controls = row(captioned("Attempt", self.attempt.widget, "0 1 240px"), self.back, self.promote)
        self.lay_out(self._table, self._controls, self.message, self._diff)
        bench.follow(self, self._refresh)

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
        old, new = self._history[self.attempt.widget.value].prompts if len(self._history) else (None, None)
        self._diff.show(*([] if old is None or new is None else [Diff(word_diff(old, new))]))

    def _go_back(self) -> None:
        go_back(self._bench.path, self.attempt.widget.value)
        self._done("candidate")

    def _promote(self) -> None:
        promote(self._bench.path, self.attempt.widget.value)
        self._done("baseline")

    def _done(self, side: str) -> None:
        self._bench.reload()
        self.message.show(Text(f"The prompt of attempt {self.attempt.widget.value} is now the {side}."))
