"""The six steps together, or one panel at a time; and leaving the example for an experiment of one's own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ipywidgets as w
from IPython.core.getipython import get_ipython

from promptlab import PromptlabError
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.models.loop import Monitor
from promptlab.report.page import Text
from promptlab.widgets.bench import Bench, Latest, bench_for
from promptlab.widgets.dimensions import DimensionPanel, GraderPanel
from promptlab.widgets.jobs import ExplainPanel, ImprovePanel
from promptlab.widgets.models import ModelPanel
from promptlab.widgets.parts import Field, Panel, row
from promptlab.widgets.prompts import PromptPanel
from promptlab.widgets.running import HistoryPanel, OneCasePanel, RunPanel
from promptlab.widgets.verdicts import FailurePanel, TablePanel
from promptlab.workflows.starter import FIRST_NOTEBOOK, OWN, new_experiment

_STEPS: dict[str, Callable[[Bench], Panel]] = {
    "1 Prompts": PromptPanel,
    "2 Dimensions": DimensionPanel,
    "3 Graders": GraderPanel,
    "4 Run": RunPanel,
    "5 Verdicts": TablePanel,
    "6 Failures": FailurePanel,
}


class _Shown[P: Panel]:
    """A panel as an attribute. Asking for it reads the files again."""

    def __init__(self, kind: Callable[[Bench], P]) -> None:
        self._kind = kind

    def __get__(self, workbench: Workbench | None, owner: type) -> P:
        if workbench is None:
            raise AttributeError("A panel belongs to one workbench.")
        workbench._bench.reload()
        return workbench._bench.panel(self._kind)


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
        self._bench.stop_early = stop_early

    def result(self) -> Latest:
        """The latest result, at no cost. Where nobody can press Run, as under papermill, it runs first."""
        panel = self.run
        if unattended():
            self._bench.save_pending()
            panel.run(Monitor())
        return self._bench.latest

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        self._bench.reload()
        whole = Panel()
        whole.lay_out(w.Tab([self._bench.panel(kind) for kind in _STEPS.values()], titles=list(_STEPS)))
        return whole._repr_mimebundle_(**options)


class NewExperiment(Panel):
    """The new folder has its own notebooks, so nothing needs remembering across a restart."""

    def __init__(self) -> None:
        super().__init__()
        self.name = w.Text(OWN)
        self.start = self.button("Start my own experiment", self._start, primary=True)
        self.lay_out(row(Field(self, "Its folder", self.name), self.start))

    def _start(self) -> None:
        name = self.name.value.strip()
        if not name or name.startswith(".") or Path(name).name != name:
            raise PromptlabError("Its folder: give a plain name, such as refunds.")
        if not (Path(name, FIRST_NOTEBOOK).exists() and Path(name, "experiment.yaml").exists()):
            new_experiment(Path(name))
        self.message.show(Text(f"The folder {name}, beside this notebook, has its own notebooks and files."))
        self.message.link(f"Open {FIRST_NOTEBOOK}", href=f"{quote(name)}/{FIRST_NOTEBOOK}", target="_blank")


def unattended() -> bool:
    """Whether nobody can press Run. papermill and ``jupyter execute`` tell the kernel that none can type."""
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is not None and not kernel.get_parent().get("content", {}).get("allow_stdin", True)
