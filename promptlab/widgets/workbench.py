"""The six steps together, or one panel at a time."""

from pathlib import Path
from typing import Any, Generic

import ipywidgets as w

from promptlab import Comparison, PromptlabError
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.models.loop import Monitor
from promptlab.widgets.dimensions import DimensionPanel
from promptlab.widgets.graders import GraderPanel
from promptlab.widgets.improving import ExplainPanel, ImprovePanel
from promptlab.widgets.models import ModelPanel
from promptlab.widgets.parts import Panel
from promptlab.widgets.prompts import PromptPanel
from promptlab.widgets.running import HistoryPanel, OneCasePanel, RunPanel
from promptlab.widgets.state import P, Showing, bench_for, unattended
from promptlab.widgets.verdicts import FailurePanel, TablePanel
from promptlab.workflows.scoring import Scoring

_STEPS: dict[str, type[Panel]] = {
    "1 Prompts": PromptPanel,
    "2 Dimensions": DimensionPanel,
    "3 Graders": GraderPanel,
    "4 Run": RunPanel,
    "5 Verdicts": TablePanel,
    "6 Failures": FailurePanel,
}


class _Shown(Generic[P]):
    """A panel as an attribute. Asking for it reads the files again."""

    def __init__(self, kind: type[P]) -> None:
        self._kind = kind

    def __get__(self, workbench: "Workbench | None", owner: type) -> P:
        if workbench is None:
            raise AttributeError("A panel belongs to one workbench.")
        return workbench._panel(self._kind)


class Workbench:
    """Widgets for an experiment file. Each change is saved there at once, and no cell needs to read a widget.

    Show it whole, or each panel in a cell of its own. Run stops early from 200 cases, unless
    ``stop_early`` says otherwise.
    """

    prompts = _Shown(PromptPanel)
    dimensions = _Shown(DimensionPanel)
    graders = _Shown(GraderPanel)
    models = _Shown(ModelPanel)
    run = _Shown(RunPanel)
    table = _Shown(TablePanel)
    failures = _Shown(FailurePanel)
    one_case = _Shown(OneCasePanel)
    explain = _Shown(ExplainPanel)
    improve = _Shown(ImprovePanel)
    history = _Shown(HistoryPanel)

    def __init__(self, experiment: ExperimentLike, *, stop_early: bool | None = None) -> None:
        given = as_experiment(experiment)
        if (path := given.path) is None:
            raise PromptlabError(
                "The workbench saves every choice in an experiment file. Pass the path of one."
            )
        if given is experiment and given != as_experiment(path):
            raise PromptlabError(
                f"This experiment differs from {path.name}, which the workbench runs. Edit the file."
            )
        self._bench = bench_for(path)
        self._stop_early = stop_early

    def result(self) -> Comparison | Scoring | None:
        """The latest result, at no cost. Where nobody can press Run, as under papermill, it runs first."""
        panel = self.run
        if unattended():
            panel.run(Monitor())
        return self._bench.latest

    def _panel(self, kind: type[P]) -> P:
        self._bench.reload()
        return self._built(kind)

    def _built(self, kind: type[P]) -> P:
        options = {"stop_early": self._stop_early} if kind is RunPanel else {}
        return self._bench.panel(kind, **options)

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
