"""The six steps together, or one panel at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import ipywidgets as w

from promptlab import Comparison, PromptlabError
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.widgets.dimensions import DimensionPanel
from promptlab.widgets.graders import GraderPanel
from promptlab.widgets.improving import ExplainPanel, ImprovePanel
from promptlab.widgets.parts import Panel
from promptlab.widgets.prompts import PromptPanel
from promptlab.widgets.running import HistoryPanel, OneCasePanel, RunPanel
from promptlab.widgets.state import Bench, Showing
from promptlab.widgets.verdicts import FailurePanel, TablePanel

P = TypeVar("P", bound=Panel)

_STEPS: dict[str, type[Panel]] = {
    "1 Prompts": PromptPanel,
    "2 Dimensions": DimensionPanel,
    "3 Graders": GraderPanel,
    "4 Run": RunPanel,
    "5 Verdicts": TablePanel,
    "6 Failures": FailurePanel,
}
# A cell that is run again gets the same panels, so a run in progress keeps its Stop button.
_benches: dict[Path, Bench] = {}


class Workbench:
    """Widgets for an experiment file. Each change is saved there at once, and no cell needs to read a widget.

    Show it whole, or show ``prompts``, ``dimensions``, ``graders``, ``run``, ``table``, ``failures``,
    ``one_case``, ``explain``, ``improve`` and ``history`` in cells of their own.
    """

    def __init__(self, experiment: ExperimentLike, *, stop_early: bool = False) -> None:
        given = as_experiment(experiment)
        if (path := given.path) is None:
            raise PromptlabError(
                "The workbench saves every choice in an experiment file. Pass the path of one."
            )
        if given is experiment and given != as_experiment(path):
            raise PromptlabError(
                f"This experiment differs from {path.name}, which the workbench runs. Edit the file."
            )
        if path.resolve() not in _benches:
            _benches[path.resolve()] = Bench(path)
        self._bench = _benches[path.resolve()]
        self._stop_early = stop_early

    def _panel(self, kind: type[P]) -> P:
        self._bench.reload()
        return self._built(kind)

    def _built(self, kind: Callable[..., P]) -> P:
        options = {"stop_early": self._stop_early} if kind is RunPanel else {}
        key = (kind, *options.values())
        with self._bench.lock:
            if key not in self._bench.panels:
                self._bench.panels[key] = kind(self._bench, **options)
        return cast(P, self._bench.panels[key])

    @property
    def prompts(self) -> PromptPanel:
        return self._panel(PromptPanel)

    @property
    def dimensions(self) -> DimensionPanel:
        return self._panel(DimensionPanel)

    @property
    def graders(self) -> GraderPanel:
        return self._panel(GraderPanel)

    @property
    def run(self) -> RunPanel:
        return self._panel(RunPanel)

    @property
    def table(self) -> TablePanel:
        return self._panel(TablePanel)

    @property
    def failures(self) -> FailurePanel:
        return self._panel(FailurePanel)

    @property
    def one_case(self) -> OneCasePanel:
        return self._panel(OneCasePanel)

    @property
    def history(self) -> HistoryPanel:
        return self._panel(HistoryPanel)

    @property
    def explain(self) -> ExplainPanel:
        return self._panel(ExplainPanel)

    @property
    def improve(self) -> ImprovePanel:
        return self._panel(ImprovePanel)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        self._bench.reload()
        whole = Panel()
        whole.lay_out(w.Tab([self._built(kind) for kind in _STEPS.values()], titles=list(_STEPS)))
        return whole._repr_mimebundle_(**options)


class Explorer(Panel):
    """Steps 5 and 6 for any result, such as one from ``analyze``. Exports start with ``stem``."""

    def __init__(self, result: Comparison, stem: str = "report") -> None:
        super().__init__()
        state = Showing(Path(stem).absolute(), result)
        self.table = TablePanel(state)
        self.failures = FailurePanel(state)
        self.lay_out(self.table, self.failures)
